"""Qwen2, Qwen2.5 and Qwen3. In GGUF they rotate heads as transformers does, so no rows move."""

from gguf import GGUFWriter

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.decoder import describe_decoder
from vkinfer.files.checkpoint.reader import Checkpoint, Weight


def describe_qwen2(checkpoint: Checkpoint, writer: GGUFWriter) -> dict[str, Weight]:
    _refuse_windows(checkpoint)
    return describe_decoder(checkpoint, writer, biased=("attn_q", "attn_k", "attn_v"))


def describe_qwen3(checkpoint: Checkpoint, writer: GGUFWriter) -> dict[str, Weight]:
    _refuse_windows(checkpoint)
    if checkpoint.config.get("attention_bias"):
        raise VkinferError(f"{checkpoint.name} is a Qwen3 with attention biases, so it cannot be converted.")
    return describe_decoder(checkpoint, writer, head_norms=True)


def _refuse_windows(checkpoint: Checkpoint) -> None:
    """Only the layers from `max_window_layers` on have a window, and there may be none."""
    config = checkpoint.config
    if config.get("use_sliding_window") and config.get("max_window_layers", 0) < config["num_hidden_layers"]:
        raise VkinferError(
            f"{checkpoint.name} has sliding windows, which a GGUF of Qwen cannot describe. "
            "To convert it without them, set use_sliding_window to false in config.json."
        )
