"""Nemotron-H, Nemotron Nano 2 and Nemotron 3: each layer is a single block, of Mamba-2, attention, an MLP or experts.

Attention has no position embedding. MLPs and experts have no gate, and square their ReLUs.
Nemotron-H: https://arxiv.org/abs/2504.03624. Nemotron 3: https://arxiv.org/abs/2512.20856.
"""

from vkinfer.arch.attention import SelfAttention, read_heads
from vkinfer.arch.decoder import Decoder, Residual, Sublayer
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.mamba import Mamba, has_mamba
from vkinfer.arch.source import Source
from vkinfer.ops.epilogues import Activation
from vkinfer.ops.heads import Preparation
from vkinfer.ops.norm import Norm
from vkinfer.ops.routing import Gating

_GATING = Gating(sigmoid=True, normalized=False)


def build(source: Source) -> Decoder:
    source.skip_keys("rope.dimension_count", "rope.freq_base")
    layers: dict[int, list[Sublayer]] = {}  # a decoder's layer begins with each block that looks at other tokens
    for index, block in enumerate(source.blocks):
        norm = _norm(source, f"{block}.attn_norm")
        if has_mamba(source, block):
            layers[index] = [Residual(Mamba(source, block, norm))]
        elif f"{block}.attn_output.weight" in source:
            heads = read_heads(source, block)
            layers[index] = [Residual(SelfAttention(source, block, heads, Preparation(), norm=norm))]
        else:
            mlp = feed_forward(source, block, norm, Activation.SQUARED_RELU, _GATING, gated=False)
            layers.setdefault(max(layers, default=0), []).append(Residual(mlp))
    return Decoder(source, list(layers.values()), norm=_norm(source, "output_norm"), first_blocks=list(layers))


def _norm(source: Source, name: str) -> Norm:
    """An RMSNorm, though the checkpoints give its epsilon under LayerNorm's name."""
    key = (
        "attention.layer_norm_epsilon"
        if source.number("attention.layer_norm_epsilon", 0)
        else "attention.layer_norm_rms_epsilon"
    )
    return Norm(source.loader.array(source.floats(f"{name}.weight", source.hidden_size)), source.positive(key))
