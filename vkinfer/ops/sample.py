"""Choosing the next token on the GPU."""

import math
import secrets
import struct
from dataclasses import dataclass
from numbers import Integral

from vkinfer.errors import VkinferError
from vkinfer.gpu.commands import Dispatch, Out
from vkinfer.gpu.kernel import kernel
from vkinfer.gpu.memory import Buffer
from vkinfer.ops.step import Rows, Step

PENALTY_WINDOW = 64
RESULT_SLOTS = 16
NOT_A_NUMBER = 0xFFFFFFFF
NO_LOGIT = -3e38
"""What the sampler leaves of a logit that the mask forbids."""
_SETTINGS = struct.Struct("<fIfffQffII")
SETTINGS_BYTES = _SETTINGS.size
_GREEDY_BELOW = 1e-6  # a lower temperature would overflow a float


@dataclass(frozen=True)
class Sampling:
    """The defaults are llama.cpp's. A `top_k` of 0 keeps every token, and no `seed` takes a fresh one."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def __post_init__(self) -> None:
        for name, valid, rule in (
            ("temperature", 0 <= self.temperature <= 1e6, "from 0 to a million"),
            ("top_k", isinstance(self.top_k, Integral) and self.top_k >= 0, "a whole number, or 0 for no limit"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repeat_penalty", 1e-6 <= self.repeat_penalty <= 1e6, "above 0, and 1 for none"),
            ("seed", self.seed is None or isinstance(self.seed, Integral), "a whole number"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "from -2 to 2"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "from -2 to 2"),
        ):
            if not valid:
                raise VkinferError(f"The {name.replace('_', '-')} must be {rule}, not {getattr(self, name)}.")

    def pack(self, vocabulary: int, reply_start: int = 0, masked: bool = False) -> bytes:
        """`Settings` of `sampling.slang`."""
        return _SETTINGS.pack(
            self.temperature if self.temperature >= _GREEDY_BELOW else 0,
            min(self.top_k or vocabulary, vocabulary),
            self.top_p,
            math.log(self.min_p) if self.min_p else -1e30,
            self.repeat_penalty,
            secrets.randbits(64) if self.seed is None else int(self.seed) % 2**64,
            self.presence_penalty,
            self.frequency_penalty,
            reply_start,
            masked,
        )


def sample(step: Step, logits: Rows, settings: Buffer, results: Buffer, mask: Buffer | None = None) -> None:
    """Append a token to the sequence, make it the batch, and leave it in `results` for the host."""
    capabilities = step.workspace.capabilities
    threads = PENALTY_WINDOW if capabilities.cpu else step.threads(256)
    peaks = step.scratch("peaks", threads * 4)
    spare = step.scratch("candidates", logits.columns * 8)
    constants = {"THREADS": threads, "VOCABULARY": logits.columns}
    step.add(
        "sample peaks",
        Dispatch(
            kernel("sample_peaks", **constants, PENALTY_WINDOW=PENALTY_WINDOW),
            (threads,),
            (step.batch, settings, step.tokens, Out(logits.buffer), Out(peaks), Out(spare), mask or settings),
        ),
        bytes=logits.buffer.size,
    )
    step.add(
        "sample choose",
        Dispatch(
            kernel("sample_choose", **constants, RESULT_SLOTS=RESULT_SLOTS),
            (1,),
            (Out(step.batch), settings, Out(step.tokens), logits.buffer, peaks, Out(spare), Out(results)),
        ),
    )
