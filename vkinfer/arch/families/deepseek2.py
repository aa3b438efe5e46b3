"""DeepSeek-V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and many small experts after a few MLPs.

Latent attention and shared experts: https://arxiv.org/abs/2405.04434. Routing by sigmoids with a bias, and the
prediction head: https://arxiv.org/abs/2412.19437.
"""

from vkinfer.arch.decoder import Decoder, Residual
from vkinfer.arch.feed_forward import feed_forward
from vkinfer.arch.latent_attention import LatentAttention, read_latent_shape
from vkinfer.arch.prediction_head import PredictionHead, head_block
from vkinfer.arch.rope import read_rope, yarn_magnitude
from vkinfer.arch.source import Source, require
from vkinfer.ops.routing import Gating


def build(source: Source) -> Decoder:
    return Decoder(source, _layers(source, source.blocks))


def build_head(source: Source, model: Decoder) -> Decoder:
    """Builds the prediction head, whose one layer is like the model's."""
    block = head_block(source)
    return PredictionHead(source, block, _layers(source, [block])[0], model)


def _layers(source: Source, blocks: list[str]) -> list[list[Residual]]:
    shape = read_latent_shape(source)
    # With a log multiplier, YaRN's factor is on whole queries and keys, rather than on the dimensions that turn.
    multiplier = source.number("rope.scaling.yarn_log_multiplier", 0)
    rope = read_rope(source, shape.rotary, split_pairs=False, yarn_gain=1 if multiplier else None)
    require(not rope.has_long, "it has LongRoPE's factors, which latent attention doesn't take")
    scale = yarn_magnitude(source, multiplier) ** 2 / (shape.plain + shape.rotary) ** 0.5

    layers = []
    for block in blocks:
        # Many files of GLM-4.7-Flash don't state their sigmoid, but only sigmoid routers are trained with a bias.
        gating = Gating(sigmoid=f"{block}.exp_probs_b.bias" in source, normalized=False)
        attention = LatentAttention(source, block, shape, rope, scale)
        layers.append([Residual(attention), Residual(feed_forward(source, block, gating=gating))])
    return layers
