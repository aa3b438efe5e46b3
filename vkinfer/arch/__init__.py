"""Builds a file's network: `families` has the architectures, and the other modules the blocks that they share."""

from vkinfer.arch.adapters import Adapters
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families import architectures, head_builder, model_builder
from vkinfer.arch.segment import Segment
from vkinfer.arch.source import Source
from vkinfer.arch.unread import refuse_unread
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.files.lora import Updates
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.weights import WeightLoader


def has_head(file: GgufFile) -> bool:
    return head_builder(_architecture(file)) is not None and any("nextn." in name for name in file.tensors)


def is_head_alone(file: GgufFile) -> bool:
    """Whether the file has a prediction head without the layers of its model."""
    has_layers = model_builder(_architecture(file)) and any(name.startswith("blk.0.") for name in file.tensors)
    return has_head(file) and not has_layers


def build_head(file: GgufFile, loader: WeightLoader, kv_format: KvFormat, model: Decoder) -> Decoder:
    build = head_builder(_architecture(file))
    assert build is not None
    return build(Source(file, loader, kv_format, with_heads=True), model)


def build_network(
    file: GgufFile,
    loader: WeightLoader,
    kv_format: KvFormat,
    updates: Updates | None = None,
    segment: Segment | None = None,
) -> Decoder:
    """The file's model, with its weights placed by `loader`. A file that holds more maths than that is refused."""
    name = _architecture(file)
    if is_head_alone(file):
        raise VkinferError(f"{file.path} is only a prediction head. Run its model, and give this file with --draft.")
    build = model_builder(name)
    if build is None:
        raise VkinferError(f"The architecture {name!r} is not supported. vkinfer runs: {', '.join(architectures())}.")
    source = Source(file, loader, kv_format)
    source.adapters = Adapters(updates or {})
    source.layout.holds = segment.holds if segment else None
    decoder = build(source)
    refuse_unread(file, source)
    source.adapters.refuse_unread(file.tensors)
    if segment:
        segment.trim(decoder)
    return decoder


def _architecture(file: GgufFile) -> str:
    return file.metadata.string("general.architecture")
