"""Whatever the stages, each that conflicts with an earlier one is kept behind it by a barrier or by counters."""

from dataclasses import replace
from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gpu import described
from vkinfer.engine.survey import nowhere
from vkinfer.gpu.capabilities import capabilities
from vkinfer.gpu.commands import Dispatch, Out, Stage, barriers
from vkinfer.gpu.description import Driver
from vkinfer.gpu.kernel import kernel
from vkinfer.ops.counters import CounterChoice, Counters

MEMORY = nowhere(1 << 20)
BUFFERS = st.sampled_from([MEMORY.part(16 * number, 16) for number in range(5)])
DISPATCHES = st.builds(
    lambda shader, groups, read, written: Dispatch(kernel(shader), (groups,), (read, Out(written))),
    st.sampled_from(["matvec"] * 8 + ["normalize", "route"]),
    st.integers(1, 9),
    BUFFERS,
    BUFFERS,
)


class Unallocated(Counters):
    def __init__(self):
        self._ran_out = MEMORY.part(1024, 4)

    def _memory_for(self, workgroups):
        self.starts = workgroups
        return MEMORY.part(1 << 18, 128 * len(workgroups)), MEMORY.part(1 << 19, 128 * len(workgroups))


def counter_of(stage):
    return (stage.commands[0].arguments[0].buffer.offset - (1 << 19)) // 128


@settings(max_examples=100, derandomize=True, database=None)
@given(st.lists(DISPATCHES, min_size=8, max_size=24), st.lists(DISPATCHES, max_size=1))
def test_every_conflict_is_ordered(dispatches, prepended):
    plain, counters = {str(at): Stage(str(at), [each]) for at, each in enumerate(dispatches)}, Unallocated()
    stages = [*(Stage("before", [each]) for each in prepended), *counters.counted(list(plain.values()))]
    placed = barriers(stages)
    for (first, earlier), (second, later) in combinations(enumerate(stages), 2):
        originals = [plain.get(stage.name, stage) for stage in (earlier, later)]
        if barriers(originals)[1] and not any(placed[first + 1 : second + 1]):
            assert earlier.signals and later.waits and counter_of(earlier) < counter_of(later)
            assert all(counters.starts[counter_of(earlier) + 1 : counter_of(later) + 1])
    for stage in (stage for stage in stages if stage.waits):
        signalling = [each for each in stages if each.signals and counter_of(each) + 1 == counter_of(stage)]
        assert counters.starts[counter_of(stage)] == sum(each.commands[0].groups[0] for each in signalling) > 0


@pytest.mark.parametrize(
    ("device", "allowed", "used"),
    [
        (replace(described.ADA, name="H100", warps_per_core=64), True, True),
        (described.ADA, True, False),
        (described.PASCAL, True, False),
        (described.under(Driver.NVK, described.ADA), False, False),
        (described.RDNA3, False, False),
    ],
)
def test_which_gpus_have_counters(device, allowed, used):
    device = replace(device, memory_model=True)
    assert capabilities(device).counters == allowed
    assert not capabilities(device, ["counters"]).counters
    assert CounterChoice(0, False, 1).default(SimpleNamespace(device=SimpleNamespace(description=device))) == used
