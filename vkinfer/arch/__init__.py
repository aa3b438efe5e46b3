"""A file for each architecture, in GGUF's tensor names."""

from collections.abc import Callable, Sequence
from typing import Protocol

from vkinfer.arch.llama import Llama
from vkinfer.arch.source import Source
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.ops.kv_cache import Heads, KvCache
from vkinfer.ops.step import Rows, Step


class Network(Protocol):
    vocabulary: int
    trained_context: int
    layer_heads: list[Heads]
    """The shape of each layer's cache."""

    def forward(self, step: Step, caches: Sequence[KvCache]) -> Rows:
        """Add a pass over the step's batch, and return its logits. One function serves prefill and decode."""


ARCHITECTURES: dict[str, Callable[[Source], Network]] = {"llama": Llama}


def architecture_of(file: GgufFile) -> Callable[[Source], Network]:
    name = file.metadata.string("general.architecture")
    if name not in ARCHITECTURES:
        raise VkinferError(f"The architecture {name!r} is not supported. vkinfer runs: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]
