"""Barriers and push constants, which need no device."""

import struct
from dataclasses import dataclass
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from vkinfer.gpu.commands import Clear, Copy, Dispatch, Out, Stage, Write, barriers
from vkinfer.gpu.memory import Buffer


@dataclass(eq=False)
class Block:
    address: int


BLOCKS = Block(1 << 40), Block(1 << 41)


@dataclass
class Touch:
    """A command, and every byte that it reads and writes."""

    command: object
    reads: set
    writes: set


def cells(*buffers):
    return {buffer.address + byte for buffer in buffers for byte in range(buffer.size)}


buffers = st.builds(Buffer, st.sampled_from(BLOCKS), st.integers(0, 15), st.integers(1, 4))
few = st.lists(buffers, max_size=2)
touches = st.one_of(
    st.builds(lambda r, w: Touch(Dispatch(None, (1,), [*r, 7, *map(Out, w), 0.5]), cells(*r), cells(*w)), few, few),
    st.builds(lambda source, target: Touch(Copy(source, target), cells(source), cells(target)), buffers, buffers),
    st.builds(lambda target: Touch(Write(b"x", target), set(), cells(target)), buffers),
    st.builds(lambda target: Touch(Clear(target), set(), cells(target)), buffers),
)


def conflict(these, those):
    return any(a.writes & (b.reads | b.writes) or a.reads & b.writes for a in these for b in those)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(st.lists(touches, min_size=1, max_size=2), max_size=8))
def test_barriers_separate_every_conflict_and_none_is_spare(stages):
    placed = barriers(Stage("", [touch.command for touch in stage]) for stage in stages)
    conflicts = [(i, j) for i, j in combinations(range(len(stages)), 2) if conflict(stages[i], stages[j])]

    def is_safe(flags):
        return all(any(flags[i + 1 : j + 1]) for i, j in conflicts)

    assert len(placed) == len(stages)
    assert is_safe(placed)
    every_placement = ([bool(bits >> i & 1) for i in range(len(stages))] for bits in range(1 << len(stages)))
    assert sum(placed) == min(sum(flags) for flags in every_placement if is_safe(flags))


def test_push_constants_are_laid_out_as_a_c_structure():
    first, second = Buffer(BLOCKS[0], 256, 4), Buffer(BLOCKS[1], 512, 4)
    packed = Dispatch(None, (1,), [first, 3, Out(second), 0.5, 9, first]).push_constants()
    assert packed == struct.pack("<QI4xQfIQ", 2**40 + 256, 3, 2**41 + 512, 0.5, 9, 2**40 + 256)
