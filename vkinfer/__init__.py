"""Run GGUF language models on any Vulkan GPU.

Everything heavy is imported on first use, so that `vkinfer --help` is instant and tokenizers need no Vulkan.
"""

import os

from vkinfer.errors import DeviceLost, IncompleteReply, PromptTooLong, VkinferError, VkinferWarning

TYPE_CHECKING = False  # importing `typing` takes time, in which the command line couldn't yet answer Ctrl-C
if TYPE_CHECKING:
    from typing import Never

    from vkinfer.engine.events import Reply
    from vkinfer.engine.generation import Piece
    from vkinfer.engine.model import Model
    from vkinfer.engine.stream import Stream
    from vkinfer.files.gguf import GgufFile
    from vkinfer.text.tokenizer import Tokenizer

    Adapter = str | os.PathLike[str] | tuple[str | os.PathLike[str], float]

__all__ = [
    "DeviceLost",
    "IncompleteReply",
    "Model",
    "Piece",
    "PromptTooLong",
    "Reply",
    "Stream",
    "Tokenizer",
    "VkinferError",
    "VkinferWarning",
    "load",
    "load_tokenizer",
]

_MODULES = {
    "Model": "engine.model",
    "Piece": "engine.generation",
    "Reply": "engine.events",
    "Stream": "engine.stream",
    "Tokenizer": "text.tokenizer",
}

if not TYPE_CHECKING:  # a type checker would take any misspelt name for one that this supplies

    def __getattr__(name: str) -> type:
        """Imports a public class when it is first named."""
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module 'vkinfer' has no attribute {name!r}")
        return getattr(import_module(f"vkinfer.{_MODULES[name]}"), name)


def load(
    model: str | os.PathLike[str] | None = None,
    ctx: int | None = None,
    device: int | str | None = None,
    kv_type: str = "f16",
    max_memory: int | str | None = None,
    *,
    parallel: int | None = None,
    speculate: bool = False,
    draft: str | os.PathLike[str] | None = None,
    chat_template: str | None = None,
    mmproj: str | os.PathLike[str] | bool | None = None,
    lora: "Adapter | list[Adapter] | None" = None,
    tensor_split: str | list[float] | tuple[float, ...] | None = None,
    **unknown: "Never",
) -> "Model":
    """Load a file, a Hub repository or a catalog name onto the best device, or onto the one with this index or name.

    `max_memory` caps the device memory that is used, in bytes or as a size such as "6G". `parallel` is how many
    prompts `generate_many` and `chat_many` run at once; left out, it is as many as suit the device. `speculate` and
    `draft`, a smaller model, switch speculative decoding on. `chat_template` is Jinja source to replace the file's.
    `mmproj` is the projector that reads pictures. Left out, it is the model's own if it has one; False loads none.
    `lora` is the path of a LoRA adapter, or a pair of a path and a scale, or a list of those.

    A `device` such as "0,1" splits the layers over those devices: by their free memory, or in the proportions of
    `tensor_split`, such as (3, 1).

    An embedding model has `embed`, and a reranker `rerank`. For those, `ctx` limits the tokens of a text.
    """
    from dataclasses import replace

    from vkinfer.engine.settings import LoadSettings, parse_adapter, parse_shares, parse_size
    from vkinfer.loading import loader_for

    if unknown:
        raise VkinferError(f"`load` has no argument {min(unknown)!r}. help(vkinfer.load) lists those that it has.")
    if isinstance(chat_template, str) and "{" not in chat_template and not chat_template.replace("-", "").isalnum():
        raise VkinferError("`chat_template` must be Jinja source or a built-in template's name. Read a file first.")
    size = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
    settings = LoadSettings(ctx, kv_type, size, parallel, speculate, chat_template)  # checked before any download
    adapters = lora if isinstance(lora, list) else [] if lora is None else [lora]
    settings = replace(settings, mmproj=mmproj, adapters=tuple(map(parse_adapter, adapters)))
    settings = replace(settings, tensor_split=None if tensor_split is None else parse_shares(tensor_split))
    file = _open(model)
    return loader_for(file)(file, replace(settings, draft=None if draft is None else _open(draft)), device)


def load_tokenizer(model: str | os.PathLike[str] | None = None) -> "Tokenizer":
    """Load a model's tokenizer alone. It needs no GPU, and the file needs no weights."""
    from vkinfer.text.tokenizer import Tokenizer

    return Tokenizer(_open(model).metadata)


def _open(model: str | os.PathLike[str] | None) -> "GgufFile":
    from vkinfer.files.gguf import read_gguf
    from vkinfer.files.hub import resolve

    if not isinstance(model, str | os.PathLike | None):
        raise VkinferError(f"A model is named by a string or a path, not by a value of type {type(model).__name__}.")
    if model is not None and "\0" in os.fsdecode(model):
        raise VkinferError("The model's name has a NUL character. Check the path.")
    return read_gguf(resolve(model))
