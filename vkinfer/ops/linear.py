"""A linear layer, with the norm before it and an epilogue after it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from vkinfer.ops import lora
from vkinfer.ops.epilogues import Epilogue, plus, store
from vkinfer.ops.few_rows import few_rows, has_few_results
from vkinfer.ops.matmul import matmul
from vkinfer.ops.matvec import Selection, matvec
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.rotate import rotated
from vkinfer.ops.staging import Input, staged_segments
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import LowRank, Matrix, Part


def linear(
    step: Step, name: str, x: Rows, matrix: Matrix, epilogue: Epilogue, norm: Norm | None = None, segments: int = 1
) -> None:
    """Adds the layer to the step. Each of a row's `segments` has a norm of its own, with weights of its own."""
    assert x.columns == matrix.columns
    segment = x.columns // segments if segments > 1 else 0
    staged = segment in staged_segments(step.workspace.capabilities) and not any(p.rotation for p in matrix.parts)
    if norm and (norm.bias or (segment and not staged)):
        normalized = step.rows("normalized", x.count, x.columns)
        normalize(step, x, norm, normalized, segments=segments, tiled=segments == 1)
        x, norm, segment = normalized, None, 0
    if matrix.adapter and not segment and lora.suits(x, matrix, matrix.adapter):
        return _adapted(step, Input(name, x, norm), matrix, matrix.adapter, epilogue)
    if adapter := matrix.adapter:  # the first two run side by side
        narrow, plain = step.rows("low rank", x.count, adapter.down.rows), step.rows("unadapted", x.count, matrix.rows)
        linear(step, f"{name} LoRA down", x, adapter.down, store(narrow), norm, segments)
        linear(step, name, x, replace(matrix, adapter=None), store(plain), norm, segments)
        return linear(step, f"{name} LoRA up", narrow, adapter.up, plus(plain, epilogue))
    epilogue = epilogue.after("Biased", matrix.bias).after("Scaled", matrix.scales)
    for rotation, parts in groupby(matrix.parts, key=lambda part: part.rotation):
        input = Input(name, *rotated(step, x, norm, rotation), segment=segment)
        _multiply(step, input, replace(matrix, parts=(*parts,)), epilogue)


def _adapted(step: Step, input: Input, matrix: Matrix, adapter: LowRank, epilogue: Epilogue) -> None:
    """One token through a layer that has a LoRA. `lora.py` explains the order."""
    biased = epilogue.after("Biased", matrix.bias)
    if epilogue.sums and not input.norm:
        _multiply(step, input, matrix, biased)
        lora.add_up(step, lora.take_down(step, input, adapter), epilogue.sums)
    else:
        _multiply(step, input, matrix, biased, lora.take_down(step, input, adapter).selection)


def _multiply(
    step: Step,
    input: Input,
    matrix: Matrix,
    epilogue: Epilogue,
    selection: Callable[[Part], Selection] = Selection.dense,
) -> None:
    name, x = input.layer, input.rows
    if x.count == 1:
        dispatches = matvec(step, input, [selection(part) for part in matrix.parts], epilogue)
    elif has_few_results(step, x.count, matrix):
        dispatches = few_rows(step, input, matrix, epilogue)
    else:
        dispatches = matmul(step, input, matrix, epilogue)
    formats = "+".join(dict.fromkeys(part.format.name for part in matrix.parts))
    step.add(f"{name} {formats}", *dispatches, bytes=matrix.bytes, flops=2 * x.count * matrix.rows * matrix.columns)
