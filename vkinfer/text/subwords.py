"""The vocabularies of encoders, WordPiece and Unigram, which the `tokenizers` library runs on all the CPU's cores.

WordPiece: https://arxiv.org/abs/1609.08144. Unigram: https://arxiv.org/abs/1804.10959.
"""

import base64
import json
import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.text.bpe import Codec
from vkinfer.text.vocabulary import Kind, Vocabulary, malformed

Json = dict[str, Any]


class Subwords(Codec):
    """A codec that describes itself as a tokenizer.json would. In GGUF, ▁ marks the tokens that begin a word."""

    add_bos = adds_space = True

    def __init__(self, metadata: Metadata, vocabulary: Vocabulary) -> None:
        self._metadata, self.vocabulary = metadata, vocabulary

    def encode(self, text: str) -> list[int]:
        return self.encode_many([text])[0]

    def encode_many(self, texts: Sequence[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._compiled.encode_batch(texts, add_special_tokens=False)]

    def is_plain(self, text: str) -> bool:
        """Whether `encode` is all that a text needs: it is valid Unicode, and spells no special token."""
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
        return not any(spelling in text for spelling in self.vocabulary.specials)

    def decode(self, token: int) -> bytes:
        return self.vocabulary.tokens[token].replace("▁", " ").encode()

    def restore(self, decoded: str) -> str:
        return decoded.removeprefix(" ")

    @abstractmethod
    def _definition(self) -> Json:
        """The normalizer, the pre-tokenizer and the model."""

    def _plain_tokens(self) -> list[str]:
        """Each token's spelling. Those that plain text must not produce get one with a space, which no word has."""
        tokens, kinds = self.vocabulary.tokens, self.vocabulary.kinds
        seen: dict[str, int] = {}
        return [
            text if text and kinds[token] == Kind.NORMAL and seen.setdefault(text, token) == token else f" {token}"
            for token, text in enumerate(tokens)
        ]

    def _role(self, spelling: str, *keys: str) -> int:
        """The token with this spelling, or else the one that a key names."""
        tokens = self.vocabulary.tokens
        if spelling in tokens:
            return tokens.index(spelling)
        for key in keys:
            if 0 <= (token := self._metadata.integer(f"tokenizer.ggml.{key}_token_id", -1)) < len(tokens):
                return token
        raise malformed(f"it has no {spelling} token")

    @cached_property
    def _compiled(self) -> Any:
        definition = json.dumps({"version": "1.0", "added_tokens": [], **self._definition()})
        try:
            from tokenizers import Tokenizer

            return Tokenizer.from_str(definition).compile()
        except (ImportError, AttributeError):
            raise VkinferError("This model needs the tokenizers library. Run: pip install 'tokenizers>=1'") from None
        except ValueError as error:
            raise malformed(str(error)[:200]) from None


class WordPiece(Subwords):
    """BERT's: a word is cut into the longest tokens that match, from the left."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata, Vocabulary(metadata))
        self.first, self.separator = self._role("[CLS]", "cls", "bos"), self._role("[SEP]", "seperator", "eos")
        self._unknown = self._role("[UNK]", "unknown")

    def _definition(self) -> Json:
        words = [text[1:] if text[0] == "▁" else f"##{text}" for text in self._plain_tokens()]
        # Older files don't say whether the model is cased, but then its vocabulary has capitals.
        has_capitals = any(re.fullmatch("[A-Z]", word) for word in words)
        lowercase = self._metadata.flag("tokenizer.ggml.normalizer.lowercase", not has_capitals)
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": self._metadata.flag("tokenizer.ggml.normalizer.split_chinese", True),
            "strip_accents": self._metadata.flag("tokenizer.ggml.normalizer.strip_accents", lowercase),
            "lowercase": lowercase,
        }
        model = {
            "type": "WordPiece",
            "unk_token": words[self._unknown],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word or f" {token}": token for token, word in enumerate(words)},
        }
        return {"normalizer": normalizer, "pre_tokenizer": {"type": "BertPreTokenizer"}, "model": model}


class Unigram(Subwords):
    """SentencePiece's other algorithm, as in XLM-RoBERTa: a word is cut into the tokens whose scores sum highest."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__(metadata, Vocabulary(metadata, default_bos=0, default_eos=2))
        self.adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        self._unknown = self._role("<unk>", "unknown")

    def _definition(self) -> Json:
        metadata, vocabulary = self._metadata, self.vocabulary
        scores = vocabulary.per_token(metadata, "tokenizer.ggml.scores", 0)
        scores[np.array(vocabulary.kinds) != Kind.NORMAL] = 0  # the lowest sets the price of an unknown character
        table = metadata.array("tokenizer.ggml.precompiled_charsmap", np.zeros(0, np.uint8)).astype(np.uint8).tobytes()
        normalizer = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}
        scheme = "always" if self.adds_space else "never"
        splitter: Json = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}
        if metadata.flag("tokenizer.ggml.remove_extra_whitespaces", True) and self.adds_space:
            splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, splitter]}
        pieces = list(zip(self._plain_tokens(), scores.tolist(), strict=True))
        model = {"type": "Unigram", "unk_id": self._unknown, "vocab": pieces, "byte_fallback": False}
        return {"normalizer": normalizer if table else None, "pre_tokenizer": splitter, "model": model}
