"""How a byte-level vocabulary cuts text into the words that no token crosses.

A GGUF file holds only its pre-tokenizer's name. The patterns are the ones that llama.cpp gives that name, so that
both engines feed a model the same ids. `gpt-4o`, `tekken` and `kimi-k2` have their models' own, which llama.cpp
approximates.
"""

import os
from dataclasses import dataclass

from vkinfer.errors import VkinferError
from vkinfer.files.metadata import Metadata


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]  # the usual name, then its aliases
    patterns: tuple[str, ...]  # each cuts the pieces that the one before left, at both ends of every match
    whole_words: bool = False  # a word that is itself a token skips the merges
    add_bos: bool = False  # for files without `add_bos_token`

    def split(self, text: str) -> list[str]:
        import regex  # `re` has no Unicode categories

        words = [text]
        for pattern in self.patterns:
            cut = regex.compile(f"({pattern})", regex.VERSION1).split
            words = [piece for word in words for piece in cut(word) if piece]
        return words


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # a word takes the space or sign before it
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"  # a run of spaces leaves its last one to the next word
_GPT2 = r"'(?:[stmd]|[rv]e|ll)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _gpt4(digits: str, letters: str = r"\p{L}", after_signs: str = r"[\r\n]*") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+{after_signs}|{_SPACES}"


def _camel_case(digits: str, suffix: str = "", after_signs: str = r"[\r\n/]*", apart: str = "") -> str:
    """What has no case counts as both upper and lower case, unless it is `apart`."""
    upper, lower = rf"[\p{{L}}\p{{M}}--[\p{{Ll}}{apart}]]", rf"[\p{{L}}\p{{M}}--[\p{{Lu}}\p{{Lt}}{apart}]]"
    word = rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{word}|{digits}| ?[^\s\p{{L}}\p{{N}}]+{after_signs}|{_SPACES}"


_DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff--\s]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # Letters that have a case, less some scripts and the mathematical alphabets.
    r"\s?[\p{Lu}\p{Ll}\p{Lt}\u0295--[\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    r"\U00010570-\U000105bf\U00010d50-\U00010d8f\U00016e40-\U0001dfff]]+",
    r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+",
    r"(?<!\s)\s+\Z",
    _DEEPSEEK_ASIAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[[:punct:]&&[!-~]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_KIMI = r"\p{Han}+|" + _camel_case(r"\p{N}{1,3}", f"(?:{_CONTRACTION})?", r"[\r\n]*", apart=r"\p{Han}")

PRE_TOKENIZERS = (
    PreTokenizer(("default",), (r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    PreTokenizer(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"),
        (_gpt4(r"\p{N}{1,3}"),),
        whole_words=True,
        add_bos=True,
    ),
    PreTokenizer(("dbrx", "smaug-bpe", "chatglm-bpe"), (_gpt4(r"\p{N}{1,3}"),)),
    PreTokenizer(("glm4", "glm5"), (_gpt4(r"\p{N}{1,3}"),), whole_words=True),
    PreTokenizer(("minicpm5",), (r"\p{N}{1,3}", _gpt4(r"\p{N}+")), whole_words=True),
    PreTokenizer(("seed-coder",), (_gpt4(r"\p{N}", after_signs=""),)),
    PreTokenizer(
        ("qwen2", "deepseek-r1-qwen", "stablelm2", "megrez", "hunyuan", "kormo", "solar-open", "grok-2"),
        (_gpt4(r"\p{N}"),),
    ),
    PreTokenizer(("qwen35",), (_gpt4(r"\p{N}", letters=r"\p{L}\p{M}"),)),
    PreTokenizer(("gpt-4o", "llama4", "kanana2", "minimax-m2"), (_camel_case(r"\p{N}{1,3}", f"(?:{_CONTRACTION})?"),)),
    PreTokenizer(("tekken", "pixtral"), (_camel_case(r"\p{N}"),), whole_words=True, add_bos=True),
    PreTokenizer(("kimi-k2",), (_KIMI,), whole_words=True),
    PreTokenizer(
        ("gpt-2", "mpt", "phi-2", "olmo", "jais", "gigachat", "mellum", "exaone4", "trillion", "a.x-4.0"), (_GPT2,)
    ),
    PreTokenizer(
        ("starcoder", "smollm", "mellum2", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
        (r"\p{N}", _GPT2),
    ),
    PreTokenizer(("falcon",), (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    PreTokenizer(("deepseek-llm",), _DEEPSEEK_LLM),
    PreTokenizer(("deepseek-coder",), (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_ASIAN, r"\p{N}")),
    PreTokenizer(("deepseek-v3", "hunyuan-dense", "joyai-llm"), _DEEPSEEK_V3),
)


# Well-known vocabularies, by the number of their merges and the first three.
_BY_MERGES: dict[tuple[int | str, ...], str] = {
    (280147, "Ġ Ġ", "Ġ ĠĠĠ", "ĠĠ ĠĠ"): "llama-bpe",
    (151387, "Ġ Ġ", "ĠĠ ĠĠ", "i n"): "qwen2",
    (50000, "Ġ t", "Ġ a", "h e"): "gpt-2",
    (50009, "Ġ Ġ", "Ġ t", "Ġ a"): "mpt",
    (48872, "Ġ Ġ", "ĠĠ ĠĠ", "ĠĠĠĠ ĠĠĠĠ"): "starcoder",
    (48900, "Ġ t", "Ġ a", "i n"): "smollm",
    (64784, "Ġ t", "Ġ a", "i n"): "falcon",
    (99757, "Ġ Ġ", "Ġ t", "Ġ a"): "deepseek-llm",
    (31757, "Ġ Ġ", "Ġ t", "Ġ a"): "deepseek-coder",
}
_BY_NAME = {name: pre for pre in PRE_TOKENIZERS for name in pre.names}


def choose_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    """The one that the file names. Files from before the names existed are known by their merges, or else refused.

    `VKINFER_PRE_TOKENIZER` stands in only where the file doesn't say, since it may have been set for another model.
    """
    name = metadata.string("tokenizer.ggml.pre", "")
    if name == "default" or name not in _BY_NAME:
        name = os.environ.get("VKINFER_PRE_TOKENIZER") or name
    if not name:
        merges = metadata.strings("tokenizer.ggml.merges", [])
        name = _BY_MERGES.get((len(merges), *merges[:3]), "")
    if name in _BY_NAME:
        return _BY_NAME[name]
    cause = (
        f"The pre-tokenizer {name[:80]!r} is not supported"
        if name
        else "The model doesn't name its pre-tokenizer, and a wrong one would make its replies worse"
    )
    choices = ", ".join(pre.names[0] for pre in PRE_TOKENIZERS)
    raise VkinferError(f"{cause}. Use a newer or another file, or set VKINFER_PRE_TOKENIZER to one of {choices}.")
