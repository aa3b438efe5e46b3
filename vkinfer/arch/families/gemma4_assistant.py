"""Gemma 4's prediction head: a few narrow layers whose queries attend to the model's last keys and values."""

from vkinfer.arch.decoder import Decoder
from vkinfer.arch.families.gemma4 import build_layers
from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues, hidden_states
from vkinfer.ops.embed import embed
from vkinfer.ops.formats import GROUP
from vkinfer.ops.linear import linear
from vkinfer.ops.step import Rows, Step


def build_head(source: Source, model: Decoder) -> Decoder:
    return Assistant(source, model)


class Assistant(Decoder):
    """Its input is pre_projection([the model's embedding of a token, the hidden state at the token before it])."""

    keeps_hidden_states = reads_model_cache = True

    def __init__(self, source: Source, model: Decoder) -> None:
        width = source.size("embedding_length_out")
        fits = (width, source.vocabulary) == (model.token_embd.columns, model.vocabulary) and width % GROUP == 0
        require(fits, f"its assistant is for a model that is {width} wide and has {source.vocabulary} tokens")
        super().__init__(source, build_layers(source, 0, foreign=model.layout.caches))
        self.model, self.context = model, model.context
        self.pre_projection = source.matrix("nextn.pre_projection", source.hidden_size, 2 * width)
        self.post_projection = source.matrix("nextn.post_projection", width, source.hidden_size)

    def embedding(self, step: Step) -> Rows:
        tokens = embed(step, self.model.token_embd, self.model.scale, "tokens", note=False)
        before = step.rows("hidden states", tokens.count, tokens.columns)
        hidden_states.recall(step, before)
        joined, x = (
            hidden_states.concatenate(step, tokens, before),
            step.rows("residual", tokens.count, self.output.columns),
        )
        linear(step, "pre-projection", joined, self.pre_projection, epilogues.store(x))
        return x

    def hidden_states(self, step: Step, x: Rows) -> Rows:
        states = step.rows("hidden states", x.count, self.post_projection.rows)
        linear(step, "post-projection", x, self.post_projection, epilogues.store(states), self.output_norm)
        return states
