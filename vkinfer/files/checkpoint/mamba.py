"""The Mamba-2 layers of Granite 4 and Nemotron-H."""

import math
from dataclasses import dataclass

import numpy as np

from vkinfer.files.checkpoint.module import Module, Weights
from vkinfer.files.checkpoint.reader import Checkpoint, Json


@dataclass(frozen=True)
class Mamba:
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int

    def keys(self) -> Json:
        return {
            "ssm.conv_kernel": self.taps,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.groups,
            "ssm.inner_size": self.heads * self.head_size,
            "ssm.time_step_rank": self.heads,
        }

    def weights(self, mixer: Module) -> Weights:
        inner = self.heads * self.head_size
        channels = inner + 2 * self.groups * self.state_size
        return {
            **mixer.linear("ssm_in", "in_proj", inner + channels + self.heads, mixer.width),
            **mixer.convolution("ssm_conv1d", "conv1d", channels, self.taps),
            "ssm_conv1d.bias": mixer.weight("conv1d.bias", channels),
            "ssm_dt.bias": mixer.weight("dt_bias", self.heads),
            "ssm_a": mixer.weight("A_log", self.heads).map(lambda log: -np.exp(log)).reshaped(self.heads, 1),
            "ssm_d": mixer.weight("D", self.heads).reshaped(self.heads, 1),
            "ssm_norm.weight": mixer.weight("norm.weight", inner).reshaped(self.groups, inner // self.groups),
            **mixer.linear("ssm_out", "out_proj", mixer.width, inner),
        }


def refuse_variants(checkpoint: Checkpoint) -> None:
    """Refuses the settings of Mamba that GGUF has no keys for."""
    for key in "time_step_limit", "mamba_dt_limit":
        checkpoint.expect(key, None, [0, math.inf], [0, {"__float__": "Infinity"}])
    for key in "mamba_conv_bias", "use_conv_bias":
        checkpoint.expect(key, True)
    for key in "mamba_proj_bias", "use_bias":
        checkpoint.expect(key, False)
    checkpoint.expect("mamba_hidden_act", "silu")
