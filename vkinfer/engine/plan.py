"""The memory plan: what goes where, how long a context to promise, and how large steps and pools may grow.

It is settled before any memory is allocated, and everything on the device comes out of its one budget.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vkinfer.arch.segment import Segment
from vkinfer.engine.expert_plan import CachePlan, cached_bytes
from vkinfer.engine.scheduler import Limits
from vkinfer.engine.steps import DECODE_ROWS, MOST_PARALLEL, MOST_PROMPTS, PREFILL_ROWS, at_least, most_outputs
from vkinfer.engine.survey import Pools, Survey
from vkinfer.errors import VkinferError
from vkinfer.gpu.capabilities import Capabilities
from vkinfer.gpu.description import Description, Kind
from vkinfer.gpu.physical import PhysicalDevice
from vkinfer.ops.arithmetic import power_of_two_from
from vkinfer.ops.weights import Use

USUAL_CONTEXT = 32768  # more is rarely used, and its cache would take gigabytes
USEFUL_CONTEXT = 2048  # worth moving weights to the host for
_LEAST_CONTEXT = 256
_USUAL_ROWS = 512
DRIVER_BYTES = 192 << 20  # pipelines and command buffers
_SPARE_BYTES = 32 << 20  # where uploads land, and afterwards the batch and the unused ends of blocks
_MOST_BORROWED = 4 << 30  # by long steps from an expert cache. Their largest buffer must fit in one of its blocks
_IDLE_CONTEXTS = 3  # that the prefix cache may keep beyond those of the running sequences
_MOVABLE = {Use.LOOKUP: "embeddings", Use.EXPERTS: "experts", Use.MATRIX: "other weights"}


@dataclass(frozen=True)
class Budget:
    device: int
    host: int | None
    """Host memory that the GPU can read; None where the driver's figure means nothing."""

    @staticmethod
    def of(physical: PhysicalDevice, cap: int | None, beside: Sequence[Description] = ()) -> "Budget":
        """The devices `beside` it get as much of the host's memory, and of its own if they are the same GPU."""
        own, other = physical.available_memory()
        own //= 1 + sum(each.uuid == physical.description.uuid for each in beside)
        if cap is not None and cap <= 0:
            raise VkinferError(f"The most memory to use must be above 0, not {cap}.")
        device = max(0, min(own - DRIVER_BYTES, own if cap is None else cap))
        if physical.description.kind == Kind.CPU:
            return Budget(device, None)
        shared = physical.description.shares_host_memory
        return Budget(device, own - DRIVER_BYTES - device if shared else other // (1 + len(beside)))


@dataclass(frozen=True)
class Appetite:
    """How much work at once suits a device, memory allowing."""

    parallel: int
    rows: int
    busy_rows: int
    """The most rows of a step that decoding sequences wait for."""

    @staticmethod
    def of(capabilities: Capabilities) -> "Appetite":
        if capabilities.cpu:
            return Appetite(4, 128, 128)
        cores = power_of_two_from(capabilities.cores + 1) // 2
        busy_rows = min(max(8 * cores, 128), 1024)  # on an H100, 55 ms of an 8B model
        return Appetite(min(max(cores, 4), MOST_PARALLEL), max(2 * busy_rows, _USUAL_ROWS), busy_rows)

    def sparse(self) -> "Appetite":
        """The same for a mixture, whose experts each get few of a step's rows. A large GPU can afford twice as many."""
        return replace(self, rows=2 * self.rows) if self.rows > _USUAL_ROWS else self

    def streaming(self) -> "Appetite":
        """The same for a model whose experts cross the bus in each step, which takes as long for few rows as many."""
        return replace(self, rows=8 * self.rows, busy_rows=max(self.busy_rows, min(self.rows, _USUAL_ROWS)))


@dataclass(frozen=True)
class Plan:
    ctx: int
    weights: int
    """The bytes of weights on the device. `context` and `working` are bytes on the device too."""
    context: int
    """What one sequence keeps when it fills the context."""
    scratch: int
    hosted: Counter[Use]
    """The bytes of weights that stay in host memory: the first buffers of each use."""
    pools: Pools
    """How many pages of each kind there may come to be."""
    limits: Limits
    notes: list[str]
    """What the user should be told."""
    projector: int = 0
    """The bytes that a vision tower takes, with its working memory. They were taken from the budget beforehand."""
    expert_cache: CachePlan | None = None
    """If there is one, `scratch` has all the memory that is spare, and the cache uses what a step doesn't."""
    segments: tuple["Plan", ...] = ()
    """If the model is split over several devices, the plan on each. The figures above are then their sums."""
    segment: Segment | None = None
    """In one of those plans, the part of the model that it is for."""

    @property
    def working(self) -> int:
        return self.scratch + _SPARE_BYTES


def plan(survey: Survey, budget: Budget, appetite: Appetite, ctx: int | None, parallel: int | None = 1) -> Plan:
    """Divides a device's memory for one model.

    The context and the weights' places don't depend on `parallel`: more sequences share what those leave.
    """
    if parallel is not None and not 1 <= parallel <= MOST_PARALLEL:
        raise VkinferError(f"The number of sequences must be from 1 to {MOST_PARALLEL}, not {parallel}.")
    ctx, notes = _choose_context(survey, budget, ctx)
    hosted = _choose_hosted(survey, budget, ctx)
    host = None if budget.host is None else budget.host - hosted[Use.LOOKUP]
    if cached := cached_bytes(survey, hosted[Use.EXPERTS], host) if Use.MATRIX not in hosted else 0:
        hosted[Use.EXPERTS], appetite = cached, appetite.streaming()
    elif survey.expert_share and not survey.segment:
        appetite = appetite.sparse()

    weights = survey.weights() - hosted.total()
    room = budget.device - weights - _SPARE_BYTES
    for_rows = min(1 / 2, _MOST_BORROWED / room) if cached else 1 / 8
    limits = _choose_limits(survey, room, ctx, appetite, parallel or appetite.parallel, for_rows)
    scratch, one = _scratch(survey, ctx, limits.rows, limits.parallel), survey.pools(ctx, limits.rows)
    contexts = min((room - scratch) / survey.bytes(one), limits.parallel + _IDLE_CONTEXTS)
    if cached:  # it speeds up every token, so further sequences get only an eighth of what is spare
        contexts = min(1 + ((room - scratch) / survey.bytes(one) - 1) / 8, limits.parallel)
    pools = Pools(*(int(count * contexts) for count in one))
    cache = CachePlan.of(survey, cached, scratch := room - survey.bytes(pools)) if cached else None

    notes += [_hosting_note(survey, hosted, cache)] if hosted else []
    if parallel and limits.parallel < parallel:
        notes.append(f"The GPU's memory is short, so only {limits.parallel} sequences run at once.")
    return Plan(ctx, weights, survey.bytes(one), scratch, hosted, pools, limits, notes, expert_cache=cache)


def plan_with_draft(
    survey: Survey, draft: Survey, budget: Budget, appetite: Appetite, ctx: int | None, parallel: int | None
) -> tuple[Plan, Plan]:
    """The model's plan and its draft model's. What one context each leaves is divided in those contexts' proportion."""
    alone = plan(survey, budget, appetite, ctx, parallel)
    draft_ctx = alone.ctx if draft.is_head else min(alone.ctx, draft.context.trained)
    least = draft.weights() + _least_working(draft) + _context(draft, draft_ctx)
    if least > budget.device // 2:
        raise VkinferError(
            f"The draft model needs {_mib(least)}, which is more than half of the GPU's {_mib(budget.device)}. "
            "Choose a smaller one, or lower --ctx."
        )
    spare = max(budget.device - least - alone.weights - alone.working - alone.context, 0)
    share = least + spare * _context(draft, draft_ctx) // (_context(draft, draft_ctx) + alone.context)
    target = plan(survey, replace(budget, device=budget.device - share), appetite, ctx, parallel)
    return target, plan(draft, Budget(share, 0), appetite, min(draft_ctx, target.ctx), target.limits.parallel)


def _choose_context(survey: Survey, budget: Budget, wanted: int | None) -> tuple[int, list[str]]:
    def context_in(size: int) -> int:
        """The longest context that fits in that many bytes, in round numbers."""
        lengths = range(_LEAST_CONTEXT, 1 << 22, _LEAST_CONTEXT)
        return bisect_right(lengths, size, key=lambda ctx: _context(survey, ctx)) * _LEAST_CONTEXT

    trained, longest = survey.context.trained, survey.context.longest
    room = budget.device - _least_working(survey) - survey.weights(Use.VECTOR)
    fits = context_in(room - survey.weights(Use.EXPERTS, Use.MATRIX))
    if not wanted:
        usual = trained if wanted == 0 else min(trained, USUAL_CONTEXT)
        ctx = min(usual, max(fits, min(USEFUL_CONTEXT, context_in(room // 2)), _LEAST_CONTEXT))
        note = f"The context is {ctx} tokens: no more of the model's {trained} fit in the GPU's memory."
        return ctx, [note] * (ctx < usual)

    if not 1 <= wanted <= longest:
        raise VkinferError(f"The context must be from 1 to {longest} tokens, not {wanted}.")
    if fits < USEFUL_CONTEXT:  # weights move to the host in any case
        fits = context_in(room)
    if wanted >= fits + _LEAST_CONTEXT and fits:
        raise VkinferError(
            f"A context of {wanted} tokens needs {_mib(_context(survey, wanted))}, and only {fits} fit in the GPU's "
            "memory. Lower --ctx, or use --kv-type q8_0."
        )
    note = f"The model was trained on {trained} tokens, so its answers may fall apart before {wanted}."
    return wanted, [note] * (wanted > trained)


def _choose_hosted(survey: Survey, budget: Budget, ctx: int) -> Counter[Use]:
    context, working, hosted = _context(survey, ctx), _least_working(survey), Counter[Use]()
    excess = survey.weights() + context + working - budget.device
    for size, use in sorted(survey.buffers, key=lambda buffer: buffer[1].value):
        if use in _MOVABLE and hosted.total() < excess:
            hosted[use] += size
    if hosted.total() < excess or (budget.host is not None and hosted.total() > max(budget.host, 0)):
        beside = "" if budget.host is None else f", and {_mib(max(budget.host, 0))} on the host that the GPU can read"
        raise VkinferError(
            f"The model needs {_mib(survey.weights())} for weights, and on the GPU {_mib(context)} for a context of "
            f"{ctx} tokens and {_mib(working)} to work in. There are {_mib(budget.device)} on the GPU{beside}. "
            "Use a smaller model or quantization, or allow more with --max-memory."
        )
    return hosted


def _hosting_note(survey: Survey, hosted: Counter[Use], cache: CachePlan | None) -> str:
    what = ", ".join(f"{_mib(size)} of {_MOVABLE[use]}" for use, size in hosted.items())
    read = round(hosted[Use.MATRIX] + hosted[Use.EXPERTS] * survey.expert_share)
    cost = f"Each token reads {_mib(read)} of that, which takes {read / 12e6:.1f} ms at PCIe's usual 12 GB/s."
    if cache:
        cost = f"The GPU caches {cache}, and a token reads only those that it misses over the bus."
    return f"The GPU's memory is short, so host memory holds {what}. {cost if read else 'That costs little.'}"


def _choose_limits(survey: Survey, room: int, ctx: int, appetite: Appetite, wanted: int, for_rows: float) -> Limits:
    """Chooses how many sequences and rows a step may have.

    Of the memory beyond one sequence's needs, many sequences' logits may take half, and long steps `for_rows` of it.
    """
    least = _context(survey, ctx) + _least_working(survey) - _SPARE_BYTES

    def fits(rows: int, parallel: int, share: float) -> bool:
        needed = survey.bytes(survey.pools(ctx, rows)) + _scratch(survey, ctx, rows, parallel)
        return needed <= least + share * (room - least)

    def least_rows(parallel: int) -> int:
        return at_least(max(2 * parallel, 128), PREFILL_ROWS)

    counts = [wanted, *(count for count in reversed(DECODE_ROWS) if count < wanted)]
    parallel = next(count for count in counts if fits(least_rows(count), count, 1 / 2))
    useful = min(appetite.rows, 2 * ctx * parallel)
    sizes = [rows for rows in PREFILL_ROWS if rows <= useful and fits(rows, parallel, for_rows)]
    rows = max([least_rows(parallel), *sizes])
    return Limits(parallel, rows, min(appetite.busy_rows, rows), min(parallel, MOST_PROMPTS), survey.context.long_rope)


def _context(survey: Survey, ctx: int) -> int:
    return survey.bytes(survey.pools(ctx, _USUAL_ROWS)) + survey.context_scratch(_USUAL_ROWS, ctx)


def _scratch(survey: Survey, ctx: int, rows: int, parallel: int) -> int:
    return survey.scratch(rows, most_outputs(parallel)) + survey.context_scratch(rows, ctx)


def _least_working(survey: Survey) -> int:
    return _SPARE_BYTES + _scratch(survey, 0, _USUAL_ROWS, 1)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 << 20 else 1}f} MiB"
