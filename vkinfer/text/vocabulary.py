"""The tokens that a GGUF file lists, and the role of each."""

from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata


class Kind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3  # structure, such as <|im_end|>: plain text never produces one
    USER_DEFINED = 4  # added after training, such as <think> or a run of spaces: found verbatim in any text
    UNUSED = 5
    BYTE = 6


# Files often name only the end of a document as their EOS, so the ends of turns are known by their spelling too.
_ENDINGS = frozenset(
    {
        *("<|endoftext|>", "<|im_end|>"),  # GPT-2, ChatML
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
        *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
        *("<|end|>", "<|return|>", "<|call|>"),  # Phi, gpt-oss
        *("<｜end▁of▁sentence｜>", "<EOT>", "<end_of_utterance>"),  # DeepSeek, Code Llama, SmolVLM
        *("<|observation|>", "[EOS]", "[EOT]"),  # GLM, Kimi
        *("<|file_sep|>", "<|repo_name|>", "<|fim_pad|>", "<|file_separator|>"),  # what follows a file: Qwen, CodeGemma
        *("<file_sep>", "<repo_name>", "<fim_pad>"),  # StarCoder
    }
)

# Control tokens whatever the file says: some exporters mark these as ordinary text.
_KNOWN_CONTROLS = _ENDINGS | {
    *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    *("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
}

MAX_SPECIAL_TOKENS = 1 << 16  # each costs a pass over the text; Gemma 3 has about a tenth of this


class Vocabulary:
    """Checked on construction. The tables that only encoding needs are built on first use."""

    def __init__(self, metadata: Metadata, default_bos: int | None = None, default_eos: int | None = None) -> None:
        self.tokens = metadata.strings("tokenizer.ggml.tokens")
        if not self.tokens:
            raise malformed("it has no tokens")
        self.bos = self._named(metadata, "bos", default_bos)
        self.eos = self._named(metadata, "eos", default_eos)
        known = {text: token for token, text in enumerate(self.tokens) if text in _KNOWN_CONTROLS}
        self.stops = self._stops(metadata, known)
        self.suppressed = self._listed(metadata, "tokenizer.ggml.suppress_tokens")

        kinds = self.per_token(metadata, "tokenizer.ggml.token_type", Kind.NORMAL)
        kinds[[*known.values(), *self.stops]] = Kind.CONTROL
        self.kinds: list[float] = kinds.tolist()
        self.controls = frozenset(np.flatnonzero((kinds == Kind.CONTROL) | (kinds == Kind.UNKNOWN)).tolist())
        special = [*self.controls, *np.flatnonzero(kinds == Kind.USER_DEFINED).tolist()]
        if len(special) > MAX_SPECIAL_TOKENS:
            raise malformed(f"it has {len(special):,} special tokens, above the limit of {MAX_SPECIAL_TOKENS:,}")

        # Control and user-defined tokens by spelling, in the order in which a text is searched for them: longest first.
        special.sort(key=lambda token: (-len(self.tokens[token].encode()), token))
        self.specials: dict[str, int] = {self.tokens[token]: token for token in special if self.tokens[token]}

    def difference_from(self, model: "Vocabulary") -> str | None:
        """How it differs from a model's. Each id must mean the same text to both, unless one leaves it unused."""
        for token, (one, other) in enumerate(zip(self.tokens, model.tokens, strict=False)):
            if one != other and Kind.UNUSED not in (self.kinds[token], model.kinds[token]):
                return f"its token {token} is {one!r}, and the model's is {other!r}"
        common = min(len(self.tokens), len(model.tokens))
        if Kind.NORMAL in (*self.kinds[common:], *model.kinds[common:]):
            return f"it has {len(self.tokens):,} tokens, and the model has {len(model.tokens):,}"
        return None

    @cached_property
    def ids(self) -> dict[str, int]:
        """The tokens that plain text can produce, by spelling."""
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for token in self.controls:
            if ids.get(self.tokens[token]) == token:
                del ids[self.tokens[token]]
        return ids

    def per_token(self, metadata: Metadata, key: str, default: float) -> NDArray[Any]:
        """A copy of an optional array that has a number for each token."""
        size = len(self.tokens)
        values = metadata.array(key, np.full(size, default))
        if len(values) < size:
            raise malformed(f"{key!r} has {len(values):,} entries for {size:,} tokens")
        return values[:size].astype(np.float64)

    def _named(self, metadata: Metadata, role: str, default: int | None = None) -> int | None:
        key = f"tokenizer.ggml.{role}_token_id"
        if key not in metadata:
            return default if default is not None and default < len(self.tokens) else None
        token = metadata.integer(key)
        if not 0 <= token < len(self.tokens):
            raise malformed(f"{key!r} is {token}, but it has {len(self.tokens):,} tokens")
        return token

    def _listed(self, metadata: Metadata, key: str) -> tuple[int, ...]:
        """The ids in an optional array, in order. One that no token has, such as the usual filler -1, is left out."""
        ids = metadata.array(key, np.empty(0, int))
        if ids.size and ids.dtype.kind not in "iu":
            raise malformed(f"{key!r} holds something other than token ids")
        return tuple(sorted({token for token in ids.tolist() if 0 <= token < len(self.tokens)}))

    def _stops(self, metadata: Metadata, known: dict[str, int]) -> frozenset[int]:
        spelled = {text: token for text, token in known.items() if text in _ENDINGS}
        if "<|return|>" in spelled:
            spelled.pop("<|end|>", None)  # gpt-oss ends its reasoning with it, and then answers
        if "<|observation|>" in spelled and "<|user|>" in self.tokens:
            spelled["<|user|>"] = self.tokens.index("<|user|>")  # GLM ends a turn by opening the next
        if self.tokens[2:3] == ["</s>"]:
            spelled["</s>"] = 2  # where SentencePiece puts its own end; anywhere else it is an HTML tag
        named = (self.eos, self._named(metadata, "eot"), self._named(metadata, "eom"))
        listed = self._listed(metadata, "tokenizer.ggml.eos_token_ids")
        return frozenset(token for token in (*named, *listed, *spelled.values()) if token is not None)


def malformed(reason: str) -> VkinferError:
    return VkinferError(f"The model's vocabulary is malformed: {reason}. Download or convert the model again.")
