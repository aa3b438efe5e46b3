"""A file for each architecture, in GGUF's tensor names."""

from collections.abc import Callable

from vkinfer.arch import gemma3, gemma4, gpt2, gpt_oss, llama, phi3, qwen, qwen35
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.source import Source
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile

ARCHITECTURES: dict[str, Callable[[Source], Decoder]] = {
    "llama": llama.build,
    "qwen2": qwen.build,
    "qwen3": qwen.build,
    "qwen3moe": qwen.build,
    "qwen35": qwen35.build,
    "qwen35moe": qwen35.build,
    "gemma3": gemma3.build,
    "gemma4": gemma4.build,
    "gpt-oss": gpt_oss.build,
    "phi3": phi3.build,
    "gpt2": gpt2.build,
}


def architecture_of(file: GgufFile) -> Callable[[Source], Decoder]:
    name = file.metadata.string("general.architecture")
    if name not in ARCHITECTURES:
        raise VkinferError(f"The architecture {name!r} is not supported. vkinfer runs: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]
