"""What the server knows of a model without loading it, and what it gives a request that leaves a setting out."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from gguf import LlamaFileType

from vkinfer.arch.encoder import is_reranker
from vkinfer.engine.defaults import default_sampling
from vkinfer.engine.plan import Plan
from vkinfer.engine.request import Chat, Request, SamplingOptions
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, is_embedder
from vkinfer.ops.sample import Sampling
from vkinfer.text.infill import infill_prompt
from vkinfer.text.template import ChatTemplate
from vkinfer.text.tokenizer import Tokenizer

_REASONING_SIGNS = ("think>", "[THINK]", "enable_thinking", "<|channel")


class Task(StrEnum):
    """What a model does, in the words of a message."""

    GENERATE = "a model that generates text"
    EMBED = "an embedding model"
    RERANK = "a reranker"


@dataclass(frozen=True)
class Defaults:
    """The server's own, which come between a request's settings and the model's."""

    sampling: SamplingOptions = SamplingOptions()  # noqa: RUF009 (it is frozen)
    think: bool | None = None
    logit_bias: Mapping[int | str, float] = field(default_factory=dict)

    def fill(self, request: Request) -> Request:
        prompt = request.prompt
        if isinstance(prompt, Chat) and prompt.think is None and prompt.effort is None:
            prompt = replace(prompt, think=self.think)
        sampling = replace(self.sampling, **_given(request.sampling))
        return replace(request, prompt=prompt, sampling=sampling, logit_bias={**self.logit_bias, **request.logit_bias})


@dataclass(frozen=True)
class Card:
    """A model, as the routes that list and show models describe it."""

    name: str
    created: int
    """When its file was last written."""
    ctx: int
    parallel: int
    sampling: Sampling
    template: str
    """The Jinja source of its chat template, if it has one."""
    fills_in: bool
    """Whether it has the tokens for fill-in-the-middle."""
    size: int
    parameters: int
    quantization: str
    metadata: Mapping[str, Any]
    """The file's, without its arrays."""
    task: Task
    reads_pictures: bool

    @classmethod
    def of(
        cls, name: str, file: GgufFile, plan: Plan, tokenizer: Tokenizer, source: str | None, defaults: Defaults
    ) -> Self:
        """`source` is a chat template to use in place of the file's."""
        task = Task.GENERATE if not is_embedder(file) else Task.RERANK if is_reranker(file) else Task.EMBED
        unknown = [key for key in defaults.logit_bias if isinstance(key, int) and key >= tokenizer.size]
        if unknown and task == Task.GENERATE:
            raise VkinferError(f"--logit-bias names the token {unknown[0]}, but {name} has only {tokenizer.size}.")
        template = ChatTemplate.from_metadata(file.metadata, tokenizer, source) if task == Task.GENERATE else None
        metadata = {
            key: value
            for key, value in file.metadata.items()
            if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
        }
        return cls(
            name,
            int(file.path.stat().st_mtime),
            plan.ctx,
            plan.limits.parallel,
            replace(default_sampling(file.metadata), **_given(defaults.sampling)),
            template.source if template else "",
            _fills_in(file, tokenizer),
            file.size,
            sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
            _quantization(file, metadata.get("general.file_type")),
            metadata,
            task,
            reads_pictures=plan.projector > 0,
        )

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def reasons(self) -> bool:
        return any(sign in self.template for sign in _REASONING_SIGNS)


def _given(options: SamplingOptions) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def _fills_in(file: GgufFile, tokenizer: Tokenizer) -> bool:
    try:
        return bool(infill_prompt(file.metadata, tokenizer, "", ""))
    except VkinferError:
        return False


def _quantization(file: GgufFile, declared: object) -> str:
    """The mixture that the file names, such as Q4_K_M, or else the format that has most of its bytes."""
    sizes = Counter[str]()
    for tensor in file.tensors.values():
        sizes[tensor.type.name] += tensor.data.size
    names = (kind.name.partition("_")[2] for kind in LlamaFileType if kind == declared)
    return next(names, "") or sizes.most_common(1)[0][0]
