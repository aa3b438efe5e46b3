"""Qwen4: Qwen3.5's layers with several residual streams, an indexer for sparse attention, and an n-gram table."""

import numpy as np
from gguf import GGUFWriter

from vkinfer.files.checkpoint.decoder import add_keys, decoder, head_size_of
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.qwen_hybrid import delta_net, feed_forward, gated_attention, hybrid_keys, recurrent_layers
from vkinfer.files.checkpoint.reader import Checkpoint, Json, Weight, joined
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings, section_keys


def describe(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    if config.get("output_gate_type") != "sigmoid":
        checkpoint.refuse("output_gate_type")
    if len(table_layers := config.get("ple_layer_ids") or []) > 1:
        checkpoint.refuse("ple_layer_ids")
    checkpoint.expect("indexer_kv_heads", 1)
    recurrent, rope = recurrent_layers(checkpoint, "indexed_attention"), rope_settings(config)
    keys = hybrid_keys(checkpoint, recurrent) | section_keys(rope, [11, 11, 10])
    weights = describe_rope(config, rope, int(head_size_of(config) * rope.pop("partial_rotary_factor", 1)), writer)

    def layer(layer: Module, index: int) -> Weights:
        mixer = delta_net(layer / "linear_attn") if recurrent[index] else _sparse_attention(layer / "self_attn")
        mixer |= _hyper_connection(layer / "attn_hyper_connection", "hc_attn", injects=True)
        return mixer | _hyper_connection(layer / "mlp_hyper_connection", "hc_ffn", True) | feed_forward(layer / "mlp")

    model = Module(checkpoint, "model", centred_norms=True)
    weights |= decoder(model, layer, _hyper_connection(model / "hyper_connection_mixer", "output_hc"))
    for number in table_layers:  # they count from 1
        ple = model / "layers" / (number - 1) / "ple"
        weights |= prefixed(f"blk.{number - 1}.", _ngram_mixer(ple))
        weights["per_layer_token_embd.weight"] = table = _ngram_table(ple / "ple_embedding" / "ngram_embedding")
        keys |= _ngram_keys(ple / "ple_embedding") | {"ple.layers": [number - 1]}
        keys["embedding_length_per_layer_input"] = table.shape[1]
    head, last = Module(checkpoint, "mtp", centred_norms=True), len(recurrent)
    if "fc_hidden.weight" in head:
        recurrent.append(False)
        weights |= prefixed(f"blk.{last}.", layer(head / "layers.0", last) | prefixed("nextn.", _head_inputs(head)))
    keys |= hybrid_keys(checkpoint, recurrent) | {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": int(config["indexer_budget"]),
        "attention.compress_ratios": [0 if each else int(config["indexer_compress_ratio"]) for each in recurrent],
    }
    add_keys(writer, keys)
    return weights


def _streams_width(module: Module) -> int:
    return int(module.config["hc_count"] * module.width)


def _hyper_connection(module: Module, name: str, injects: bool = False) -> Weights:
    """Mixes the streams into a sublayer's input, and maybe says how much of its output each of them gets."""
    width, rank = _streams_width(module), module.config["hc_lowrank"]
    weights = module.norm(f"{name}_norm", "hc_norm", width)
    weights |= module.linear(f"{name}_down", "input_mix_weight_down", rank, width)
    weights |= module.linear(f"{name}_up", "input_mix_weight_up", width, rank)
    if injects:
        weights |= module.linear(f"{name}_inject", "block_inject_weight", module.config["hc_count"], width)
    return weights


def _sparse_attention(module: Module) -> Weights:
    indexer, size = module / "indexer", module.config["indexer_head_dim"]
    queries = module.config["indexer_n_heads"] * size
    both = indexer.weight("index_qk_proj.weight", queries + size, module.width)
    weights = {"q_proj.weight": both.take(range(queries)), "k_proj.weight": both.take(range(queries, queries + size))}
    weights |= indexer.norm("q_norm", "q_layernorm", size) | indexer.norm("k_norm", "k_layernorm", size)
    return gated_attention(module) | prefixed("indexer.", weights)


def _ngram_heads(config: Json) -> int:
    return int((config["ngram_size"] - 1) * config["heads_per_ngram"])


def _ngram_width(config: Json) -> int:
    """The length of the embeddings of all n-gram heads together."""
    return int(config.get("ple_embed_dim") or config["hidden_size"])


def _ngram_mixer(ple: Module) -> Weights:
    width, embedded = _streams_width(ple), _ngram_width(ple.config)
    weights = ple.linear("ple_key", "key_proj", width, embedded)
    weights |= ple.linear("ple_value", "value_proj", ple.width, embedded)
    for norm in "norm_key", "norm_query", "norm_conv":
        weights |= ple.norm(f"ple_{norm}", norm, width)
    return weights | ple.convolution("ple_conv1d", "conv1d", width, ple.config["ple_conv_kernel_size"])


def _ngram_table(table: Module) -> Weight:
    """It may be larger than the computer's memory, so it stays in the checkpoint's pieces."""
    config = table.config
    names = ["weight"] if "weight" in table else (f"shard_{i}.weight" for i in range(config["split_ngram_parts"]))

    def piece(name: str) -> Weight:
        rows = table.checkpoint.weights[f"{table.path}.{name}"].shape[0]
        return table.weight(name, rows, _ngram_width(config) // _ngram_heads(config))

    return joined([piece(name) for name in names])


def _ngram_keys(embedding: Module) -> Json:
    config = embedding.config

    def constants(name: str, count: int) -> np.ndarray:
        values = embedding.weight(name, count).read()
        return np.asarray(values if values.size else [1] * count, np.uint64)  # a preview has only the shapes

    ends = config["eos_token_id"]
    return {
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": int(ends[0] if isinstance(ends, list) else ends),
        "ple.image_token_id": config.get("image_token_id"),
        "ple.layer_multipliers": constants("layer_multipliers", config["ngram_size"]),
        "ple.head_offsets": constants("ngram_heads_offsets", _ngram_heads(config)),
        "ple.head_vocab_sizes": constants("ngram_heads_vocab_sizes", _ngram_heads(config)),
    }


def _head_inputs(head: Module) -> Weights:
    """The prediction head adds a projection of the token's embedding to one of each stream. GGUF joins the two."""
    halves = [head.weight(f"fc_{part}.weight", head.width, head.width) for part in ("embedding", "hidden")]
    weights = {"eh_proj.weight": Weight((head.width, 2 * head.width), lambda: np.hstack([h.read() for h in halves]))}
    weights |= head.norm("enorm", "pre_fc_norm_embedding")
    weights |= head.norm("hnorm", "pre_fc_norm_hidden", _streams_width(head))
    return weights | _hyper_connection(head / "hyper_connection_mixer", "hc_head")
