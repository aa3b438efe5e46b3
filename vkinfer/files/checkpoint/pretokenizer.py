"""GGUF stores how text is split before BPE as a name. This finds the name for a tokenizer.json's definition."""

import re

from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.reader import Json

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# DeepSeek's have long lists of other alphabets' characters, for each of which … stands.
_DEEPSEEK_LLM = r"[\r\n]", r"\s?[A-Za-z…]+", r"\s?[!-/:-~…]+", r"\s+$", "[…]+", "single digits"
_DEEPSEEK_V3 = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_NAMES: dict[tuple[str, ...], str] = {
    ("GPT-2's words",): "gpt-2",
    ("single digits", "GPT-2's words"): "smollm",
    (_LLAMA3,): "llama-bpe",
    (_LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}"),): "qwen2",
    (f"only {_LLAMA3}",): "dbrx",
    (_TEKKEN,): "tekken",
    (_QWEN35,): "qwen35",
    _DEEPSEEK_LLM: "deepseek-llm",
    (r"\p{N}{1,3}", "[…]+", _DEEPSEEK_V3): "deepseek-v3",
}


def pretokenizer_name(definition: Json | None) -> str:
    """The value of `tokenizer.ggml.pre`. A guess would quietly make the model worse, so an unknown one is refused."""
    name = _NAMES.get(tuple(_splits(definition)))
    if name is None:
        raise VkinferError(
            f"The pre-tokenizer in tokenizer.json is none of {', '.join(_NAMES.values())}, so it cannot be converted. "
            "Use a GGUF of the model."
        )
    return name


def refuse_normalizers(definition: Json | None, byte_level: bool) -> None:
    """GGUF has no normalizers. Qwen's NFC may go, since typed text has that form already."""
    match definition:
        case None | {"type": "NFC"}:
            pass
        case {"type": "Sequence", "normalizers": steps}:
            for step in steps:
                refuse_normalizers(step, byte_level)
        case {"type": "Prepend", "prepend": "▁"} | {"pattern": {"String": " "}, "content": "▁"} if not byte_level:
            pass  # how SentencePiece writes spaces
        case _:
            raise VkinferError(
                f"tokenizer.json has a {definition['type']} normalizer, which a GGUF cannot describe, "
                "so it cannot be converted."
            )


def adds_space_prefix(tokenizer: Json) -> bool:
    """Whether a SentencePiece vocabulary in tokenizer.json puts a space before the text, as most do."""
    match tokenizer.get("pre_tokenizer"), tokenizer.get("normalizer"):
        case _, {"normalizers": [{"type": "Prepend"}, *_]}:
            return True
        case (({"prepend_scheme": "never"} | {"type": "Metaspace", "add_prefix_space": False}), _):
            return False
        case None, ({"type": "Replace"} | {"normalizers": [{"type": "Replace"}]}):
            return False
        case _:
            return True


def _splits(definition: Json | None) -> list[str]:
    """Each step that cuts text: its regular expression, or else a description."""
    match definition:
        case {"type": "Sequence", "pretokenizers": steps}:
            return [split for step in steps for split in _splits(step)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [re.sub(r"([^\0-~](-[^\0-~])?)+", "…", pattern).replace("\r", r"\r").replace("\n", r"\n")]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return [f"only {pattern}"]
        case {"type": "Digits", "individual_digits": True}:
            return ["single digits"]
        case {"type": "ByteLevel", "add_prefix_space": False, **options}:
            return ["GPT-2's words"] if options.get("use_regex", True) else []
        case _:
            return ["unknown"]
