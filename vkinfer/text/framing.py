"""The tokens that an embedder or a reranker reads: those of a text or a pair, between the model's special ones."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.subwords import Subwords, WordPiece
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.vocabulary import malformed

_PLACEHOLDERS = re.compile(r"\{(query|document)\}")


class Framed(NamedTuple):
    """What the network reads of one text or pair."""

    tokens: list[int]
    second: int
    """The place from which tokens are of BERT's second type, which is their number if none is."""


class Framer:
    """Makes texts ready for a model that takes `limit` tokens.

    As in transformers, the spelling of a special token in a text stands for that token. An error counts the texts from
    `first`.
    """

    def __init__(self, metadata: Metadata, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer, self._limit, codec = tokenizer, limit, tokenizer.codec
        self._template = metadata.string("tokenizer.chat_template.rerank", "")
        is_qwen = metadata.string("tokenizer.ggml.pre", "") == "qwen2"  # whose older files don't say that they compose
        self._composes = metadata.flag("tokenizer.ggml.normalizer.nfc", is_qwen)
        self._is_word_piece = isinstance(codec, WordPiece)
        if isinstance(codec, WordPiece):
            self._start, self._end = [codec.first], [codec.separator]
            return
        self._start = [tokenizer.bos] if tokenizer.add_bos and tokenizer.bos is not None else []
        adds_end = metadata.flag("tokenizer.ggml.add_eos_token", isinstance(codec, Subwords))
        self._end = [tokenizer.eos] if adds_end and tokenizer.eos is not None else []

    def texts(self, texts: Sequence[str], truncate: bool = False, first: int = 1) -> list[Framed]:
        start, end, framed = self._start, self._end, []
        room = self._room(len(start) + len(end))
        for number, tokens in enumerate(self._encode(texts), first):
            if len(tokens) > room:
                self._require(truncate, f"Text {number}", len(tokens) - room)
                del tokens[room:]
            if not (tokens := start + tokens + end):
                raise VkinferError(f"Text {number} is empty, and this model has no token that could stand for it.")
            framed.append(Framed(tokens, len(tokens)))
        return framed

    def pairs(self, query: str, documents: Sequence[str], truncate: bool = False, first: int = 1) -> list[Framed]:
        """The query with each document. Truncation takes from the end of whichever is longer."""
        if self._template:
            return [self._filled(query, text, truncate, number) for number, text in enumerate(documents, first)]
        between = self._end if self._is_word_piece else 2 * self._end  # RoBERTa's
        room, framed = self._room(len(self._start + between + self._end)), []
        asked, *answers = self._encode([query, *documents])
        for number, answer in enumerate(answers, first):
            if (excess := len(asked) + len(answer) - room) > 0:
                self._require(truncate, f"With the query, document {number}", excess)
            kept = min(len(asked), max(room - len(answer), (room + (len(asked) > len(answer))) // 2))
            head = self._start + asked[:kept] + between
            tokens = head + answer[: room - kept] + self._end
            framed.append(Framed(tokens, len(head) if self._is_word_piece else len(tokens)))
        return framed

    def _filled(self, query: str, document: str, truncate: bool, number: int) -> Framed:
        """The prompt of a decoder that reranks. What follows the document asks for the verdict, so it always stays."""
        matches = list(_PLACEHOLDERS.finditer(self._template))
        if {match[1] for match in matches} != {"query", "document"}:
            raise malformed("its template for reranking lacks {query} or {document}")
        last = matches[-1]
        values = {"query": _checked(query), "document": _checked(document)}
        body = _PLACEHOLDERS.sub(lambda match: values[match[1]], self._template[: last.end()])
        tokens, ending = self._encode([body, self._template[last.end() :]])
        room = self._room(len(self._start + ending))
        if len(tokens) > room:
            self._require(truncate, f"With the query, document {number}", len(tokens) - room)
        tokens = self._start + tokens[:room] + ending
        return Framed(tokens, len(tokens))

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer, joined = self._tokenizer, "\0".join(map(_checked, texts))
        if isinstance(tokenizer.codec, Subwords) and tokenizer.codec.is_plain(joined):
            return tokenizer.codec.encode_many(texts)
        texts = [unicodedata.normalize("NFC", text) for text in texts] if self._composes else texts
        return [tokenizer.encode(text, special=True) for text in texts]

    def _room(self, special: int) -> int:
        if self._limit <= special:
            raise VkinferError(f"The model's own {special} tokens fill the context of {self._limit}. Raise --ctx.")
        return self._limit - special

    def _require(self, truncate: bool, subject: str, excess: int) -> None:
        if not truncate:
            raise PromptTooLong(
                f"{subject} has {self._limit + excess} tokens, but the model takes {self._limit}. "
                "Shorten it, or ask for truncation."
            )


def _checked(text: str) -> str:
    if not isinstance(text, str):
        raise VkinferError(f"Each text must be a string, not a value of type {type(text).__name__}.")
    return text
