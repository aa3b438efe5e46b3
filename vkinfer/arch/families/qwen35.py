"""Qwen3.5 and later: three gated delta nets to each layer of gated attention, with an MLP or with experts.

Gated delta nets: https://arxiv.org/abs/2412.06464. Gated attention: https://arxiv.org/abs/2505.06708.
"""

import numpy as np

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Block, Decoder, Residual, Sublayer
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.linears import read_linears, stack
from vkinfer.arch.prediction_head import PredictionHead
from vkinfer.arch.rope import read_rope
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.delta_net import DeltaShape, delta_net
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.heads import Preparation
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step

LARGEST_STATE = 256


def build(source: Source) -> Decoder:
    """Builds a Qwen3.5.

    For text, the sections of its multimodal RoPE all have the same position, which makes it the usual one.
    """
    source.expect("ssm.v_head_reordered", True)  # Ollama's mark for the order of heads that all converters write
    return Decoder(source, _layers(source, source.blocks))


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, whose one layer is like the model's."""
    block = source.blocks[-source.count("nextn_predict_layers")]
    return PredictionHead(source, block, _layers(source, [block])[0], model)


def _layers(source: Source, blocks: list[str]) -> list[list[Sublayer]]:
    made: list[list[Sublayer]] = []
    preparation = None
    for block in blocks:
        mixer: Block
        if f"{block}.ssm_out.weight" in source:
            mixer = DeltaNet(source, block)
        else:
            source.require_tensors(f"{block}.attn_q_norm.weight")
            heads = read_heads(source, block)
            preparation = preparation or Preparation(read_rope(source, heads.size), gated=True)
            mixer = SelfAttention(source, block, heads, preparation)
        made.append([Residual(mixer), Residual(feed_forward(source, block, "post_attention_norm"))])
    return made


class DeltaNet:
    """Linear attention: each head keeps one matrix of fixed size, which decays and learns by the delta rule."""

    def __init__(self, source: Source, block: str) -> None:
        key_heads, heads = source.size("ssm.group_count"), source.size("ssm.time_step_rank", largest=1024)
        inner = source.size("ssm.inner_size", largest=heads * LARGEST_STATE)
        require(inner % heads == heads % key_heads == 0, f"its {heads} value heads don't divide evenly")
        key, taps = source.size("ssm.state_size", largest=LARGEST_STATE), source.size("ssm.conv_kernel", largest=8)
        shape = DeltaShape(key_heads, heads, key, inner // heads, taps)

        self.attn_norm = source.norm(f"{block}.attn_norm")
        rows = {"attn_qkv": shape.channels, "attn_gate": inner, "ssm_beta": heads, "ssm_alpha": heads}
        self.inputs = stack(source, *read_linears(source, block, rows, source.hidden_size))
        self.taps = source.loader.array(source.floats(f"{block}.ssm_conv1d.weight", shape.channels, taps))
        decays = [source.floats(f"{block}.{name}", heads) for name in ("ssm_a", "ssm_dt.bias")]
        self.decays = source.loader.array(np.stack(decays, axis=1))
        self.ssm_norm = source.norm(f"{block}.ssm_norm", shape.value)
        self.ssm_out = source.matrix(f"{block}.ssm_out", source.hidden_size, inner)
        self.shape, self.state = shape, source.layout.recurrent_state(shape.state_bytes)

    def __call__(self, step: Step, x: Rows, into: Epilogue) -> None:
        projections = step.rows("projections", x.count, self.inputs.rows)
        linear(step, "delta input", x, self.inputs, epilogues.store(projections), self.attn_norm)
        mixed = delta_net(step, projections, self.shape, self.state, self.taps, self.decays, self.ssm_norm)
        linear(step, "delta output", mixed, self.ssm_out, into)
