"""The quick cases: the operations that drivers most often get wrong, each alone, on small whole numbers."""

from functools import partial

import numpy as np

from vkinfer.gpu.commands import Clear, Dispatch, Out, Stage
from vkinfer.gpu.kernel import kernel
from vkinfer.measure.check.harness import Array, Case, Expectation, Harness
from vkinfer.ops.copies import copy_stage
from vkinfer.ops.counters import Counters

_REDUCTIONS = 4  # the slots of `probe_subgroups.slang` before its shuffles
_CHAIN = 64  # stages of the probe of counters


def _shuffles(halves: bool, harness: Harness) -> Expectation | None:
    if harness.capabilities.subgroup_size == 1 or (halves and not harness.capabilities.fp16):
        return None
    return _subgroups(harness, halves, slice(_REDUCTIONS, None))


def _reductions(harness: Harness) -> Expectation:
    return _subgroups(harness, False, slice(_REDUCTIONS))


def _subgroups(harness: Harness, halves: bool, slots: slice) -> Expectation:
    size = harness.capabilities.subgroup_size
    threads = min(4 * max(size, 8), harness.capabilities.max_threads)
    values = 1.0 + np.random.default_rng(0).permutation(4 * threads).reshape(threads, 4)  # halves hold up to 2048
    reduced = [
        np.repeat(operator(values.reshape(-1, span, 4), axis=1), span, axis=0)
        for span in (4, threads)
        for operator in (np.sum, np.max)
    ]
    shuffled = [values[np.arange(threads) ^ 1 << bit] for bit in range(size.bit_length() - 1)]
    expected: Array = np.array(reduced + shuffled)
    output = harness.arena.allocate(4 * expected.size)
    probe = Dispatch(
        kernel("probe_subgroups", THREADS=threads, HALVES=halves), (1,), (harness.put(values), Out(output))
    )
    return Expectation(
        [Stage("probe", [probe])], lambda: output.view(np.float32).reshape(expected.shape)[slots], expected[slots]
    )


def _matrices(harness: Harness) -> Expectation | None:
    if (shape := harness.capabilities.coopmat) is None:
        return None
    rng = np.random.default_rng(0)
    left, right = (rng.integers(-8, 9, (lines, shape.k)) for lines in (shape.m, shape.n))
    sizes = {"MATRIX_M": shape.m, "MATRIX_N": shape.n, "MATRIX_K": shape.k}
    output = harness.arena.allocate(4 * shape.m * shape.n)
    probe = Dispatch(
        kernel("probe_matrices", THREADS=harness.capabilities.subgroup_size, **sizes),
        (1,),
        (harness.put(left, np.float16), harness.put(right, np.float16), Out(output)),
    )
    return Expectation(
        [Stage("probe", [probe])], lambda: output.view(np.float32).reshape(shape.n, -1), 2.0 * right @ left.T
    )


def _subnormals(halves: bool, harness: Harness) -> Expectation | None:
    if halves and not harness.capabilities.fp16:
        return None
    threads = max(harness.capabilities.subgroup_size, 32)
    values = np.linspace(-1100, 1100, 2 * threads).round().reshape(threads, 2) * 2.0**-24  # normal from 1024 on
    output = harness.arena.allocate(4 * values.size)
    variant = kernel("probe_subnormals", THREADS=threads, HALVES=halves)
    probe = Dispatch(variant, (1,), (harness.put(values, np.float16), Out(output)))
    return Expectation([Stage("probe", [probe])], lambda: output.view(np.float32).reshape(threads, 2), 1024 * values)


def _counters(harness: Harness) -> Expectation | None:
    """Two buffers take turns as input, so a core's cache has old values of each."""
    if not harness.capabilities.counters:
        return None
    workgroups, threads, stages = harness.capabilities.cores, 64, []
    expected = np.zeros((workgroups, threads), np.int32)
    input, output = (harness.local.allocate(expected.nbytes) for _ in range(2))
    first = Stage("clear", [Clear(input)])
    for _ in range(_CHAIN):
        probe = Dispatch(kernel("probe_counters", THREADS=threads), (workgroups,), (input, Out(output), workgroups))
        stages.append(Stage("probe", [probe]))
        expected = (expected.sum(axis=0) + np.indices(expected.shape).sum(axis=0)) % 1009
        input, output = output, input
    counters = Counters(harness.workspace.device, harness.local, harness.arena)
    result = harness.arena.allocate(input.size)
    return Expectation(
        [*counters.counted(stages), copy_stage("result", [(input, result)])],
        lambda: result.view(np.uint32).reshape(expected.shape) * (np.nan if counters.ran_out else 1.0),
        expected.astype(float),
        earlier=[first],
    )


def _slices(harness: Harness) -> Expectation:
    """A kernel runs whole, and then with so much work that its grid is cut along every axis, if the device may."""
    grid = (2 * harness.capabilities.cores, 2, 2)
    runs = harness.put(np.zeros(grid[::-1]), np.uint32)
    probe = Dispatch(kernel("probe_slices", THREADS=32), grid, (Out(runs), *grid[:2]))
    return Expectation(
        [Stage("probe", [probe], flops=int(100 * harness.capabilities.submission_flops))],
        lambda: runs.view(np.uint32).reshape(-1, grid[0]),
        np.full((4, grid[0]), 2.0),
        earlier=[Stage("probe", [probe])],
    )


PROBES = (
    Case("probe", "f32 shuffles", partial(_shuffles, False)),
    Case("probe", "f16 shuffles", partial(_shuffles, True)),
    Case("probe", "reductions", _reductions),
    Case("probe", "subnormal f16, widened", partial(_subnormals, False)),
    Case("probe", "subnormal f16, multiplied", partial(_subnormals, True)),
    Case("probe", "cooperative matrices", _matrices),
    Case("probe", "counters", _counters),
    Case("probe", "slices of a dispatch", _slices),
)
