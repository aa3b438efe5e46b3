"""What happens to each head between the projection and attention: the constants and arguments of `heads.slang`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vkinfer.gpu.kernel import Constant
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.kv_cache import Heads
from vkinfer.ops.norm import Norm
from vkinfer.ops.step import Rows
from vkinfer.ops.weights import WeightLoader

LONG_ROPE = 1 << 31


@dataclass(frozen=True)
class Rope:
    turns: Buffer
    dims: int
    split_pairs: bool
    """Whether dimension i turns with i + dims / 2, rather than with its neighbour."""
    gain: float
    has_long: bool

    @staticmethod
    def load(
        loader: WeightLoader, frequencies: NDArray[np.float64], head: int, split_pairs: bool, gain: float = 1.0
    ) -> "Rope":
        """Puts a table of RoPE's angles on the device.

        `frequencies` are in radians per position. The rest of a head's pairs don't turn.

        LongRoPE has a second row of them, which applies to the positions that have `LONG_ROPE` added.
        """
        fixed = np.round(np.atleast_2d(frequencies) / (2 * np.pi) % 1 * 2**32).astype(np.uint64).astype(np.uint32)
        tables, pairs = fixed.shape
        turns = loader.array(np.pad(fixed, [(0, 0), (0, round_up(head // 2, 32) - pairs)]))
        return Rope(turns, 2 * pairs, split_pairs, gain, tables > 1)


@dataclass(frozen=True)
class Temperature:
    """Sharpens attention in long contexts: a query is multiplied by 1 + scale * ln(1 + position // period).

    It is Llama 4's form of scalable softmax, https://arxiv.org/abs/2501.19399.
    """

    scale: float = 0.0
    period: int = 1


@dataclass(frozen=True)
class Preparation:
    """What is done to a layer's heads before attention, such as norms and RoPE.

    A token's projections are its queries, keys and values, or as few of those as the layer has.
    """

    rope: Rope | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    normalize_values: bool = False
    gated: bool = False
    """Whether each query is followed by as many gates, whose sigmoids multiply the head's result."""
    has_keys: bool = True
    """Whether the layer computes keys and values. One that reads another's cache doesn't."""
    keys_are_values: bool = False
    temperature: Temperature = Temperature()

    def constants(self, heads: Heads, projections: Rows) -> dict[str, Constant]:
        keys_at = heads.count * heads.size * (1 + self.gated) if self.has_keys else 0
        return {
            "STRIDE": projections.stride,
            "GATED": self.gated,
            "KEYS_AT": keys_at,
            "VALUES_AT": keys_at + (0 if self.keys_are_values else heads.kv_count * heads.size),
            "HEAD_EPSILON": self.query_norm.epsilon if self.query_norm else 0.0,
            "NORMALIZE_VALUES": self.normalize_values,
            "ROTARY": self.rope.dims if self.rope else 0,
            "ROTARY_GAIN": self.rope.gain if self.rope else 1.0,
            "SPLIT_PAIRS": self.rope.split_pairs if self.rope else False,
            "LONG_ROPE": self.rope.has_long if self.rope else False,
            "TEMPERATURE": self.temperature.scale,
            "TEMPERATURE_PERIOD": self.temperature.period,
        }

    def arguments(self, projections: Rows) -> tuple[Buffer, ...]:
        rows = projections.buffer  # also stands in for what is never read
        norms = (norm.weights if norm else rows for norm in (self.query_norm, self.key_norm))
        return rows, self.rope.turns if self.rope else rows, *norms
