"""Gemma 4: sliding and global layers with heads of two sizes.

The small models share KV caches between layers, and give each layer an embedding of its own. The large ones reuse
keys as values, and one has experts beside its MLP.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vkinfer.arch.attention import SelfAttention, read_heads, windowed
from vkinfer.arch.decoder import Block, Decoder, Residual
from vkinfer.arch.feed_forward import ACTIVATION_NAMES, Mixture, Mlp
from vkinfer.arch.feed_forward_weights import has_experts, read_mixture, read_mlp
from vkinfer.arch.rope import read_rope, read_window_rope
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues
from vkinfer.ops.embed import embed, output_rows
from vkinfer.ops.epilogues import Activation, Epilogue
from vkinfer.ops.heads import Preparation, Rope
from vkinfer.ops.kv_cache import KvCache
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import normalize
from vkinfer.ops.step import Rows, Step

_OF_KEYS_AND_VALUES = [f"attn_{name}.{kind}" for name in ("k", "v", "k_norm") for kind in ("weight", "bias", "scale")]


def build(source: Source) -> Decoder:
    embeddings = LayerEmbeddings(source) if source.count("embedding_length_per_layer_input") else None
    own_caches = len(source.blocks) - source.count("attention.shared_kv_layers")
    layers = build_layers(source, own_caches, embeddings)
    # Later layers and the prediction head read the last cache of each kind, so all of those stay on one device.
    last_of_kind = {slides: index for index, slides in enumerate(_sliding(source)[:own_caches])}
    return Decoder(
        source,
        layers,
        scale=source.hidden_size**0.5,
        before=[embeddings] if embeddings else [],
        first_blocks=[min(index, *last_of_kind.values()) for index in range(len(layers))],
        carried={"layer embeddings": embeddings.table.columns} if embeddings else None,
    )


def build_layers(
    source: Source, own_caches: int, embeddings: "LayerEmbeddings | None" = None, foreign: Sequence[KvCache] = ()
) -> list[list[Residual]]:
    """Builds the layers.

    The layers after the first `own_caches` read the latest cache of their kind, which may be a `foreign` one.
    """
    source.expect("hidden_activation", *ACTIVATION_NAMES[Activation.GELU])
    caches: dict[bool, KvCache] = {}
    ropes: dict[bool, Rope] = {}
    layers = []
    for index, slides in enumerate(_sliding(source)):
        block, shares = source.blocks[index], index >= own_caches
        if slides:
            heads = windowed(source, read_heads(source, block, "_swa"), required=True)
        else:
            heads = read_heads(source, block)
        if slides not in ropes:
            ropes[slides] = (read_window_rope if slides else read_rope)(source, heads.size)
        for cache in foreign:
            if replace(cache.heads, count=heads.count) == heads:
                caches[slides] = replace(cache, heads=heads)
        require(not shares or slides in caches, f"{block} has no cache to share")
        source.require_tensors(f"{block}.attn_q_norm.weight", "rope_freqs.weight")
        if shares:  # checkpoints still carry what such a layer would make its own keys and values with
            source.skip_tensors(*(f"{block}.{name}" for name in _OF_KEYS_AND_VALUES))
        keys_are_values = f"{block}.attn_v.weight" not in source and f"{block}.attn_qkv.weight" not in source
        preparation = Preparation(ropes[slides], normalize_values=True, keys_are_values=keys_are_values and not shares)
        attention = SelfAttention(source, block, heads, preparation, 1.0, caches[slides] if shares else None)
        caches[slides] = attention.cache

        mlp = Mlp(read_mlp(source, block), source.norm(f"{block}.ffn_norm"), Activation.GELU)
        layer = [Residual(attention, source.norm(f"{block}.post_attention_norm"))]
        layer.append(Residual(_beside_experts(source, block, mlp), source.norm(f"{block}.post_ffw_norm")))
        if embeddings:
            layer.append(Residual(embeddings.block(source, index), source.norm(f"{block}.post_norm")))
        if f"{block}.layer_output_scale.weight" in source:
            layer[-1] = replace(layer[-1], scale=source.floats(f"{block}.layer_output_scale.weight", 1).item())
        layers.append(layer)
    return layers


def _sliding(source: Source) -> list[bool]:
    return source.in_pattern("attention.sliding_window_pattern", 6)


def _beside_experts(source: Source, block: str, mlp: Block) -> Block:
    """norm(mlp(x)) + norm(experts(x)), where there are experts. It leaves that where `Residual` looks for it."""
    if not has_experts(source, block):
        return mlp
    norm = source.norm(f"{block}.pre_ffw_norm_2")
    gains = source.floats(f"{block}.ffn_gate_inp.scale", source.hidden_size) * np.float32(source.hidden_size**-0.5)
    router_norm = replace(norm, weights=source.loader.array(gains))
    experts = Mixture(read_mixture(source, block), norm, router_norm, Activation.GELU)
    norms = [source.norm(f"{block}.post_ffw_norm_{number}") for number in (1, 2)]

    def both(step: Step, x: Rows, into: Epilogue) -> None:
        total, part = Residual.branch(step, x), step.rows("part of the branch", x.count, x.columns)
        mlp(step, x, epilogues.store(part))
        normalize(step, part, norms[0], total)
        experts(step, x, epilogues.store(part))
        normalize(step, part, norms[1], total, add=True)

    return both


class LayerEmbeddings:
    """For each token and layer, a short vector: part looked up, and part projected from the token's embedding."""

    def __init__(self, source: Source) -> None:
        self.size, self.layers = source.size("embedding_length_per_layer_input"), len(source.blocks)
        require(self.size % 2 == 0, f"its embeddings for each layer have an odd size, {self.size}")
        self.table = source.table("per_layer_token_embd", source.vocabulary, self.layers * self.size)
        self.projection = source.matrix("per_layer_model_proj", self.layers * self.size, source.hidden_size)
        norm = source.norm("per_layer_proj_norm", self.size)
        self.norm = replace(
            norm, epsilon=norm.epsilon * source.hidden_size
        )  # as if its input were divided by sqrt(width)

    def __call__(self, step: Step, x: Rows) -> None:
        vectors = embed(step, self.table, self.size**0.5, "layer embeddings")
        projected = step.rows("projected embeddings", x.count, vectors.columns)
        linear(step, "layer embeddings", x, self.projection, epilogues.store(projected))
        normalize(step, projected, self.norm, vectors, add=True, scale=0.5**0.5, segments=self.layers)

    def block(self, source: Source, index: int) -> Block:
        """proj(gelu(gate(x)) * the layer's vector)"""
        gate = source.matrix(f"blk.{index}.inp_gate", self.size, source.hidden_size)
        projection = source.matrix(f"blk.{index}.proj", source.hidden_size, self.size)

        def mix_in(step: Step, x: Rows, into: Epilogue) -> None:
            vectors = step.rows("layer embeddings", step.shape.rows, self.table.columns)
            if step.narrowed:
                vectors = output_rows(step, vectors, "output layer embeddings")
            values = replace(vectors, buffer=vectors.buffer.part(4 * index * self.size))
            hidden = step.rows("hidden", x.count, self.size)
            linear(step, "embedding gate", x, gate, epilogues.gated(hidden, Activation.GELU, values))
            linear(step, "embedding projection", hidden, projection, into)

        return mix_in
