"""BERT, the RoBERTas and Nomic's BERT, with a reranker's head if the checkpoint has one."""

from gguf import GGUFWriter, PoolingType

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.decoder import add_keys
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_NOMIC_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
"""The settings of Nomic's own code, and what transformers calls them."""


def describe_bert(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config, model = checkpoint.config, _model(checkpoint)
    checkpoint.expect("position_embedding_type", "absolute")
    checkpoint.expect("is_decoder", False)
    checkpoint.expect("hidden_act", "gelu", "gelu_new", "gelu_pytorch_tanh")
    width, hidden, rows = model.width, config["intermediate_size"], config["max_position_embeddings"]
    first = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1  # RoBERTa's first position
    positions = model.weight("embeddings.position_embeddings.weight", rows, width).take(range(first, rows))
    activation = None if config.get("hidden_act", "gelu") == "gelu" else config["hidden_act"]
    add_keys(writer, _keys(config) | {"context_length": rows - first, "hidden_activation": activation})

    weights = _embeddings(model, writer, "embeddings.LayerNorm") | {"position_embd.weight": positions}
    for index in range(config["num_hidden_layers"]):
        layer = model / "encoder.layer" / index
        own = _layer_norm(layer, "attn_output_norm", "attention.output.LayerNorm")
        own |= _layer_norm(layer, "layer_output_norm", "output.LayerNorm")
        for name, source, (outputs, inputs) in (
            ("attn_q", "attention.self.query", (width, width)),
            ("attn_k", "attention.self.key", (width, width)),
            ("attn_v", "attention.self.value", (width, width)),
            ("attn_output", "attention.output.dense", (width, width)),
            ("ffn_up", "intermediate.dense", (hidden, width)),
            ("ffn_down", "output.dense", (width, hidden)),
        ):
            own |= layer.linear(name, source, outputs, inputs, True)
        weights |= prefixed(f"blk.{index}.", own)
    return weights | _classifier(model, writer)


def describe_nomic_bert(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    config |= {new: config[old] for old, new in _NOMIC_NAMES.items() if config.get(old) is not None}
    config.setdefault("max_position_embeddings", 2048)
    for key in ("prenorm", "causal", "use_rms_norm", "parallel_block", "rotary_emb_interleaved", "moe_every_n_layers"):
        checkpoint.expect(key, False, None)
    checkpoint.expect("activation_function", "swiglu")
    checkpoint.expect("hidden_act", "silu")
    checkpoint.expect("rotary_emb_fraction", 1)
    checkpoint.expect("rotary_emb_scale_base", None)
    model = _model(checkpoint)
    width, hidden, rope = model.width, config["intermediate_size"], rope_settings(config, base=1000.0)
    if rope.get("rope_type") == "dynamic":  # which stretches only the texts that are longer than those of training
        rope = {"rope_theta": rope["rope_theta"]}
    add_keys(writer, _keys(config))
    weights = describe_rope(config, rope, width // config["num_attention_heads"], writer)

    weights |= _embeddings(model, writer, "emb_ln")
    for index in range(config["num_hidden_layers"]):
        layer = model / "encoder.layers" / index
        own = _layer_norm(layer, "attn_output_norm", "norm1") | _layer_norm(layer, "layer_output_norm", "norm2")
        for name, source, (outputs, inputs) in (
            ("attn_qkv", "attn.Wqkv", (3 * width, width)),
            ("attn_output", "attn.out_proj", (width, width)),
            ("ffn_up", "mlp.fc11", (hidden, width)),
            ("ffn_gate", "mlp.fc12", (hidden, width)),
            ("ffn_down", "mlp.fc2", (width, hidden)),
        ):
            own |= layer.linear(name, source, outputs, inputs, f"{source}.bias" in layer)
        weights |= prefixed(f"blk.{index}.", own)
    return weights


def _model(checkpoint: Checkpoint) -> Module:
    """All the tensors, under one prefix and today's names, whether the model was saved with a head or without."""
    for name in list(checkpoint.weights):
        *path, last = name.removeprefix("bert.").removeprefix("roberta.").split(".")
        checkpoint.weights[".".join(["model", *path, _OLD_NAMES.get(last, last)])] = checkpoint.weights.pop(name)
    for unused in ("embeddings.position_ids", "embeddings.token_type_ids", "pooler.", "cls.", "lm_head."):
        checkpoint.leave_out(f"model.{unused}")
    return Module(checkpoint, "model")


def _keys(config: Json) -> Json:
    return {
        "block_count": config["num_hidden_layers"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-12)),
        "attention.causal": False,
    }


def _embeddings(model: Module, writer: GGUFWriter, norm: str) -> Weights:
    config = model.config
    writer.add_token_type_count(types := config.get("type_vocab_size", 2))
    return _layer_norm(model, "token_embd_norm", norm) | {
        "token_embd.weight": model.weight("embeddings.word_embeddings.weight", config["vocab_size"], model.width),
        "token_types.weight": model.weight("embeddings.token_type_embeddings.weight", types, model.width),
    }


def _layer_norm(module: Module, name: str, source: str) -> Weights:
    return {f"{name}.{kind}": module.weight(f"{source}.{kind}", module.width) for kind in ("weight", "bias")}


def _classifier(model: Module, writer: GGUFWriter) -> Weights:
    """A hidden layer and a score. The first is BERT's pooler, or a part of RoBERTa's head."""
    hidden, score = "pooler.dense", "classifier"
    if "classifier.out_proj.weight" in model:
        hidden, score = "classifier.dense", "classifier.out_proj"
    if not (weight := model.checkpoint.weights.get(f"{model.path}.{score}.weight")):
        return {}
    if weight.shape[0] != 1:
        raise VkinferError(
            f"{model.checkpoint.name} is a classifier with {weight.shape[0]} labels. Use a reranker, which has one."
        )
    writer.add_pooling_type(PoolingType.RANK)
    width = model.width
    return model.linear("cls", hidden, width, width, True) | model.linear("cls.output", score, 1, width, True)
