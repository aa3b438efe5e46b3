"""`vkinfer info`: what is in a model's file, even one that can't be run, and how it would fit in memory."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vkinfer.cli.loading import (
    CtxOption,
    DevicesOption,
    KvType,
    KvTypeOption,
    LoadFlags,
    MaxMemoryOption,
    OptionalModel,
    TensorSplitOption,
)
from vkinfer.cli.progress import bars
from vkinfer.cli.tables import byte_size, plain_table
from vkinfer.cli.terminal import visible, write
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from vkinfer.engine.plan import Plan
    from vkinfer.files.gguf import GgufFile

Facts = Iterator[tuple[str, str]]

# By their keys, in which {} is the architecture.
_SETTINGS = {
    "general.name": "name",
    "general.architecture": "architecture",
    "{}.block_count": "layers",
    "{}.embedding_length": "width",
    "{}.feed_forward_length": "feed-forward width",
    "{}.attention.head_count": "heads",
    "{}.attention.head_count_kv": "KV heads",
    "{}.attention.key_length": "head size",
    "{}.attention.sliding_window": "sliding window",
    "{}.expert_count": "experts",
    "{}.context_length": "trained context",
    "tokenizer.ggml.model": "tokenizer",
    "tokenizer.ggml.pre": "pre-tokenizer",
}


def info(
    model: OptionalModel = None,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DevicesOption = None,
    max_memory: MaxMemoryOption = None,
    tensor_split: TensorSplitOption = None,
) -> None:
    """Show what is in a model's file, and how it would fit."""
    from vkinfer.files.hub import Absent, locate
    from vkinfer.files.preview import preview

    settings = LoadFlags(ctx, kv_type, device, max_memory, tensor_split).settings()
    file = preview(found := locate(model), bars)
    size = byte_size(file.size)
    if isinstance(found, Absent):
        size += ", not downloaded yet" if found.file else " once it is converted"
    facts = [("file", f"{file.path} ({size})"), *_settings(file), *_weights(file)]
    facts += _verdict(file, settings, device)
    write(plain_table([[name, visible(value).replace("\n", " ")] for name, value in facts], "<<"))


def _settings(file: "GgufFile") -> Facts:
    values = dict(file.metadata.items())
    for pattern, name in _SETTINGS.items():
        if (key := pattern.format(values.get("general.architecture"))) in values:
            yield name, str(values[key])
    if isinstance(tokens := values.get("tokenizer.ggml.tokens"), list):
        yield "vocabulary", f"{len(tokens):,} tokens"
    yield "chat template", "yes" if file.metadata.string("tokenizer.chat_template", "") else "no"


def _weights(file: "GgufFile") -> Facts:
    tensors = file.tensors.values()
    if not tensors:
        return
    sizes, counts = Counter[str](), Counter(tensor.type.name for tensor in tensors)
    for tensor in tensors:
        sizes[tensor.type.name] += tensor.data.size
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    yield "parameters", f"{parameters:,} at {8 * sizes.total() / parameters:.2f} bits each"
    for type, size in sizes.most_common():
        yield f"  {type}", f"{byte_size(size)} in {counts[type]} tensor{'s' * (counts[type] > 1)}"


def _verdict(file: "GgufFile", settings: LoadSettings, device: str | None) -> Facts:
    try:
        from vkinfer.loading import plan_for  # a machine with no Vulkan loader is refused here
        from vkinfer.text.tokenizer import Tokenizer

        names, budgets, plan = plan_for(file, settings, device)
        Tokenizer(file.metadata)
    except VkinferError as error:
        yield "can be run", f"no. {error}"
        return
    yield "context", f"{plan.ctx} tokens"
    for name, budget, own in zip(names, budgets, plan.segments or [plan], strict=True):
        yield "device", f"{name}, with {byte_size(budget.device)} to use" + (f", for {own.segment}" * bool(own.segment))
        yield from (("  " * bool(own.segment) + fact, value) for fact, value in _memory(own, settings.kv_type))
    if plan.projector:
        yield "projector", f"{byte_size(plan.projector)} at most, with its working memory"
    yield from (("note", note) for note in plan.notes)
    yield "can be run", "yes"


def _memory(plan: "Plan", kv_type: str) -> Facts:
    yield "weights on the device", byte_size(plan.weights)
    yield "weights on the host", byte_size(plan.hosted.total())
    yield "KV cache and state", f"{byte_size(plan.context)} in {kv_type}"
    if cache := plan.expert_cache:
        yield "expert cache", f"{byte_size(cache.bytes)} for {cache}"
    yield "working memory", "borrowed from the expert cache" if cache else f"{byte_size(plan.working)} at most"
