"""The families that have Llama's layers: Llama 2 and 3.x, Mistral and its successors, SmolLM2 and SmolLM3."""

from gguf import GGUFWriter

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.decoder import add_keys, decoder, head_size_of, llama_layer, size_keys, window_keys
from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json
from vkinfer.files.checkpoint.rope import describe_rope, rope_settings


def describe_llama(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """Gives `writer` the hyperparameters, and returns the weights under their GGUF names."""
    config = checkpoint.config
    if config.get("sliding_window") and config["sliding_window"] < config["max_position_embeddings"]:
        raise VkinferError(
            f"{checkpoint.name} has a sliding_window, which a Llama has no use for. "
            'In config.json, set it to null, or set model_type to "mistral" if the model was trained with it.'
        )
    return _describe(checkpoint, writer, rope_settings(config), window_keys(checkpoint, None))


def describe_mistral(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    window = checkpoint.config.get("sliding_window", 4096)  # transformers' default
    return _describe(checkpoint, writer, rope_settings(checkpoint.config), window_keys(checkpoint, window))


def describe_mistral3(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """Mistral Small 3.1 has a plain Mistral inside. Ministral 3 adds YaRN, and queries that grow with the position."""
    config = checkpoint.config
    inner = config.get("text_config", config).get("model_type", "mistral")
    if inner == "mistral":
        return describe_mistral(checkpoint, writer)
    if inner != "ministral3":
        raise VkinferError(f"{checkpoint.name} has a {inner!r} model inside, which cannot be converted.")
    rope, keys = rope_settings(config, base=None), window_keys(checkpoint, config.get("sliding_window"))
    if rope.get("rope_type") == "yarn":
        keys["attention.temperature_scale"] = float(rope.pop("llama_4_scaling_beta"))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            keys["rope.scaling.yarn_log_multiplier"] = float(rope.pop("mscale_all_dim"))
    return _describe(checkpoint, writer, rope, keys, tied="text_config" in config)


def describe_smollm3(checkpoint: Checkpoint, writer: GGUFWriter) -> Weights:
    """A GGUF of this family has no RoPE in every fourth layer, and cannot say otherwise."""
    config = checkpoint.config
    if config.get("no_rope_layers") is None:
        checkpoint.expect("no_rope_layer_interval", 4)
    elif any(has_rope != (index % 4 < 3) for index, has_rope in enumerate(config["no_rope_layers"])):
        checkpoint.refuse("no_rope_layers")
    checkpoint.expect("use_sliding_window", False)
    keys = window_keys(checkpoint, config.get("sliding_window"), config["num_hidden_layers"])
    return _describe(checkpoint, writer, rope_settings(config, base=2e6), keys, tied=True)


def _describe(checkpoint: Checkpoint, writer: GGUFWriter, rope: Json, keys: Json, tied: bool = False) -> Weights:
    config = checkpoint.config
    add_keys(writer, size_keys(config) | keys)
    weights = describe_rope(config, rope, head_size_of(config), writer)
    return weights | decoder(Module(checkpoint, "model"), llama_layer, tied=tied)
