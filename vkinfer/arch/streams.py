"""Several residual streams in place of one, joined to each block by hyper-connections.

See https://arxiv.org/abs/2409.19606. These have no mixing between streams, and gate each value that a block reads.
"""

from dataclasses import dataclass

from vkinfer.arch.decoder import Block
from vkinfer.arch.linears import read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.ops.formats import GROUP
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.streams import MOST_STREAMS, Mixer, connect


@dataclass(frozen=True)
class HyperConnection:
    """Each stream of x += its injection * block(mix(x)). The mix is normalized, so the block has no norm of its own."""

    mixer: Mixer
    block: Block

    def __call__(self, step: Step, x: Rows) -> None:
        connect(step, x, self.mixer, self.block)


def read_streams(source: Source) -> int:
    require(source.hidden_size % GROUP == 0, f"its streams are {source.hidden_size} wide, no multiple of {GROUP}")
    return source.size("hyper_connection.count", largest=MOST_STREAMS)


def read_mixer(source: Source, name: str, injects: bool = True) -> Mixer:
    """Reads the tensors whose names begin with `name`. The mixer before the output has no injections."""
    streams, rank = read_streams(source), source.size("hyper_connection.low_rank")
    width, (block, _, layer) = streams * source.hidden_size, name.rpartition(".")
    if injects:
        down = stack(source, *read_linears(source, block, {f"{layer}_down": rank, f"{layer}_inject": streams}, width))
    else:
        down = source.matrix(f"{name}_down", rank, width)
    return Mixer(streams, source.norm(f"{name}_norm", width), down, source.matrix(f"{name}_up", width, rank))
