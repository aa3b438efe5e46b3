"""A linear layer in which each head has its own matrix, and the epilogues that cut a layer's results into heads."""

from dataclasses import replace

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel, provide_type
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.matmul import Matmul
from vkinfer.ops.staging import Input, Order, operand_for
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix, Part

_FEW_TOKENS = 8  # up to here, decoding the weights again for each token takes less time than a stage for the input

for _name in ("Divided", "RowPerHead", "StoreHalves"):
    provide_type(_name, lambda: "import common.head_epilogues;")
provide_type("ByHead", lambda: "import common.head_tiling;")


def divided(count: int, first: Epilogue, second: Epilogue) -> Epilogue:
    """Gives the first `count` outputs to one storing epilogue, and the rest to another."""
    return Epilogue(f"Divided<{first.slang_type}, {second.slang_type}, {count}>", first.arguments + second.arguments)


def row_per_head(heads: int, size: int, then: Epilogue) -> Epilogue:
    """Gives a storing epilogue a row of `size` outputs for each head of each token."""
    return Epilogue(f"RowPerHead<{then.slang_type}, {heads}, {size}>", then.arguments)


def store_halves(y: Buffer, stride: int, factor: float) -> Epilogue:
    return Epilogue(f"StoreHalves<{stride}>", (Out(y), factor))


def head_linear(step: Step, name: str, x: Rows, heads: int, matrix: Matrix, into: Epilogue, *beside: Dispatch) -> None:
    """Takes each head through its own rows of a matrix, which must be in one part.

    `x` has a row for each head of each token, and the epilogue gets a row for each token, with its heads side by side.
    The dispatches `beside` join the stage.
    """
    (part,) = matrix.parts
    assert x.columns == matrix.columns and x.count % heads == matrix.rows % (2 * heads) == 0
    few = x.count <= _FEW_TOKENS * heads and not step.shape.prompts
    dispatch = (_matvec if few else _matmul)(step, Input(name, x, None), heads, part, into)
    flops = 2 * x.count // heads * matrix.rows * matrix.columns
    step.add(f"{name} {part.format.name}", dispatch, *beside, bytes=matrix.bytes, flops=flops)


def _matvec(step: Step, input: Input, heads: int, part: Part, epilogue: Epilogue) -> Dispatch:
    capabilities, rows = step.workspace.capabilities, part.rows // heads
    narrow = capabilities.narrow_subgroup_size
    threads, team = (
        step.threads(128, narrow),
        1 if capabilities.cpu else min(power_of_two_from(input.groups), narrow or 32),
    )
    types = {"Weights": part.format.name, "Epilogue": epilogue.slang_type}
    variant = kernel(
        "head_matvec", narrow, **input.constants, **types, HEADS=heads, ROWS=rows, THREADS=threads, TEAM=team
    )
    groups = divide_up(rows * team, 2 * threads), input.rows.count
    return Dispatch(variant, groups, (step.batch, *input.arguments, part.buffer, *epilogue.arguments))


def _matmul(step: Step, input: Input, heads: int, part: Part, epilogue: Epilogue) -> Dispatch:
    tokens, rows = input.rows.count // heads, part.rows // heads
    operand = operand_for([part.format], step.workspace.capabilities)
    problem = Matmul((part.format,), operand, rows, input.rows.columns, max(tokens, 32), heads)
    tile = step.tile(input.layer, problem)
    tiles, threads = divide_up(tokens, tile.tokens), step.threads(128)

    places, spacing = step.scratch("places by head", 4 * input.rows.count), tiles * tile.tokens
    variant = kernel("order_heads", THREADS=threads, HEADS=heads)
    step.add("order heads", Dispatch(variant, (divide_up(input.rows.count, threads),), (Out(places), tokens, spacing)))
    launch = tile.launch(step, replace(input, order=Order(places, heads, 1, heads * spacing)), problem)
    tiling = f"ByHead<{tiles}, {tile.tokens}>", (step.batch, part.buffer)
    return launch.dispatch(part.format, rows, heads * tiles, *tiling, epilogue)
