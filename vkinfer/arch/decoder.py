"""What every architecture is: embeddings, layers that add to a residual stream, and an output matrix."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from vkinfer.arch.source import Source, require
from vkinfer.ops import epilogues, hidden_states
from vkinfer.ops.batch import BatchLayout, StepShape
from vkinfer.ops.embed import embed, output_rows
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.linear import linear
from vkinfer.ops.ngrams import NgramTable
from vkinfer.ops.norm import Norm, normalize
from vkinfer.ops.picture_mode import PictureMode
from vkinfer.ops.pictures import embed_pictures
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.streams import Mixer, mix, spread
from vkinfer.ops.weights import Use, Vector

Block = Callable[[Step, Rows, Epilogue], None]
"""Reads the residual stream, and hands its result to the epilogue."""
Sublayer = Callable[[Step, Rows], None]
"""Changes the residual stream in place."""


@dataclass(frozen=True)
class Residual:
    """x = x + block(x), or with a norm, x = (x + norm(block(x))) * scale."""

    block: Block
    norm: Norm | None = None
    scale: float = 1

    @staticmethod
    def branch(step: Step, x: Rows) -> Rows:
        return step.rows("branch", x.count, x.columns)

    def __call__(self, step: Step, x: Rows) -> None:
        if self.norm is None:
            self.block(step, x, epilogues.accumulate(x))
        else:
            branch = self.branch(step, x)
            self.block(step, x, epilogues.store(branch))
            normalize(step, branch, self.norm, x, add=True, scale=self.scale)


@dataclass(frozen=True)
class ScaledResidual:
    """x = x + scales * block(x)."""

    block: Block
    scales: Vector | None

    def __call__(self, step: Step, x: Rows) -> None:
        self.block(step, x, epilogues.accumulate(x).after("Scaled", self.scales))


class Decoder:
    """A language model: from tokens, through its layers, to logits.

    Of a layer's sublayers, only the first looks at other tokens. `scale` multiplies the embeddings, and `before`
    follows their lookup. `norm` is the last one, for families whose norm is not RMSNorm. `logit_scale` multiplies the
    logits. With a `mixer` there are several residual streams, which it turns into one in place of the last norm.

    Two things matter only where the layers are split over devices. `first_blocks` has the number of the block that each
    layer begins with, and layers with the same number stay together. `carried` has the widths of the rows that `before`
    leaves for the layers, by their names.
    """

    keeps_hidden_states = False
    """Whether each token's last hidden state is kept, for a prediction head to read."""
    reads_model_cache = False
    """Whether it is a prediction head that attends to its model's keys and values."""
    ngrams: NgramTable | None = None
    """A table in which the host must look each step's tokens up."""
    pictures: PictureMode | None = None
    """How it treats the rows of pictures, if it has been given a projector."""

    def __init__(
        self,
        source: Source,
        layers: Sequence[Sequence[Sublayer]],
        scale: float = 1,
        before: Sequence[Sublayer] = (),
        norm: Norm | None = None,
        logit_scale: float = 1,
        mixer: Mixer | None = None,
        ngrams: NgramTable | None = None,
        first_blocks: Sequence[int] | None = None,
        carried: Mapping[str, int] | None = None,
    ) -> None:
        self.layers, self.before, self.mixer, self.ngrams = layers, before, mixer, ngrams
        self.block_count, self.carried = len(source.blocks), carried or {}
        self.first_blocks = first_blocks or range(len(layers))
        self.vocabulary, self.layout, self.context = source.vocabulary, source.layout, source.context
        shape, table_scale = (source.vocabulary, source.hidden_size), source.scales("token_embd", 1)
        self.scale = source.factor("embedding_scale", scale) * table_scale.item()
        if "output.weight" in source:
            self.token_embd, self.output = source.table("token_embd", *shape), source.matrix("output", *shape)
        else:
            self.token_embd = source.table("token_embd", *shape, Use.MATRIX)
            bias, scales = source.biases("output", source.vocabulary), table_scale.repeat(source.vocabulary)
            tied = source.with_adapters("output", self.token_embd)
            self.output = replace(tied, bias=source.unless(0, bias), scales=source.unless(1, scales))
        self.output_norm = None if mixer else norm or source.norm("output_norm")
        self.logit_scales = source.repeated(logit_scale, source.vocabulary)
        self.softcap = source.number("final_logit_softcapping", 0)
        require(0 <= self.softcap < 1e30, f"its logits are capped at {self.softcap}")

    @property
    def streams(self) -> int:
        return self.mixer.streams if self.mixer else 1

    @property
    def residual_width(self) -> int:
        return self.streams * self.token_embd.columns

    def batch_layout(self, shape: StepShape, table_length: int, windows: bool, spare_splits: int) -> BatchLayout:
        """The layout of a batch's description, with the optional parts that this network reads."""
        ngram_bytes = self.ngrams.token_bytes if self.ngrams else 0
        optional = self.keeps_hidden_states, ngram_bytes, self.pictures
        return BatchLayout(shape, table_length, windows, spare_splits, *optional)

    def forward(self, step: Step) -> Rows:
        """Add a pass over the step's batch, and return its logits. This one function serves prefill and decode."""
        return self.head(step, self.backbone(step, self.embedding(step)))

    def embedding(self, step: Step) -> Rows:
        """Turns the batch's tokens into the residual stream, of [rows, width]."""
        x = embed(step, self.token_embd, self.scale)
        embed_pictures(step, x)
        for sublayer in self.before:
            sublayer(step, x)
        return spread(step, x, self.streams) if self.mixer else x

    def backbone(self, step: Step, x: Rows) -> Rows:
        """Takes the residual stream through every layer, and returns [outputs, width].

        After the last attention, only the rows that get logits go on, unless all are kept.
        """
        for depth, layer in enumerate(self.layers, 1):
            layer[0](step, x)
            if layer is self.layers[-1] and not self.keeps_hidden_states:
                x = output_rows(step, x)
            for sublayer in layer[1:]:
                sublayer(step, x)
            embed_pictures(step, x, depth)
        if not self.keeps_hidden_states:
            return x
        hidden_states.keep(step, self.hidden_states(step, x))
        return output_rows(step, x)

    def hidden_states(self, step: Step, x: Rows) -> Rows:
        """What a prediction head reads of each row: the normalized stream, or several as they are."""
        if self.output_norm is None:
            return x
        states = step.rows("hidden states", x.count, x.columns)
        normalize(step, x, self.output_norm, states)
        return states

    def head(self, step: Step, x: Rows) -> Rows:
        """Turns the last layer's rows into logits, of [outputs, vocabulary]."""
        x = mix(step, x, self.mixer) if self.mixer else x
        logits = step.rows("logits", x.count, self.vocabulary)
        into = epilogues.softcap(logits, self.softcap) if self.softcap else epilogues.store(logits)
        linear(step, "output", x, self.output, into.after("Scaled", self.logit_scales), self.output_norm)
        return logits
