"""Reads the weights of the blocks in `feed_forward.py`, and arranges them as their kernels want them."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from vkinfer.arch.linears import Linear, interleave, interleave_experts, read_linears, stack
from vkinfer.arch.source import Source, require
from vkinfer.ops.routing import SOFTMAX, Gating
from vkinfer.ops.weights import Experts, Matrix

MOST_EXPERTS, MOST_USED, MOST_GROUPS = 1024, 32, 32
_UNSTATED, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN = range(4)  # the values of `expert_gating_func`

Weights = TypeVar("Weights", Matrix, Experts)


@dataclass(frozen=True)
class MlpWeights(Generic[Weights]):
    """The matrices of an MLP, or those of all the experts of a mixture."""

    gate: Weights | None
    """None if the MLP has no gate, or if its rows alternate with those of `up`, as when the two are of one type."""
    up: Weights
    down: Weights


@dataclass(frozen=True)
class Latent:
    """The projections into and out of the narrower space that latent experts work in."""

    down: Matrix
    up: Matrix


@dataclass(frozen=True)
class MixtureWeights:
    """The router of a mixture, and its experts."""

    count: int
    used: int
    router: Matrix
    """The matrix that scores experts: a row for each, then one for the shared expert if that has a score."""
    gating: Gating
    experts: MlpWeights[Experts]
    shared: MlpWeights[Matrix] | None
    latent: Latent | None


def has_experts(source: Source, block: str) -> bool:
    return f"{block}.ffn_gate_inp.weight" in source


def read_mlp(source: Source, block: str, gated: bool = True) -> MlpWeights[Matrix]:
    return _read_mlp(source, block, "", source.size("feed_forward_length", block=block), gated)


def read_mixture(source: Source, block: str, gating: Gating = SOFTMAX, gated: bool = True) -> MixtureWeights:
    count = source.size("expert_count", largest=MOST_EXPERTS)
    used = source.size("expert_used_count", largest=min(count, MOST_USED), block=block)
    hidden = source.count("expert_feed_forward_length", block=block)
    hidden = hidden or source.size("feed_forward_length", block=block)
    latent = _read_latent(source, block)
    width = latent.down.rows if latent else source.hidden_size
    require(hidden % 2 == width % 2 == 0, "its experts have odd sizes")

    scorers, shared = [_read_scorer(source, f"{block}.ffn_gate_inp", count)], None
    if f"{block}.ffn_gate_inp_shexp.weight" in source:
        scorers.append(_read_scorer(source, f"{block}.ffn_gate_inp_shexp", 1))
    shared_count = source.count("expert_shared_count")  # several are stored as one that is so many times as wide
    if shared_count or len(scorers) > 1 or f"{block}.ffn_down_shexp.weight" in source:
        shared_hidden = source.count("expert_shared_feed_forward_length") or hidden * max(shared_count, 1)
        shared = _read_mlp(source, block, "_shexp", shared_hidden, gated)
    router = stack(source, *scorers)

    inputs = read_linears(source, block, _input_rows("_exps", hidden, gated), width, count)
    if _of_one_type(inputs):
        gates, ups = None, interleave_experts(source, *inputs)
    else:
        gates, ups = (interleave_experts(source, layer) for layer in inputs)

    # The scales of `down` join the router's weights. Those multiply the biases too, so the biases are divided first.
    (down,) = read_linears(source, block, {"ffn_down_exps": width}, hidden, count)
    biases = np.divide(down.biases, down.scales[:, None], out=np.zeros_like(down.biases), where=down.biases != 0)
    downs = interleave_experts(source, replace(down, biases=biases, scales=np.ones_like(down.scales)))
    source.loader.end_mixture()
    gating = _read_gating(source, block, gating, used, down.scales)
    return MixtureWeights(count, used, router, gating, MlpWeights(gates, ups, downs), shared, latent)


def _read_gating(source: Source, block: str, usual: Gating, used: int, scales: NDArray[np.float32]) -> Gating:
    """What the file says about its gating, and the family's `usual` for what it leaves out."""
    source.expect("expert_gating_func", _UNSTATED, _SOFTMAX, _SIGMOID, _SOFTMAX_OF_CHOSEN)
    function, count = source.count("expert_gating_func"), len(scales)
    biases = np.zeros(count, np.float32)
    if function != _SOFTMAX_OF_CHOSEN:  # which has no affinities to add them to
        biases = source.biases(f"{block}.exp_probs_b", count)

    groups = source.count("expert_group_count", MOST_GROUPS) or 1
    used_groups = min(source.count("expert_group_used_count") or groups, groups)
    require(count % groups == 0, f"its {count} experts don't divide by expert_group_count, {groups}")
    require(used <= count // groups * used_groups, f"{used_groups} of its groups have fewer than {used} experts")

    biased, scaled = bool(biases.any()), bool((scales != 1).any())
    return Gating(
        sigmoid=usual.sigmoid if function == _UNSTATED else function == _SIGMOID,
        normalized=source.flag("expert_weights_norm", usual.normalized) or function == _SOFTMAX_OF_CHOSEN,
        scale=source.factor("expert_weights_scale", 1),
        groups=groups,
        used_groups=used_groups,
        biased=biased,
        scaled=scaled,
        adjustments=source.loader.array(np.concatenate([biases, scales])) if biased or scaled else None,
    )


def _read_mlp(source: Source, block: str, suffix: str, hidden: int, gated: bool) -> MlpWeights[Matrix]:
    inputs = read_linears(source, block, _input_rows(suffix, hidden, gated), source.hidden_size)
    if not gated:
        gate, up = None, stack(source, *inputs)
    elif _of_one_type(inputs):
        gate, up = None, interleave(source, *inputs)
    else:
        gate, up = (stack(source, layer) for layer in inputs)
    return MlpWeights(gate, up, source.matrix(f"{block}.ffn_down{suffix}", source.hidden_size, hidden))


def _read_latent(source: Source, block: str) -> Latent | None:
    if not (width := source.count("moe_latent_size")):
        return None
    down = source.matrix(f"{block}.ffn_latent_down", width, source.hidden_size)
    return Latent(down, source.matrix(f"{block}.ffn_latent_up", source.hidden_size, width))


def _read_scorer(source: Source, layer: str, rows: int) -> Linear:
    """Rows of the router. Its `scale` is left alone, since in Gemma 4 that names the weights of a norm."""
    weights = source.tensor(f"{layer}.weight", rows, source.hidden_size)
    updates = source.adapters.of(layer, rows, source.hidden_size)
    return Linear([weights], source.biases(layer, rows), np.ones(1, np.float32), updates)


def _input_rows(suffix: str, hidden: int, gated: bool) -> dict[str, int]:
    return {f"{name}{suffix}": hidden for name in (("ffn_gate", "ffn_up") if gated else ("ffn_up",))}


def _of_one_type(layers: list[Linear]) -> bool:
    return len({layer.weights[0].type for layer in layers}) == 1
