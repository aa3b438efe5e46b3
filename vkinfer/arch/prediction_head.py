"""A multi-token prediction (MTP) head: one more layer, trained to guess the token after the next.

See section 2.2 of https://arxiv.org/abs/2412.19437. GGUF calls it "nextn", and stores it as a last block.
"""

from collections.abc import Sequence
from dataclasses import replace

from vkinfer.arch.decoder import Decoder, Sublayer
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues, hidden_states
from vkinfer.ops.embed import embed
from vkinfer.ops.formats import GROUP
from vkinfer.ops.linear import linear
from vkinfer.ops.norm import normalize
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.streams import Mixer


def head_block(source: Source) -> str:
    """The block that holds the first prediction head."""
    return source.blocks[-source.count("nextn_predict_layers")]


class PredictionHead(Decoder):
    """layer(eh_proj([enorm(embedding of a token), hnorm(hidden state at the token before it)]))

    That state is the model's for a token that the model has processed, and the head's own along a draft. The head has
    its own keys and values, and shares the model's embeddings and output matrix unless it brings its own.

    With a `mixer`, the hidden state is several residual streams, and each of them is normalized and projected alone.
    """

    def __init__(
        self, source: Source, block: str, layer: Sequence[Sublayer], model: Decoder, mixer: Mixer | None = None
    ) -> None:
        name, shape, self.mixer = f"{block}.nextn", (model.vocabulary, source.hidden_size), mixer
        width = self.streams * source.hidden_size
        fits = (width, self.streams) == (model.residual_width, model.streams) and source.hidden_size % GROUP == 0
        require(fits, f"its prediction head is {width} wide, and the model {model.residual_width}")
        self.layers, self.layout, self.context = [layer], source.layout, model.context
        self.vocabulary, self.scale, self.token_embd = model.vocabulary, model.scale, model.token_embd
        self.output, self.output_norm = model.output, model.output_norm
        self.logit_scales, self.softcap = model.logit_scales, model.softcap
        if f"{name}.embed_tokens.weight" in source:
            self.token_embd = source.table(f"{name}.embed_tokens", *shape)
        if f"{name}.shared_head_head.weight" in source:
            self.output = source.matrix(f"{name}.shared_head_head", *shape)
        if f"{name}.shared_head_norm.weight" in source and not mixer:
            self.output_norm = source.norm(f"{name}.shared_head_norm")
        self.enorm, self.hnorm = source.norm(f"{name}.enorm"), source.norm(f"{name}.hnorm", width)
        self.eh_proj = source.matrix(f"{name}.eh_proj", source.hidden_size, 2 * source.hidden_size)
        self.keeps_hidden_states = True

    def embedding(self, step: Step) -> Rows:
        tokens = embed(step, self.token_embd, self.scale, "tokens")
        normalize(step, tokens, self.enorm, tokens)
        before, x = (step.rows(name, tokens.count, self.residual_width) for name in ("hidden states", "residual"))
        hidden_states.recall(step, before)
        normalize(step, before, self.hnorm, before, segments=self.streams, tiled=False)
        for first in range(0, self.residual_width, tokens.columns):
            ours, into = (replace(rows, buffer=rows.buffer.part(4 * first)) for rows in (before, x))
            linear(step, "eh_proj", hidden_states.concatenate(step, tokens, ours), self.eh_proj, epilogues.store(into))
        return x
