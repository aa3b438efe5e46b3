"""The checkpoints of embedders and rerankers: a backbone, and the modules that sentence-transformers puts after it."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from gguf import GGUFWriter, PoolingType

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint import bert
from vkinfer.files.checkpoint.decoder import (
    add_keys,
    attention,
    decoder,
    each_layer,
    head_norms,
    head_size_of,
    layer_kinds,
    layer_norms,
    size_keys,
)
from vkinfer.files.checkpoint.families import FAMILIES, Family
from vkinfer.files.checkpoint.feed_forward import dense_mlp
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings
from vkinfer.files.checkpoint.subwords import describe_embedder_vocabulary

Describe = Callable[[Checkpoint, GGUFWriter], Weights]

_ENCODERS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "camembert"), Family("bert", bert.describe_bert)),
    "nomic_bert": Family("nomic-bert", bert.describe_nomic_bert),
}
_POOLINGS = {
    **dict.fromkeys(("mean", "mean_tokens"), PoolingType.MEAN),
    **dict.fromkeys(("cls", "cls_token"), PoolingType.CLS),
    "lasttoken": PoolingType.LAST,
}


def embedder_family(checkpoint: Checkpoint) -> Family | None:
    """How to convert the checkpoint, if it is an encoder or a decoder that embeds."""
    model_type = str(checkpoint.config.get("model_type"))
    if model_type in _ENCODERS:
        family = _ENCODERS[model_type]
    elif model_type == "gemma3_text" and checkpoint.config.get("use_bidirectional_attention"):
        family = Family("gemma-embedding", partial(_headless, _describe_gemma))
    elif model_type in FAMILIES and any(kind == "Pooling" for kind, _ in _modules(checkpoint)):
        family = replace(FAMILIES[model_type], describe=partial(_headless, FAMILIES[model_type].describe))
    else:
        return None
    return replace(family, describe=partial(_with_modules, family.describe), vocabulary=describe_embedder_vocabulary)


def _headless(describe: Describe, checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """Describes a decoder as if it had been saved as a language model whose output matrix is its embedding."""
    checkpoint.weights.pop("lm_head.weight", None)
    for name in [name for name in checkpoint.weights if not name.startswith("model.")]:
        checkpoint.weights[f"model.{name}"] = checkpoint.weights.pop(name)
    checkpoint.config["tie_word_embeddings"] = True
    return describe(checkpoint, writer)


def _describe_gemma(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    config = checkpoint.config
    checkpoint.expect("hidden_activation", "gelu_pytorch_tanh")
    checkpoint.expect("attention_bias", False)
    checkpoint.expect("attn_logit_softcapping", None)
    ropes, period = config.get("rope_parameters") or {}, config.get("sliding_window_pattern", 6)
    local = ropes.get("sliding_attention") or {"rope_theta": config.get("rope_local_base_freq", 1e4)}
    if local.get("rope_type", "default") != "default":
        checkpoint.refuse("rope_parameters")
    kinds = ["sliding_attention" if (index + 1) % period else "full_attention" for index in each_layer(config)]
    kinds = layer_kinds(checkpoint, config.get("layer_types") or kinds, "full_attention", "sliding_attention")
    slides, scalar = [kind == "sliding_attention" for kind in kinds], config.get("query_pre_attn_scalar", 256)
    keys = {
        "attention.causal": False,
        "attention.sliding_window": int(config["sliding_window"]),
        "attention.scale": None if scalar == head_size_of(config) else scalar**-0.5,
        "rope.freq_base_swa": float(local["rope_theta"]),
    }
    add_keys(writer, size_keys(config | {"hidden_act": "silu"}) | keys)  # transformers ignores that key here
    if slides != [index % 6 < 5 for index in each_layer(config)]:
        writer.add_sliding_window_pattern(slides)
    rope = rope_settings(config | {"rope_parameters": ropes.get("full_attention")}, base=1e6)
    weights = describe_rope(config, rope, head_size_of(config), writer)
    return weights | decoder(Module(checkpoint, "model", centred_norms=True), _gemma_layer)


def _gemma_layer(layer: Module, index: int) -> Weights:
    norms = layer.norm("ffn_norm", "pre_feedforward_layernorm")
    norms |= layer.norm("post_ffw_norm", "post_feedforward_layernorm") | layer_norms(layer, "post_attention_norm")
    return norms | attention(layer / "self_attn") | head_norms(layer / "self_attn") | dense_mlp(layer / "mlp")


def _with_modules(describe: Describe, checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """The backbone, its pooling, and up to two Dense modules. Results are normalized with or without that module."""
    weights, modules = describe(checkpoint, writer), _modules(checkpoint)
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch("(Transformer( Pooling( Dense){0,2}( Normalize)?)?)?", kinds):
        raise VkinferError(f"{checkpoint.name} has the modules {kinds[:200]}, which a GGUF cannot describe.")
    if "cls.output.weight" in weights:
        return weights
    pooling = PoolingType.MEAN  # as sentence-transformers takes a plain checkpoint
    for index, (kind, path) in enumerate(modules):
        if kind == "Pooling":
            pooling = _pooling(_part(checkpoint, path))
        elif kind == "Dense":
            weights |= _dense(_part(checkpoint, path), f"dense_{index}", writer)
    writer.add_pooling_type(pooling)
    return weights


def _modules(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """The class and the folder of each module in modules.json."""
    if not (path := checkpoint.find("modules.json")):
        return []
    try:
        return [(module["type"].rpartition(".")[2], module["path"]) for module in json.loads(path.read_bytes())]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise VkinferError(f"{path} is not a list of modules. Download it again.") from None


def _part(checkpoint: Checkpoint, folder: str) -> Checkpoint:
    """A module's folder, which is laid out like a checkpoint."""
    if not re.fullmatch(r"\w[\w.-]*", folder):
        raise VkinferError(f"modules.json in {checkpoint.name} names {folder[:80]!r}, which is no folder beside it.")

    def fetch(file: str) -> Path:
        if not (path := checkpoint.fetch(f"{folder}/{file}")).is_file():
            raise VkinferError(f"{checkpoint.name} has no {folder}/{file}. Give the whole checkpoint.")
        return path

    files = "config.json", "model.safetensors"
    return Checkpoint(f"{checkpoint.name}/{folder}", checkpoint.folder / folder, files, fetch)


def _pooling(module: Checkpoint) -> PoolingType:
    config: Json = module.config
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    if stated := config.get("pooling_mode"):
        modes = [stated] if isinstance(stated, str) else stated
    if len(modes) != 1 or modes[0] not in _POOLINGS:
        raise VkinferError(
            f"{module.name} pools by {' and '.join(modes)[:200] or 'nothing'}. "
            "Only the mean, the first token or the last can be converted."
        )
    return _POOLINGS[modes[0]]


def _dense(module: Checkpoint, name: str, writer: GGUFWriter) -> Weights:
    config = module.config
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        module.refuse("activation_function")
    rows, columns = config["out_features"], config["in_features"]
    keys = {"feat_in": columns, "feat_out": rows, "activation": "tanh" if activation == "Tanh" else None}
    add_keys(writer, {f"{name}_{key}": value for key, value in keys.items()})
    weights = {f"{name}.weight": module.weight("linear.weight", rows, columns)}
    weights |= {f"{name}.bias": module.weight("linear.bias", rows)} if config.get("bias", True) else {}
    module.refuse_unused_weights()
    return weights
