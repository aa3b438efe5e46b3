"""Text to token ids and back, from the vocabulary in a GGUF file."""

import re
import string
from collections.abc import Iterable
from itertools import groupby
from numbers import Integral

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.bpe import ByteLevel, Codec, Gemma4, SentencePiece
from vkinfer.text.pretokenizers import choose_pre_tokenizer
from vkinfer.text.subwords import Unigram, WordPiece
from vkinfer.text.vocabulary import Kind


class Tokenizer:
    """Turns text into a model's token ids and back. It gives the same ids as llama.cpp."""

    size: int
    bos: int | None
    eos: int | None
    add_bos: bool  # whether the model wants a prompt to begin with BOS
    stop_tokens: frozenset[int]  # the tokens that end a reply
    suppressed: tuple[int, ...]  # the tokens that must never be sampled, in order

    def __init__(self, metadata: Metadata) -> None:
        self.codec = _choose_codec(metadata)
        self.vocabulary = vocabulary = self.codec.vocabulary
        self.size = len(vocabulary.tokens)
        self.bos, self.eos, self.stop_tokens = vocabulary.bos, vocabulary.eos, vocabulary.stops
        self.suppressed = vocabulary.suppressed
        wants_bos = self.codec.needs_bos or metadata.flag("tokenizer.ggml.add_bos_token", self.codec.add_bos)
        self.add_bos = self.bos is not None and wants_bos

        # Phi-3's tags swallow the whitespace after them. GGUF has no key for that, so the model's name must tell.
        is_phi3 = re.search("phi-?3", metadata.string("general.name", ""), re.IGNORECASE)
        self._swallowing = vocabulary.specials.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of a text, with no BOS added. The spelling of a control token stays text unless `special` is set."""
        return self._encode(text, special, stand_ins={})

    def encode_prompt(self, text: str, stand_ins: dict[int, str] | None = None) -> list[int]:
        """The ids of a whole prompt: control tokens are parsed, and BOS comes first, once, if the model wants it.

        `stand_ins` is a `str.translate` table that applies after special tokens were found, and so can't form one.
        """
        ids = self._encode(text, True, stand_ins or {})
        if self.add_bos and self.bos is not None:
            while ids[:1] == [self.bos]:
                del ids[0]
            ids.insert(0, self.bos)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out. Bytes that aren't UTF-8 become U+FFFD."""
        if not isinstance(ids, Iterable):
            raise VkinferError(f"Token ids must be a sequence of whole numbers, not {ids!r}.")
        texts = []
        for is_special, run in groupby(ids, self._is_special):
            text = b"".join(map(self.token_bytes, run)).decode(errors="replace")
            texts.append(text if is_special else self.codec.restore(text))
        return "".join(texts)

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be part of a character. A control token gives its spelling."""
        if self._is_special(token):
            return self.vocabulary.tokens[token].encode()
        return b"" if self.vocabulary.kinds[token] == Kind.UNUSED else self.codec.decode(token)

    def _is_special(self, token: int) -> bool:
        if not (isinstance(token, int | Integral) and 0 <= token < self.size):
            raise VkinferError(f"Token id {token!r} is out of range: this model's ids go from 0 to {self.size - 1}.")
        return token in self.vocabulary.controls or self.vocabulary.kinds[token] == Kind.USER_DEFINED

    def _encode(self, text: str, controls: bool, stand_ins: dict[int, str]) -> list[int]:
        if not isinstance(text, str):
            raise VkinferError(f"The text must be a string, not a value of type {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise VkinferError(
                f"The text is not valid Unicode: it has the lone surrogate {text[error.start]!a}. Pass it as UTF-8."
            ) from None
        ids = []
        for part in self._split(text, controls):
            ids += [part] if isinstance(part, int) else self.codec.encode(part.translate(stand_ins))
        return ids

    def _split(self, text: str, controls: bool) -> list[str | int]:
        """The special tokens in a text, and the stretches of plain text between them."""
        parts: list[str | int] = [text] if text else []
        for spelling, token in self.vocabulary.specials.items():
            if spelling in text and (controls or token not in self.vocabulary.controls):
                parts = [piece for part in parts for piece in self._cut(part, spelling, token)]
        return parts

    def _cut(self, part: str | int, spelling: str, token: int) -> list[str | int]:
        if isinstance(part, int):
            return [part]
        first, *others = part.split(spelling)
        pieces: list[str | int] = [first]
        for other in others:
            pieces += [token, other.lstrip(string.whitespace) if spelling in self._swallowing else other]
        return [piece for piece in pieces if piece != ""]


def _choose_codec(metadata: Metadata) -> Codec:
    model = metadata.string("tokenizer.ggml.model")
    if model == "llama":
        return SentencePiece(metadata)
    if model == "gemma4":
        return Gemma4(metadata)
    if model == "gpt2":
        return ByteLevel(metadata, choose_pre_tokenizer(metadata))
    if model == "bert":
        return WordPiece(metadata)
    if model == "t5":
        return Unigram(metadata)
    raise VkinferError(
        f"The tokenizer {model[:80]!r} is not supported. "
        "Use a model whose vocabulary is SentencePiece ('llama'), byte-level BPE ('gpt2'), Gemma 4's ('gemma4'), "
        "WordPiece ('bert') or Unigram ('t5')."
    )
