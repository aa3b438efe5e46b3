"""Hyper-connections (https://arxiv.org/abs/2409.19606): several residual streams, which each block reads a mix of.

A row holds its streams one after the other, and each is whole groups wide.
"""

from collections.abc import Callable
from dataclasses import dataclass

from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import Constant, kernel, provide_type
from vkinfer.gpu.memory import Buffer
from vkinfer.ops import epilogues
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.formats import GROUP
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix

MOST_STREAMS = 8
_FEW_ROWS = 8  # the fused kernels read the weights anew for each row, so beyond this, matmuls should be quicker

for _name in ("Bottleneck", "Inject"):
    provide_type(_name, lambda: "import common.streams;")


@dataclass(frozen=True)
class Mixer:
    """The weights that mix the streams x into one: the mean of sigmoid(up(silu(down(n) / streams))) * n.

    Here n is x with each stream normalized. Where `down` has a further row for each stream, 2 * sigmoid(its result /
    streams) is that stream's *injection*, the factor with which a block's result is added to it.
    """

    streams: int
    norm: Norm
    down: Matrix
    up: Matrix

    @property
    def width(self) -> int:
        return self.up.rows // self.streams

    @property
    def rank(self) -> int:
        return self.up.columns


def spread(step: Step, x: Rows, streams: int) -> Rows:
    """Begins the residual streams, each as a copy of x."""
    copies = step.rows("streams", x.count, streams * x.columns)
    _inject(step, x, None, copies)
    return copies


def mix(step: Step, x: Rows, mixer: Mixer) -> Rows:
    """Mixes the streams into one row each. For a few rows that takes two dispatches."""
    mixed = step.rows("mixed streams", x.count, mixer.width)
    (_mix_fused if _can_fuse(step, x, mixer) else _mix_by_matmuls)(step, x, mixer, mixed)
    return mixed


def connect(step: Step, x: Rows, mixer: Mixer, block: Callable[[Step, Rows, Epilogue], None]) -> None:
    """Gives a block the mix of the streams, and adds its result to each of them."""
    mixed, injections = mix(step, x, mixer), _injections(step, x, mixer)
    if x.count <= _FEW_ROWS:
        block(step, mixed, Epilogue(f"Inject<{mixer.streams}, {mixer.width}>", (Out(x.buffer), injections)))
    else:  # a matmul's epilogue would wait for memory at each of its many results
        branch = step.rows("branch", x.count, mixer.width)
        block(step, mixed, epilogues.store(branch))
        _inject(step, branch, injections, x)


def _can_fuse(step: Step, x: Rows, mixer: Mixer) -> bool:
    matrices = mixer.down, mixer.up
    plain = not any(each.bias or each.scales or part.rotation for each in matrices for part in each.parts)
    fits = 4 * mixer.width + 2048 <= step.workspace.capabilities.shared_memory and mixer.rank <= 1024
    return x.count <= _FEW_ROWS and plain and fits and len(mixer.up.parts) == 1


def _mix_fused(step: Step, x: Rows, mixer: Mixer, mixed: Rows) -> None:
    """Teams are so large that a thread has only two or three groups of weights, which it loads all at once."""
    down, (up,), narrow = mixer.down, mixer.up.parts, step.workspace.capabilities.narrow_subgroup_size
    inputs = step.batch, x.buffer, mixer.norm.weights
    parts = step.scratch("parts of streams", 4 * x.count * mixer.streams * (down.rows + 1))
    sizes: dict[str, Constant] = {"STREAMS": mixer.streams, "WIDTH": mixer.width, "OUTPUTS": down.rows}

    team = min(power_of_two_from(divide_up(mixer.width, 2 * GROUP)), 128)
    threads = max(step.threads(256, narrow), team)
    constants = sizes | {"THREADS": threads, "TEAM": team, "EPSILON": mixer.norm.epsilon}
    dispatches = [
        Dispatch(
            kernel("streams_down", narrow, Weights=part.format.name, **constants),
            (divide_up(part.rows * team, threads), mixer.streams, x.count),
            (*inputs, part.buffer, Out(parts), part.first, part.rows),
        )
        for part in down.parts
    ]
    step.add("streams down", *dispatches, bytes=down.bytes, flops=2 * x.count * down.rows * down.columns)

    team, slots = power_of_two_from(divide_up(mixer.rank, 3 * GROUP)), power_of_two_from(mixer.streams)
    threads = max(step.threads(256, narrow), team * slots)
    constants = sizes | {"THREADS": threads, "TEAM": team, "SLOTS": slots, "RANK": mixer.rank}
    dispatch = Dispatch(
        kernel("streams_up", narrow, Weights=up.format.name, **constants),
        (divide_up(mixer.width * team * slots, threads), x.count),
        (*inputs, up.buffer, parts, Out(mixed.buffer), Out(_injections(step, x, mixer))),
    )
    step.add("streams up", dispatch, bytes=up.buffer.size, flops=2 * x.count * up.rows * mixer.rank)


def _mix_by_matmuls(step: Step, x: Rows, mixer: Mixer, mixed: Rows) -> None:
    normalized, gates = (step.rows(name, x.count, x.columns) for name in ("normalized streams", "stream gates"))
    narrow = step.rows("bottleneck", x.count, mixer.rank)
    normalize(step, x, mixer.norm, normalized, segments=mixer.streams, tiled=False)
    results = Out(narrow.buffer), Out(_injections(step, x, mixer))
    linear(
        step, "streams down", normalized, mixer.down, Epilogue(f"Bottleneck<{mixer.rank}, {mixer.streams}>", results)
    )
    linear(step, "streams up", narrow, mixer.up, epilogues.store(gates))

    threads = step.threads(128)
    variant = kernel("streams_mix", THREADS=threads, STREAMS=mixer.streams, WIDTH=mixer.width)
    arguments = step.batch, normalized.buffer, gates.buffer, Out(mixed.buffer)
    groups = divide_up(mixer.width, 4 * threads), x.count
    step.add("streams mix", Dispatch(variant, groups, arguments), bytes=2 * x.buffer.size + mixed.buffer.size)


def _inject(step: Step, branch: Rows, injections: Buffer | None, x: Rows) -> None:
    threads, width = step.threads(128), branch.columns
    variant = kernel("streams_inject", THREADS=threads, STREAMS=x.columns // width, WIDTH=width, FIRST=not injections)
    arguments = step.batch, branch.buffer, injections or x.buffer, Out(x.buffer)
    groups = divide_up(width, 4 * threads), x.count
    step.add("streams inject", Dispatch(variant, groups, arguments), bytes=2 * x.buffer.size + branch.buffer.size)


def _injections(step: Step, x: Rows, mixer: Mixer) -> Buffer:
    return step.scratch("injections", 4 * x.count * mixer.streams)
