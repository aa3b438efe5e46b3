"""What the families share: the sizes, the embedding and the output, and layers of attention and a feed-forward."""

from collections.abc import Callable, Collection

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.feed_forward import dense_mlp
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.reader import Checkpoint, Json, Weight

Layer = Callable[[Module, int], Weights]
"""Gives the weights of the layer with this index, under their names within a GGUF block."""

QKV = "attn_q", "attn_k", "attn_v"

_KINDS = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    "qwen_sparse_attention": "indexed_attention",
}
"""The names that published checkpoints give their layers, and what transformers calls them today."""


def head_size_of(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def kv_heads_of(config: Json) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def each_layer(config: Json) -> range:
    """For lists that are made before any tensor has shown that the layers exist."""
    if config["num_hidden_layers"] > 1 << 16:
        raise ValueError("num_hidden_layers is too large")
    return range(config["num_hidden_layers"])


def layer_kinds(checkpoint: Checkpoint, listed: list[str], *known: str) -> list[str]:
    """Checks a list of each layer's kind."""
    kinds = [_KINDS.get(kind, kind) for kind in listed]
    if unknown := set(kinds) - set(known):
        raise VkinferError(f"{checkpoint.name} has {min(unknown)} layers, so it cannot be converted.")
    if len(kinds) != checkpoint.config.get("num_hidden_layers", len(kinds)):
        raise ValueError(f"the kinds of {len(kinds)} layers are listed, which is not num_hidden_layers")
    return kinds


def add_keys(writer: GGUFWriter, keys: Json) -> None:
    """Adds keys under the architecture's name, with the types that llama.cpp expects. None stands for no key."""
    for key, value in keys.items():
        name = f"{writer.arch}.{key}"
        if isinstance(value, np.ndarray):
            writer.add_key_value(name, value.tolist(), GGUFValueType.ARRAY, GGUFValueType[value.dtype.name.upper()])
        elif value is not None:
            type = GGUFValueType.get_type(value)
            writer.add_key_value(name, value, GGUFValueType.UINT32 if type == GGUFValueType.INT32 else type)


def size_keys(config: Json, layers: int | None = None, epsilon: str = "rms_norm_eps") -> Json:
    """The keys that every family has."""
    if config.get("hidden_act", "silu") != "silu":
        raise VkinferError("The model has an activation other than SiLU, so it cannot be converted.")
    return {
        "block_count": layers or config["num_hidden_layers"],
        "vocab_size": config["vocab_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": kv_heads_of(config),
        "attention.key_length": head_size_of(config),
        "attention.value_length": head_size_of(config),
        "attention.layer_norm_rms_epsilon": float(config[epsilon]),
    }


def decoder(model: Module, layer: Layer, final_norm: Weights | None = None, tied: bool = False) -> Weights:
    """The embedding, the layers, the last norm and the output. `tied` is the family's default."""
    embedding = model.weight("embed_tokens.weight", model.config["vocab_size"], model.width)
    weights = {"token_embd.weight": embedding}
    for index in range(model.config["num_hidden_layers"]):
        weights |= prefixed(f"blk.{index}.", layer(model / "layers" / index, index))
    weights |= final_norm or model.norm("output_norm", "norm")
    return weights | model.checkpoint.output_matrix(embedding, model.config.get("tie_word_embeddings", tied))


def layer_norms(layer: Module, second: str = "ffn_norm") -> Weights:
    """The norms before attention and before the feed-forward. Families differ in GGUF's name for the second."""
    return layer.norm("attn_norm", "input_layernorm") | layer.norm(second, "post_attention_layernorm")


def attention(module: Module, biased: Collection[str] = (), gated: bool = False, output: str = "o_proj") -> Weights:
    """`biased` has the GGUF names of the layers with a bias. If `gated`, each query is followed by its gate."""
    size, width = head_size_of(module.config), module.width
    queries, keys = module.config["num_attention_heads"] * size, kv_heads_of(module.config) * size
    layers = {
        "attn_q": ("q_proj", queries * (2 if gated else 1), width),
        "attn_k": ("k_proj", keys, width),
        "attn_v": ("v_proj", keys, width),
        "attn_output": (output, width, queries),
    }
    weights: Weights = {}
    for name, (source, rows, columns) in layers.items():
        weights |= module.linear(name, source, rows, columns, name in biased)
    return weights


def head_norms(module: Module, suffix: str = "norm") -> Weights:
    size = head_size_of(module.config)
    return module.norm("attn_q_norm", f"q_{suffix}", size) | module.norm("attn_k_norm", f"k_{suffix}", size)


def llama_attention(module: Module) -> Weights:
    """transformers rotates element i of a head with element i + head_size / 2; GGUF's `llama` rotates neighbours."""

    def pair_neighbours(weight: Weight) -> Weight:
        halves = (-1, 2, head_size_of(module.config) // 2, *weight.shape[1:])  # [head, half, pair, column]
        return weight.map(lambda values: values.reshape(halves).swapaxes(1, 2).reshape(weight.shape))

    weights = attention(module, (*QKV, "attn_output") if module.config.get("attention_bias") else ())
    return {name: pair_neighbours(each) if name.startswith(QKV[:2]) else each for name, each in weights.items()}


def llama_layer(layer: Module, index: int) -> Weights:
    return layer_norms(layer) | llama_attention(layer / "self_attn") | dense_mlp(layer / "mlp")


def window_keys(checkpoint: Checkpoint, window: int | None, full_layers: int = 0) -> Json:
    """The sliding window, which GGUF's Llama and Qwen have in every layer or in none.

    Unless config.json has `layer_types`, the layers after the first `full_layers` have the window.
    """
    config = checkpoint.config
    kinds = {"full_attention"} if full_layers > 0 else set()
    kinds |= {"sliding_attention"} if full_layers < config["num_hidden_layers"] else set()
    if listed := config.get("layer_types"):
        kinds = set(layer_kinds(checkpoint, listed, "full_attention", "sliding_attention"))
    if not window or "sliding_attention" not in kinds:
        return {}
    if "full_attention" in kinds:
        raise VkinferError(
            f"{checkpoint.name} has sliding windows in only some layers, which a GGUF of its family cannot describe. "
            "To convert it without them, set sliding_window to null in config.json."
        )
    return {"attention.sliding_window": window}
