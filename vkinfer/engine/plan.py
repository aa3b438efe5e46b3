"""What goes where in memory, and how long a context to make room for. It is settled before any is allocated."""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from typing import cast

from vkinfer.arch import architecture_of
from vkinfer.arch.source import Source
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, require_language_model
from vkinfer.gpu.description import Kind
from vkinfer.gpu.memory import Block, Buffer, padded_size
from vkinfer.gpu.physical import PhysicalDevice
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.weights import PART_BYTES, Use, WeightLoader

USUAL_CONTEXT = 32768  # more is rarely used, and its cache would take gigabytes
USEFUL_CONTEXT = 2048  # worth moving weights to the host for
_LEAST_CONTEXT = 256
_DRIVER_BYTES = 192 << 20  # pipelines and command buffers
_SPARE_BYTES = 32 << 20  # where uploads land, and afterwards the unused ends of blocks
_WORKING_ROWS = 800  # steps of 512, 128 and 32 tokens each have their own activations, and stage them too
_MOVABLE = {Use.LOOKUP: "embeddings", Use.EXPERTS: "experts", Use.MATRIX: "other weights"}


class _Nowhere:
    address = 0


class Survey:
    """What a model needs, found by building it with no memory. It raises whatever loading a bad file would.

    `rows` counts those of the steps that sample for several rows at once.
    """

    def __init__(
        self, file: GgufFile, kv_type: str, part_bytes: int = PART_BYTES, slots: int = 1, rows: int = 0
    ) -> None:
        require_language_model(file)
        architecture = architecture_of(file)
        if kv_type not in KV_FORMATS:
            raise VkinferError(f"The KV cache type must be one of {', '.join(KV_FORMATS)}, not {kv_type!r}.")
        self.buffers: list[tuple[int, Use]] = []
        source = Source(file, WeightLoader(self._note, part_bytes), KV_FORMATS[kv_type], ctx=1)
        (self._states,), self._slots = architecture(source).states, slots
        self.trained_context, self.longest_context = source.trained_context, source.longest_context

        used, experts = source.count("expert_used_count"), source.count("expert_count")
        self.expert_share = used / max(experts, 1)
        shapes = {t.shape for name, t in file.tensors.items() if name.startswith("blk.") and len(t.shape) > 1}
        floats = sum(sum(shape[-2:]) * (2 * used if len(shape) > 2 else 1) for shape in shapes)
        self.working = _SPARE_BYTES + 4 * (_WORKING_ROWS + rows) * floats + source.vocabulary * (16 + 12 * rows)

    def _note(self, size: int, use: Use) -> Buffer:
        self.buffers.append((padded_size(size), use))
        return Buffer(cast(Block, _Nowhere), 0, size)

    def weights(self, *uses: Use) -> int:
        return sum(size for size, use in self.buffers if use in (uses or (*_MOVABLE, Use.VECTOR)))

    def state(self, ctx: int) -> int:
        return self._slots * (sum(state.bytes(ctx) for state in self._states) + 4 * ctx)

    def context_in(self, size: int) -> int:
        """The longest that fits, in round numbers."""
        return bisect_right(range(_LEAST_CONTEXT, 1 << 22, _LEAST_CONTEXT), size, key=self.state) * _LEAST_CONTEXT


@dataclass(frozen=True)
class Budget:
    device: int
    host: int | None
    """Host memory that the GPU can read; None where the driver's figure means nothing."""

    @staticmethod
    def of(physical: PhysicalDevice, cap: int | None) -> "Budget":
        own, other = physical.available_memory()
        if cap is not None and cap <= 0:
            raise VkinferError(f"The most memory to use must be above 0, not {cap}.")
        device = max(0, min(own - _DRIVER_BYTES, own if cap is None else cap))
        if physical.description.kind == Kind.CPU:
            return Budget(device, None)
        return Budget(device, own - _DRIVER_BYTES - device if physical.description.shares_host_memory else other)


@dataclass(frozen=True)
class Plan:
    ctx: int
    weights: int
    """On the device, like `state` and `working`."""
    state: int
    working: int
    hosted: Counter[Use]
    """The bytes of weights that stay in host memory: the first buffers of each use."""
    notes: list[str]
    """What the user should be told."""


def plan(survey: Survey, budget: Budget, wanted: int | None) -> Plan:
    ctx, notes = _choose_context(survey, budget, wanted)
    state, hosted = survey.state(ctx), Counter[Use]()
    excess = survey.weights() + state + survey.working - budget.device
    for size, use in sorted(survey.buffers, key=lambda buffer: buffer[1].value):
        if use in _MOVABLE and hosted.total() < excess:
            hosted[use] += size
    if hosted.total() < excess or (budget.host is not None and hosted.total() > max(budget.host, 0)):
        beside = "" if budget.host is None else f", and {_mib(max(budget.host, 0))} on the host that the GPU can read"
        raise VkinferError(
            f"The model needs {_mib(survey.weights())} for weights, and on the GPU {_mib(state)} for a context of "
            f"{ctx} tokens and {_mib(survey.working)} to work in. There are {_mib(budget.device)} on the GPU{beside}. "
            "Use a smaller model or quantization, or allow more with --max-memory."
        )
    if hosted:
        what = ", ".join(f"{_mib(size)} of {_MOVABLE[use]}" for use, size in hosted.items())
        read = round(hosted[Use.MATRIX] + hosted[Use.EXPERTS] * survey.expert_share)
        cost = f"Each token reads {_mib(read)} of that, which takes {read / 12e6:.1f} ms at PCIe's usual 12 GB/s."
        notes.append(
            f"The GPU's memory is short, so host memory holds {what}. {cost if read else 'That costs little.'}"
        )
    return Plan(ctx, survey.weights() - hosted.total(), state, survey.working, hosted, notes)


def _choose_context(survey: Survey, budget: Budget, wanted: int | None) -> tuple[int, list[str]]:
    trained, room = survey.trained_context, budget.device - survey.working - survey.weights(Use.VECTOR)
    fits = survey.context_in(room - survey.weights(Use.EXPERTS, Use.MATRIX))
    if wanted is None:
        usual = min(trained, USUAL_CONTEXT)
        ctx = min(usual, max(fits, min(USEFUL_CONTEXT, survey.context_in(room // 2)), _LEAST_CONTEXT))
        note = f"The context is {ctx} tokens: no more of the model's {trained} fit in the GPU's memory."
        return ctx, [note] * (ctx < usual)

    if not 1 <= wanted <= survey.longest_context:
        raise VkinferError(f"The context must be from 1 to {survey.longest_context} tokens, not {wanted}.")
    if fits < USEFUL_CONTEXT:  # weights move to the host in any case
        fits = survey.context_in(room)
    if wanted >= fits + _LEAST_CONTEXT and fits:
        raise VkinferError(
            f"A context of {wanted} tokens needs {_mib(survey.state(wanted))}, and only {fits} fit in the GPU's "
            "memory. Lower --ctx, or use --kv-type q8_0."
        )
    note = f"The model was trained on {trained} tokens, so its answers may fall apart before {wanted}."
    return wanted, [note] * (wanted > trained)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 << 20 else 1}f} MiB"
