"""The vision towers of checkpoints, as the projector files that llama.cpp's converter would make of them."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

from gguf import GGUFWriter

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.decoder import add_keys
from vkinfer.files.checkpoint.module import Module, Weights, prefixed
from vkinfer.files.checkpoint.reader import Checkpoint, Json, Weight


class _Tower(Checkpoint):
    """A checkpoint that has only the tower's settings and tensors."""

    @cached_property
    def config(self) -> Json:
        return dict(self.json("config.json")["vision_config"])

    @cached_property
    def weights(self) -> dict[str, Weight]:
        return {name.removeprefix("model."): weight for name, weight in self.encoder_weights.items()}


def has_tower(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has a tower that can be converted."""
    return checkpoint.config.get("model_type") in _TOWERS and bool(checkpoint.encoder_weights)


def describe_tower(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """Gives the writer the tower's keys, and returns its weights under their GGUF names."""
    tower = _Tower(**{name: getattr(checkpoint, name) for name in ("name", "folder", "files", "fetch")})
    processor = checkpoint.json("preprocessor_config.json")
    processor |= checkpoint.json("processor_config.json").get("image_processor", {})
    if "image_mean" not in processor:
        raise VkinferError(f"{checkpoint.name} has no preprocessor_config.json that says how to prepare pictures.")
    tower.expect("hidden_act", "gelu_pytorch_tanh")
    kind, keys, weights = _TOWERS[checkpoint.config["model_type"]](tower, checkpoint.config, processor)
    tower.refuse_unused_weights()
    keys |= {name: [float(value) for value in processor[name]] for name in ("image_mean", "image_std")}
    keys["projection_dim"] = checkpoint.config["hidden_size"]
    flags = {"has_vision_encoder": True, "use_gelu": True, "projector_type": kind}
    add_keys(writer, flags | {f"vision.{name}": value for name, value in keys.items()})
    return weights


def _smolvlm(tower: Checkpoint, model: Json, processor: Json) -> tuple[str, Json, Weights]:
    """Its checkpoints leave out the sizes that are transformers' defaults."""
    defaults = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16}
    tower.config.update(defaults | {"image_size": 224, "patch_size": 32} | tower.config)
    config, module, merge = tower.config, Module(tower, "vision_model"), model.get("scale_factor", 2)
    width, patch, side = module.width, config["patch_size"], config["image_size"]
    weights = _biased(module / "embeddings", "v.patch_embd", "patch_embedding", width, 3, patch, patch)
    weights |= module.linear("v.position_embd", "embeddings.position_embedding", (side // patch) ** 2, width)
    for index in range(config["num_hidden_layers"]):
        layer = module / "encoder.layers" / index
        own = _mlp(layer / "mlp", "ffn_up", "ffn_down", "fc", width, config["intermediate_size"], width)
        for name in ("q", "k", "v", "out"):
            own |= _biased(layer / "self_attn", f"attn_{name}", f"{name}_proj", width, width)
        own |= _biased(layer, "ln1", "layer_norm1", width) | _biased(layer, "ln2", "layer_norm2", width)
        weights |= prefixed(f"v.blk.{index}.", own)
    weights |= _biased(module, "v.post_ln", "post_layernorm", width)
    connector = replace(module, path="connector.modality_projection")
    weights |= connector.linear("mm.model.fc", "proj", model["hidden_size"], width * merge**2)

    splits = processor.get("do_image_splitting", True)
    keys = _sizes(config, config["num_hidden_layers"], config["num_attention_heads"], side)
    keys |= {
        "projector.scale_factor": merge,
        "preproc_image_size": processor["size"]["longest_edge"] if splits else side,
    }
    return "idefics3", keys, weights


def _qwen(tower: Checkpoint, model: Json, processor: Json) -> tuple[str, Json, Weights]:
    config, module = tower.config, Module(tower, "visual")
    width, patch, merge = module.width, config["patch_size"], config["spatial_merge_size"]
    merged, deep = width * merge**2, config.get("deepstack_visual_indexes") or []
    weights = _biased(module, "v.patch_embd", "patch_embed.proj", width, 3, 2, patch, patch)
    frames = weights["v.patch_embd.weight"]
    for index, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        weights[name] = frames.take([index], axis=2).reshaped(width, 3, patch, patch)
    weights |= module.linear("v.position_embd", "pos_embed", config["num_position_embeddings"], width)
    for index in range(config["depth"]):
        layer = module / "blocks" / index
        own = _mlp(layer / "mlp", "ffn_up", "ffn_down", "linear_fc", width, config["intermediate_size"], width)
        own |= _biased(layer, "attn_qkv", "attn.qkv", 3 * width, width)
        own |= _biased(layer, "attn_out", "attn.proj", width, width)
        own |= _biased(layer, "ln1", "norm1", width) | _biased(layer, "ln2", "norm2", width)
        weights |= prefixed(f"v.blk.{index}.", own)
    weights |= _biased(module / "merger", "v.post_ln", "norm", width)
    weights |= _mlp(module / "merger", "mm.0", "mm.2", "linear_fc", merged, merged, model["hidden_size"])
    for number, index in enumerate(deep):
        merger = module / "deepstack_merger_list" / number
        own = _mlp(merger, "fc1", "fc2", "linear_fc", merged, merged, model["hidden_size"])
        weights |= prefixed(f"v.deepstack.{index}.", own | _biased(merger, "norm", "norm", merged))

    keys = _sizes(config, config["depth"], config["num_heads"], math.isqrt(config["num_position_embeddings"]) * patch)
    keys |= {"spatial_merge_size": merge, "is_deepstack_layers": [index in deep for index in range(config["depth"])]}
    size = processor.get("size") or {}
    keys |= {"image_min_pixels": size.get("shortest_edge"), "image_max_pixels": size.get("longest_edge")}
    return "qwen3vl_merger", keys, weights


def _sizes(config: Json, layers: int, heads: int, side: int) -> Json:
    return {
        "image_size": side,
        "patch_size": config["patch_size"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "block_count": layers,
        "attention.head_count": heads,
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-6)),
    }


def _biased(module: Module, name: str, source: str, *shape: int) -> Weights:
    """A linear layer, a convolution or a LayerNorm."""
    weight, bias = module.weight(f"{source}.weight", *shape), module.weight(f"{source}.bias", shape[0])
    return {f"{name}.weight": weight, f"{name}.bias": bias}


def _mlp(module: Module, up: str, down: str, source: str, inputs: int, hidden: int, outputs: int) -> Weights:
    return _biased(module, up, f"{source}1", hidden, inputs) | _biased(module, down, f"{source}2", outputs, hidden)


_TOWERS: dict[str, Callable[[Checkpoint, Json, Json], tuple[str, Json, Weights]]] = {
    **dict.fromkeys(("idefics3", "smolvlm"), _smolvlm),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"), _qwen),
}
