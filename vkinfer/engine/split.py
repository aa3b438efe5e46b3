"""Dividing a model's layers among several devices, and making the devices' memory plans agree."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from vkinfer.arch.segment import Segment
from vkinfer.engine.plan import Appetite, Budget, Plan, plan, plan_with_draft
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.survey import Pools, Survey
from vkinfer.errors import VkinferError

_MOST_ROWS = 1024  # devices work at once only on different steps, so a long prompt should take several


def common_appetite(appetites: Sequence[Appetite]) -> Appetite:
    """What suits the weakest of the devices."""
    if len(appetites) == 1:
        return appetites[0]
    return Appetite(
        min(each.parallel for each in appetites),
        min(_MOST_ROWS, *(each.rows for each in appetites)),
        min(each.busy_rows for each in appetites),
    )


def plan_split(
    surveys: Sequence[Survey], settings: LoadSettings, budgets: Sequence[Budget], appetite: Appetite, least_first: int
) -> list[Plan]:
    """The plan of a model on several devices, and that of any draft model, which goes on the last.

    Each device is planned as if its segment were a model. The shortest context and the lowest limits then hold for all.
    """
    model, *drafts = surveys
    free = [budget.device - model.scratch(appetite.rows, 1) for budget in budgets]
    free[-1] -= sum(draft.weights() for draft in drafts)
    parts = [model.of_segment(each) for each in divide(model, free, settings.tensor_split, least_first)]

    def on_device(part: Survey, budget: Budget, ctx: int | None) -> Sequence[Plan]:
        terms = budget, appetite, ctx, settings.parallel
        try:
            return plan_with_draft(part, drafts[0], *terms) if drafts and part is parts[-1] else [plan(part, *terms)]
        except VkinferError as error:
            raise VkinferError(f"{error} {_concerns(part.segment)}") from None

    alone = [on_device(*pair, settings.ctx) for pair in zip(parts, budgets, strict=True)]
    ctx = min(plans[0].ctx for plans in alone)
    agreed = [
        plans if plans[0].ctx == ctx else on_device(part, budget, ctx)
        for plans, part, budget in zip(alone, parts, budgets, strict=True)
    ]
    segments = [replace(plans[0], segment=part.segment) for plans, part in zip(agreed, parts, strict=True)]
    speculates = settings.speculate or drafts  # a step that verifies drafts takes all the sequences
    return [_whole(segments, micro_batches=1 if speculates else len(parts)), *agreed[-1][1:]]


def divide(survey: Survey, free: Sequence[int], shares: Sequence[float] | None, least_first: int = 0) -> list[Segment]:
    """A segment for each device. The first has at least `least_first` layers.

    The blocks are divided in proportion to `shares`, or else the weights in proportion to the bytes that are `free`.
    """
    network = survey.network
    cuts = sorted(set(network.first_blocks[least_first:]) - {0})
    if len(cuts) < len(free) - 1:
        raise VkinferError(
            f"This model's layers can be split over {len(cuts) + 1} of the {len(free)} devices at most. "
            "Name fewer with --device."
        )
    before = [0, *accumulate([1] * network.block_count if shares else _block_bytes(survey))]
    shares, edges = shares or [max(size, 1) for size in free], [0]
    for done, share in enumerate(accumulate(shares[:-1]), 1):
        later = len(shares) - 1 - done  # so many cuts must be left
        allowed = [cut for cut in cuts[: len(cuts) - later] if cut > edges[-1]]
        edges.append(min((abs(before[cut] - before[-1] * share / sum(shares)), cut) for cut in allowed)[1])
    earlier = [Segment(range(start, end), last=False) for start, end in pairwise(edges)]
    shares_embeddings = survey.has_head or "output.weight" not in survey.file.tensors
    return [*earlier, Segment(range(edges[-1], network.block_count), True, shares_embeddings)]


def _block_bytes(survey: Survey) -> list[int]:
    """The weights of each block, with the output matrix in the last. Embeddings don't count: the host can hold them."""
    sizes = Counter[str]()
    for name, tensor in survey.file.tensors.items():
        if name.startswith("blk."):
            sizes[name.split(".")[1]] += tensor.data.size
    costs = [sizes[str(block)] for block in range(survey.network.block_count)]
    costs[-1] += survey.network.output.bytes
    return costs


def _whole(plans: Sequence[Plan], micro_batches: int) -> Plan:
    """The model's plan, from those of its segments, which have one context."""
    parallel, rows = min(each.limits.parallel for each in plans), min(each.limits.rows for each in plans)
    busy_rows, prompts = min(plans[0].limits.busy_rows, rows), min(plans[0].limits.prompts, parallel)
    limits = replace(
        plans[0].limits, parallel=parallel, rows=rows, busy_rows=busy_rows, prompts=prompts, micro_batches=micro_batches
    )
    counts = zip(*(each.pools for each in plans), strict=True)
    pools = Pools(*(min(filter(None, kind), default=0) for kind in counts))  # 0 is from layers that keep no such thing
    notes = [note for note in plans[0].notes if all(note in each.notes for each in plans)]
    notes += [f"{note} {_concerns(each.segment)}" for each in plans for note in each.notes if note not in notes]
    return Plan(
        plans[0].ctx,
        sum(each.weights for each in plans),
        sum(each.context for each in plans),
        sum(each.scratch for each in plans),
        sum((each.hosted for each in plans), Counter()),
        pools,
        limits,
        notes,
        segments=tuple(replace(each, limits=limits, pools=pools) for each in plans),
    )


def _concerns(segment: Segment | None) -> str:
    return f"That is for the device with {segment}."
