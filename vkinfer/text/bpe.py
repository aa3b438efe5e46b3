"""Byte-pair encoding, in the three forms that GGUF files use: SentencePiece, GPT-2's byte-level BPE and Gemma 4's.

All start from a word's characters and keep joining the best pair of neighbours. They differ in what a word is, which
pair is best, and how tokens spell bytes. The algorithm is written out here because start-up matters more than
throughput: it needs only dictionaries of the file's own strings, which take a fraction of the time that the
`tokenizers` library needs to load them, and `sentencepiece` loads nothing but its own protobuf files.
"""

import heapq
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.pretokenizers import PreTokenizer
from vkinfer.text.vocabulary import Kind, Vocabulary, malformed

_MOST_KNOWN_WORDS, _LONGEST_KNOWN_WORD = 50_000, 32  # about 10 MB


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours until no pair has a rank. The lowest rank goes first, and the leftmost pair among equals."""
    # A symbol sits at the index of its first character, and leaves "" behind when its left neighbour absorbs it.
    symbols = list(word)
    previous = list(range(-1, len(word)))
    queue: list[tuple[float, int, str, str]] = []

    def offer(start: int) -> None:
        following = start + len(symbols[start])
        if start >= 0 and following < len(word):
            left, right = symbols[start], symbols[following]
            if (priority := rank(left, right)) is not None:
                heapq.heappush(queue, (priority, start, left, right))

    for start in range(len(word)):
        offer(start)
    while queue:
        _, start, left, right = heapq.heappop(queue)
        following = start + len(left)
        if symbols[start] == left and symbols[following] == right:  # neither has merged since the offer
            symbols[start], symbols[following] = left + right, ""
            previous[following + len(right)] = start
            offer(previous[start])
            offer(start)
    return [symbol for symbol in symbols if symbol]


class MergeList:
    """The pairs that a file lets merge, best first."""

    def __init__(self, metadata: Metadata) -> None:
        if "tokenizer.ggml.merges" not in metadata:
            raise malformed("it has no list of merges")
        self._metadata = metadata

    def rank(self, left: str, right: str) -> int | None:
        return self._ranks.get(f"{left} {right}")

    @cached_property
    def _ranks(self) -> dict[str, int]:
        merges = self._metadata.strings("tokenizer.ggml.merges")
        # Backwards, so that a merge that is listed twice keeps its first place.
        return dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))


class Codec(ABC):
    """Turns plain text into tokens and a token into bytes. Finding special tokens is the `Tokenizer`'s job."""

    vocabulary: Vocabulary
    add_bos: bool  # for files without `add_bos_token`
    needs_bos = False  # whatever the file says
    adds_space = False  # whether `encode` puts a space before its text

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The tokens of a text that has no special ones."""

    def restore(self, decoded: str) -> str:
        """The text that `encode` was given, from the decoded bytes of its tokens."""
        return decoded

    @abstractmethod
    def decode(self, token: int) -> bytes:
        """The bytes of a token that is not special."""


class Bpe(Codec):
    """What the three forms share: a text is cut into words, and each word's symbols are merged."""

    def encode(self, text: str) -> list[int]:
        words, known = self._words(text), self._known_words
        tokens = {word: known.get(word) or self._encode_word(word) for word in set(words)}
        if len(known) > _MOST_KNOWN_WORDS:
            known.clear()
        known.update((word, ids) for word, ids in tokens.items() if len(word) <= _LONGEST_KNOWN_WORD)
        return [token for word in words for token in tokens[word]]

    @cached_property
    def _known_words(self) -> dict[str, list[int]]:
        """The tokens of words that earlier texts had, which most words of a later one are."""
        return {}

    @abstractmethod
    def _words(self, text: str) -> list[str]:
        """The text in the vocabulary's spelling, cut where no token can cross."""

    @abstractmethod
    def _symbols(self, word: str) -> list[str]:
        """A word after merging."""

    @abstractmethod
    def _single_bytes(self, symbol: str) -> list[str]:
        """How the vocabulary would spell each byte of a symbol."""

    @abstractmethod
    def _byte(self, spelling: str) -> int:
        """The byte that `_single_bytes` spells so."""

    def _encode_word(self, word: str) -> list[int]:
        ids = self.vocabulary.ids
        pieces = []
        for symbol in self._symbols(word):
            pieces += [symbol] if symbol in ids else self._single_bytes(symbol)
        if missing := [piece for piece in pieces if piece not in ids]:
            raise VkinferError(
                f"The text has the byte 0x{self._byte(missing[0]):02X}, for which this model has no token. "
                "Remove the character that it belongs to, or use another model."
            )
        return [ids[piece] for piece in pieces]


