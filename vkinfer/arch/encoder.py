"""A network that makes one row of each text: its embedding, or its score as the answer to a query.

Sentence embeddings: https://arxiv.org/abs/1908.10084. Reranking with a cross-encoder: https://arxiv.org/abs/1901.04085.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pkgutil import iter_modules

from vkinfer.arch import families
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.source import Source, require
from vkinfer.arch.unread import refuse_unread
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.ops import epilogues
from vkinfer.ops.formats import KvFormat
from vkinfer.ops.linear import linear
from vkinfer.ops.pooling import Pooling, pool
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Matrix, WeightLoader
from vkinfer.ops.whole_batch import PassingLayout

Backbone = Callable[[Step], Rows]
"""Takes a step's tokens to their last hidden states."""

_RANK = 4  # the `pooling_type` of a reranker


@dataclass(frozen=True)
class Dense:
    """A linear layer after the pooling."""

    matrix: Matrix
    tanh: bool = False


@dataclass(frozen=True)
class Encoder:
    """A backbone, the pooling of each text's rows, and the layers that follow it."""

    backbone: Backbone
    pooling: Pooling
    head: list[Dense]
    ranks: bool
    """Whether it gives a score. That is one logit, or two for the answers yes and no."""
    width: int
    """Of its results."""
    vocabulary: int
    longest: int
    """The most tokens of a text."""
    page: int
    """The bytes of a page of keys and values."""

    def forward(self, step: Step) -> Rows:
        """Adds a pass over the step's texts, and returns [texts, width]."""
        x = pool(step, self.backbone(step), self.pooling)
        for index, layer in enumerate(self.head):
            y = step.rows(f"dense {index}", x.count, layer.matrix.rows)
            linear(step, "dense", x, layer.matrix, epilogues.softcap(y, 1.0) if layer.tanh else epilogues.store(y))
            x = y
        return x


def hidden_states(decoder: Decoder, step: Step) -> Rows:
    """The backbone of a decoder that embeds."""
    return decoder.hidden_states(step, decoder.backbone(step, decoder.embedding(step)))


def is_reranker(file: GgufFile) -> bool:
    """Whether an encoder's file is a reranker's. Many state no pooling, and only have the head."""
    pooling = file.metadata.integer(f"{file.metadata.string('general.architecture')}.pooling_type", 0)
    return pooling == _RANK or (pooling <= 0 and "cls.output.weight" in file.tensors)


def build_encoder(file: GgufFile, loader: WeightLoader, kv_format: KvFormat) -> Encoder:
    """The file's network, with its weights placed by `loader`. A file that holds more maths than that is refused."""
    build, reads_both_ways = _backbone_builder(file.metadata.string("general.architecture"))
    source = Source(file, loader, kv_format)
    source.layout = PassingLayout(kv_format)
    source.expect("attention.causal", not reads_both_ways)
    source.expect("pooling_type", -1, 0, *Pooling, _RANK)
    stated = int(source.number("pooling_type", 0))
    backbone = build(source)

    if ranks := is_reranker(file):
        pooling = Pooling.FIRST if reads_both_ways else Pooling.LAST  # the token that has seen all the others
        head = _classifier(source, reads_both_ways)
    else:
        pooling, head = Pooling(stated) if stated > 0 else Pooling.MEAN, _projections(source)
    refuse_unread(file, source)
    width = head[-1].matrix.rows if head else source.hidden_size
    return Encoder(backbone, pooling, head, ranks, width, source.vocabulary, source.context.trained, source.layout.page)


def _backbone_builder(architecture: str) -> tuple[Callable[[Source], Backbone], bool]:
    """What builds the backbone, and whether that reads both ways, as a family's own does and a decoder doesn't."""
    file = architecture.replace("-", "_")
    exists = any(module.name == file for module in iter_modules(families.__path__))
    if own := exists and getattr(import_module(f"{families.__name__}.{file}"), "build_backbone", None):
        return own, True
    if (build := families.model_builder(architecture)) is None:
        raise VkinferError(
            f"This is an embedding model of the architecture {architecture!r}, which is not supported. "
            "vkinfer runs bert, nomic-bert, gemma-embedding, and the decoders that embed, such as qwen3."
        )

    def build_decoder(source: Source) -> Backbone:
        decoder = build(source)
        if source.layout.state or decoder.mixer or source.context.long_rope or source.context.scratch_per_position:
            raise VkinferError(f"This is an embedding model with layers of {architecture}, which vkinfer can't pool.")
        return partial(hidden_states, decoder)

    return build_decoder, False


def _classifier(source: Source, has_pooler: bool) -> list[Dense]:
    """A reranker's head. An encoder's has a hidden layer, which BERT calls its pooler."""
    source.expect("classifier.pooling_type", Pooling.FIRST if has_pooler else Pooling.LAST)
    source.expect("classifier.activation", "tanh")
    width, labels = source.hidden_size, 1 if has_pooler else 2
    if has_pooler and "cls.weight" not in source:
        raise VkinferError(
            "This reranker's file lacks the pooler ('cls.weight') that its scores depend on, as llama.cpp's converter "
            "leaves BERT's out. Give vkinfer the model's own repository or folder, which it converts whole."
        )
    if len(shape := source.shape("cls.output.weight")) > 1 and shape[0] != labels:
        raise VkinferError(f"This model is a classifier with {shape[0]} labels, which is no reranker. Use a reranker.")
    pooler = [Dense(source.matrix("cls", width, width), tanh=True)] if "cls.weight" in source else []
    return [*pooler, Dense(source.matrix("cls.output", labels, width))]


def _projections(source: Source) -> list[Dense]:
    """The Dense modules of sentence-transformers, which GGUF numbers from 2."""
    layers, width = [], source.hidden_size
    for name in ("dense_2", "dense_3"):
        if f"{name}.weight" in source:
            rows = source.shape(f"{name}.weight")[0]
            require(source.size(f"{name}_feat_out", rows) == rows, f"{name} has another size than its key says")
            source.expect(f"{name}_feat_in", width)
            source.expect(f"{name}_activation", "tanh")
            layers.append(Dense(source.matrix(name, rows, width), bool(source.string(f"{name}_activation", ""))))
            width = rows
    return layers
