"""A file for each family of models, found by the `general.architecture` of a GGUF file.

A family's `build` makes its model, and its `build_head`, if it has one, makes the prediction head that drafts for it.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.source import Source

_OTHER_NAMES = {
    "gemma4-assistant": "gemma4_assistant",
    "gpt-oss": "gpt_oss",
    "granitemoe": "granite",
    "lfm2moe": "lfm2",
    "nemotron_h_moe": "nemotron_h",
    "qwen35moe": "qwen35",
    "qwen3moe": "qwen3",
    "qwen3vlmoe": "qwen3vl",
}
"""The architectures whose file is not named after them."""


def architectures() -> list[str]:
    """The names of all the architectures that can be run."""
    return [name for name in sorted(_files()) if model_builder(name)]


def model_builder(architecture: str) -> Callable[[Source], Decoder] | None:
    return getattr(_family(architecture), "build", None)


def head_builder(architecture: str) -> Callable[[Source, Decoder], Decoder] | None:
    return getattr(_family(architecture), "build_head", None)


def _family(architecture: str) -> ModuleType | None:
    file = _files().get(architecture)
    return import_module(f"{__name__}.{file}") if file else None


def _files() -> dict[str, str]:
    files = {module.name for module in iter_modules(__path__)}
    others = {name: file for name, file in _OTHER_NAMES.items() if file in files}
    return {file: file for file in files - {name.replace("-", "_") for name in others}} | others
