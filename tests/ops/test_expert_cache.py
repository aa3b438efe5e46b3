"""The expert cache's kernels, against its policy in plain Python, and by the bytes that its table leads to."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rig import open_rig, random_tensor
from vkinfer.engine.survey import nowhere
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.expert_cache import FADING, ExpertCache
from vkinfer.ops.expert_slots import UNIT, SlotMemory, slot_bytes
from vkinfer.ops.routing import route

EXPERTS, USED = 12, 3


@pytest.fixture(scope="module")
def rig():
    with open_rig() as rig:
        yield rig


class Mixtures:
    """Layers of three matrices of odd sizes, with a cache that has room for so many experts in all."""

    def __init__(self, rig, room, layers=1):
        shapes = (("Q8_0", 6, 96), ("F16", 6, 40), ("Q4_0", 10, 32))
        self.rig, self.layers = rig, []
        for layer in range(layers):
            tensors = [random_tensor(kind, EXPERTS * rows, columns, layer)[0] for kind, rows, columns in shapes]
            self.layers.append([rig.loader.experts([[tensor]], EXPERTS) for tensor in tensors])
        self.size = slot_bytes(self.layers[0])
        self.memory = rig.arena.allocate(room * self.size + UNIT)
        self.cache = ExpertCache(self.layers, [self.memory], rig.loader, rig.arena)

    def step(self, chosen, count, borrowed=0):
        """A step of `count` rows, whose tokens choose these experts, and that writes over the first bytes of memory."""
        scores = np.zeros((len(chosen), EXPERTS))
        np.put_along_axis(scores, np.array(chosen), 1, axis=1)
        step, self.fetched = self.rig.step(count, len(chosen)), []
        for matrices in self.layers:
            routing = route(step, self.rig.rows(scores, count), EXPERTS, USED)
            self.fetched.append(self.cache.fetch(step, matrices, routing))
        step._scratch["borrowed", borrowed] = self.memory.part(0, borrowed)
        self.memory.view()[:borrowed] = 0
        self.cache.complete(step)
        return step

    def on_device(self, experts, layer=0):
        """Those of the experts that the table has on the device, where their bytes must be the host's."""
        found = set()
        for home, fetched in zip(self.layers[layer], self.fetched[layer], strict=True):
            table, size = fetched.address.view(np.uint64).tolist(), home.bytes_each
            for expert in experts:
                if table[expert] != home.addresses()[expert]:
                    copy = self.memory.part(table[expert] - self.memory.address, size)
                    assert (copy.view() == home.address.part(expert * size, size).view()).all()
                    found.add(expert)
        return found


choices = st.lists(st.integers(0, EXPERTS - 1), min_size=USED, max_size=USED, unique=True)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(st.integers(0, EXPERTS + 1), st.lists(st.lists(choices, min_size=1, max_size=4), min_size=6, max_size=12))
def test_the_coldest_experts_make_room_and_the_busiest_get_it(rig, room, batches):
    mixtures, slots = Mixtures(rig, room), [None] * min(room, EXPERTS)
    heat, hits, misses = np.zeros(EXPERTS, np.float32), 0, 0
    for batch in batches:
        tokens = np.bincount(np.ravel(batch), minlength=EXPERTS)
        needed = set(np.flatnonzero(tokens).tolist())
        missing = sorted(needed - set(slots), key=lambda expert: (-tokens[expert], expert))
        spare = [slot for slot, expert in enumerate(slots) if expert not in needed]
        spare.sort(key=lambda slot: -1 if slots[slot] is None else heat[slots[slot]])
        for slot, expert in zip(spare, missing, strict=False):
            slots[slot] = expert
        heat = heat * np.float32(FADING) + (tokens > 0)
        hits, misses = hits + len(needed) - len(missing), misses + len(missing)

        rig.run(mixtures.step(batch, 4).stages)
        assert mixtures.on_device(needed) == needed & set(slots)
        assert mixtures.cache.traffic() == (hits, misses, misses * sum(m.bytes_each for m in mixtures.layers[0]))


def test_a_lone_token_is_routed_by_the_same_kernel_as_on_a_gpu(rig, monkeypatch):
    monkeypatch.setattr(rig.workspace, "capabilities", replace(rig.capabilities, cpu=False))
    mixtures = Mixtures(rig, 4)
    for chosen in ([1, 5, 11], [5, 0, 2]):
        step = mixtures.step([chosen], 1)
        rig.run(step.stages)
        assert mixtures.on_device(chosen) == set(chosen)
    assert [stage.name for stage in step.stages] == ["lend slots", "assign slots", "copy experts", "copy experts"]
    assert mixtures.cache.traffic()[:2] == (1, 5)


def test_a_step_that_is_given_up_anywhere_leaves_no_wrong_expert_behind(rig):
    for end in range(1, 5):
        mixtures = Mixtures(rig, 3)
        rig.run(mixtures.step([[0, 1, 2]], 4).stages)
        rig.run(mixtures.step([[3, 4, 5]], 4).stages[:end])
        rig.run(mixtures.step([[0, 3, 4]], 4).stages)
        assert mixtures.on_device([0, 3, 4]) == {0, 3, 4}


def test_slots_that_a_step_borrows_lose_their_experts_and_come_back(rig):
    mixtures = Mixtures(rig, 3)
    for borrowed, cached, hits in ((0, {0, 1, 2}, 0), (mixtures.size + UNIT + 1, {0}, 1), (0, {0, 1, 2}, 2)):
        rig.run(mixtures.step([[0, 1, 2]], 4, borrowed).stages)
        assert (mixtures.on_device([0, 1, 2]), mixtures.cache.traffic().hits) == (cached, hits)


def test_a_long_prompt_streams_only_what_is_not_cached_beside_the_other_stages(rig):
    mixtures, every = Mixtures(rig, 40, layers=6), set(range(EXPERTS))
    for run in range(2):
        before, step = mixtures.cache.traffic(), mixtures.step([[0, 1, 2]], 256)
        rig.run(step.stages)
        assert mixtures.on_device(every, 4) == mixtures.on_device(every, 5) == every  # one in each staging area
        traffic = mixtures.cache.traffic().since(before)
        assert (traffic.hits, traffic.hits + traffic.misses) == (run * 6 * 4, 6 * EXPERTS)  # two areas take 8 each
    assert [stage.name for stage in step.stages] == ["lend slots", *["assign slots"] * 6, *["route"] * 6]
    assert [kernel.path.stem for kernel in step.stages[-1].kernels] == [*["copy_experts"] * 3, "route"]


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=4), st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_slots_are_dealt_evenly_and_never_overlap(lengths, sizes):
    buffers = [Buffer(nowhere(0).block, 100 * UNIT * index, length * UNIT) for index, length in enumerate(lengths)]
    memory = SlotMemory(buffers)
    dealt = memory.slots([size * UNIT for size in sizes], [6] * len(sizes))
    assert max(map(len, dealt)) <= min(min(map(len, dealt)) + 1, 6)
    positions = [at for rooms in dealt for room in rooms for at in range(room.start, room.end)]
    assert len(set(positions)) == len(positions)
    for rooms, size in zip(dealt, sizes, strict=True):
        for room in rooms:
            assert memory.extent([Buffer(buffers[0].block, room.address, size * UNIT)]) == room.end