class SentencePiece(Bpe):
    """Tokens spell text, with ▁ for a space, or one byte as <0x0A>. The pair whose token scores highest is best."""

    add_bos = True

    def __init__(self, metadata: Metadata) -> None:
        self.vocabulary = Vocabulary(metadata, default_bos=1, default_eos=2)
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self._scores: list[float] = self.vocabulary.per_token(metadata, "tokenizer.ggml.scores", 0).tolist()

    def restore(self, decoded: str) -> str:
        text = decoded.replace("▁", " ")  # a vocabulary with no token for a lone space spells ▁ in bytes
        return text.removeprefix(" ") if self.adds_space else text

    def decode(self, token: int) -> bytes:
        text = self.vocabulary.tokens[token]
        if self.vocabulary.kinds[token] != Kind.BYTE:
            return text.replace("▁", " ").encode()
        if not re.fullmatch("<0x[0-9A-Fa-f]{2}>", text):
            raise malformed(f"byte token {token} is spelled {text[:20]!r}")
        return bytes.fromhex(text[3:5])

    def _words(self, text: str) -> list[str]:
        return self._word_start.split((" " * self.adds_space + text).replace(" ", "▁"))

    @cached_property
    def _word_start(self) -> re.Pattern[str]:
        """SentencePiece has no words, but no merge crosses a space unless some token does. Words repeat, so cut."""
        crossing = "\n".join(text for text in self.vocabulary.tokens if "▁" in text[1:])
        before_space = "".join(set(re.findall("(?s)(.)(?=▁)", crossing)))
        return re.compile(f"(?<=[^▁{re.escape(before_space)}])(?=▁)")

    def _symbols(self, word: str) -> list[str]:
        return merge(word, self._rank)

    def _rank(self, left: str, right: str) -> float | None:
        token = self.vocabulary.ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _single_bytes(self, symbol: str) -> list[str]:
        return [f"<0x{byte:02X}>" for byte in symbol.encode()]

    def _byte(self, spelling: str) -> int:
        return int(spelling[3:5], 16)


class Gemma4(SentencePiece):
    """SentencePiece's spelling, with a list of merges in place of scores. No token joins a newline to other text."""

    needs_bos = True

    def __init__(self, metadata: Metadata) -> None:
        self._merges = MergeList(metadata)
        self.vocabulary = Vocabulary(metadata)

    def _words(self, text: str) -> list[str]:
        runs = re.findall(r"\n+|[^\n]+", text.replace(" ", "▁"))
        return [word for run in runs for word in self._word_start.split(run)]

    def _symbols(self, word: str) -> list[str]:
        if word.startswith("\n") and word in self.vocabulary.ids:
            return [word]
        return merge(word, self._merges.rank)


# GPT-2's alphabet: a byte that is visible in Latin-1 stands for itself, and the others take U+0100 onwards.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_LETTERS = [chr(0x100 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(_LETTERS)}


class ByteLevel(Bpe):
    """Tokens spell bytes in GPT-2's alphabet. The pair that comes first in the file's list of merges is best."""

    def __init__(self, metadata: Metadata, pre: PreTokenizer) -> None:
        self._merges = MergeList(metadata)
        self.vocabulary = Vocabulary(metadata)
        self.add_bos = pre.add_bos
        self._pre = pre

    def decode(self, token: int) -> bytes:
        return b"".join([_BYTES.get(letter) or letter.encode() for letter in self.vocabulary.tokens[token]])

    def _words(self, text: str) -> list[str]:
        return ["".join([_LETTERS[byte] for byte in word.encode()]) for word in self._pre.split(text)]

    def _symbols(self, word: str) -> list[str]:
        if self._pre.whole_words and word in self.vocabulary.ids:
            return [word]
        return merge(word, self._merges.rank)

    def _single_bytes(self, symbol: str) -> list[str]:
        return list(symbol)

    def _byte(self, spelling: str) -> int:
        return _LETTERS.index(spelling)
