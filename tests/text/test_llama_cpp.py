"""The same ids as llama.cpp: its published vectors, and `llama-tokenize` where that is on the PATH."""

import json
import random
import shutil
import subprocess
from functools import cache
from itertools import pairwise

import pytest
import regex
import tokenizers

from tests.shared import shared_file
from tests.text.vocabularies import (
    PUBLIC,
    byte_level,
    gemma4,
    public_file,
    public_tokenizer,
    sentence_piece,
    spell,
    tokenizer_of,
    write_vocabulary,
)
from vkinfer.files.gguf import read_gguf
from vkinfer.text.pretokenizers import PRE_TOKENIZERS
from vkinfer.text.tokenizer import Tokenizer

# Something from each class of character that a pre-tokenizer tells apart.
FRAGMENTS = [
    *("hello", " world", "HTTP", "camelCase", "I", "a", "'s", "'S", "'ll", "'Re", "'t", "'"),
    *("1", "23", "4567", "²", "٣", "Ⅷ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\x0b", "\x1c"),
    *("\xa0", "\x85", "\u2003", "\u3000", "\u200d", *'!"#$%&()*+,-./:;<=>?@[\\]^_`{|}~', "…", "。", "！", "“", "€"),
    *("é", "É", "e\u0301", "ß", "ǅ", "ʰ", "Привет", "ΑΒγ", "հայ", "ქარ", "𝐀", "שלום", "हिन्दी", "ไทย"),
    *("中文", "ひらがな", "カタ", "한국", "🦙", "👍🏽"),
]


CASED = {name for pre in PRE_TOKENIZERS if pre.names[0] in ("gpt-4o", "tekken") for name in pre.names}

# A build of llama.cpp that is known to treat these names as their models do. Build 9222 doesn't.
MENDED_BY = dict.fromkeys(["glm4", "glm5", "minicpm5", "mellum2", "deepseek-v3", "hunyuan-dense", "joyai-llm"], 11669)
SAME_AS = {"pixtral": "tekken"}  # build 11669 still takes it for llama-bpe

# From the models' tokenizer.json.
_ENDINGS, _SPACES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"
_NOT_HAN = r"[^\p{Han}]"
OWN_PATTERNS = {
    "gpt-4o": [rf"{_WORD}{_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "pixtral": [rf"{_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"],
    "kimi-k2": [
        rf"\p{{Han}}+|{_WORD.replace('{M}]', '{M}&&' + _NOT_HAN + ']')}{_ENDINGS}?"
        rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
    ],
    "minicpm5": [r"\p{N}{1,3}", rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}+|{_SIGNS}[\r\n]*|{_SPACES}"],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥\u3040-ゟ゠-ヿ]+",
        rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
        rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
    ],
}


def mixed_text(extra=(), length=4000):
    return "".join(random.Random(0).choices([*FRAGMENTS, *extra], k=length))


def neighbours(text):
    """Merges for any two neighbouring bytes, so that a word that ends in the wrong place shows in the ids."""
    merges = sorted({f"{left} {right}" for left, right in pairwise(spell(text))})
    random.Random(0).shuffle(merges)
    return merges


@cache
def llama_build():
    program = shutil.which("llama-tokenize") or pytest.skip("llama-tokenize is not on the PATH")
    version = subprocess.run([program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return int(found[1]) if (found := regex.search(r"build (\d+)", version.stdout)) else 0  # older ones lack the flag


def llama_tokenize(path, text, *flags):
    program = shutil.which("llama-tokenize") or pytest.skip("llama-tokenize is not on the PATH")
    command = [program, "--model", path, "--stdin", "--ids", "--no-escape", "--log-disable", *flags]
    return json.loads(subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout)


@pytest.mark.parametrize("name", PUBLIC)
def test_published_vectors(name):
    tokenizer = public_tokenizer(name)
    texts = public_file(name, ".inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = public_file(name, ".out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = [int(token) for token in line.split()]
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", PUBLIC)
def test_special_tokens_in_real_vocabularies(name):
    tokenizer = public_tokenizer(name)
    specials = list(tokenizer.vocabulary.specials)
    text = mixed_text(specials[:20] + specials[-20:])
    if name == "falcon":  # it has no token for these, and llama.cpp leaves them out
        text = text.replace("\x0b", "").replace("\x1c", "")
    assert tokenizer.encode(text) == llama_tokenize(public_file(name), text, "--no-bos", "--no-parse-special")
    assert tokenizer.encode_prompt(text) == llama_tokenize(public_file(name), text)


@pytest.mark.parametrize("name", [name for pre in PRE_TOKENIZERS for name in pre.names if name != "kimi-k2"])
def test_pre_tokenizer(name, tmp_path):
    """llama.cpp's own splitter for Kimi departs from the model's pattern, which the next test has."""
    if llama_build() < MENDED_BY.get(name, 0):
        pytest.skip(f"this llama.cpp predates the present {name}")
    # "hello" is a token that no merge leads to, which shows whether whole words skip the merges.
    text = mixed_text()
    if name in CASED:  # llama.cpp knows the case of ASCII letters only, and may end a word at a combining mark
        text = regex.sub(r"[\p{M}\p{Lu}\p{Ll}\p{Lt}--[A-Za-z]]", "", text, flags=regex.VERSION1)
    keys = byte_level(neighbours(text), words=["hello"], controls=["<s>"], pre=name)
    keys["bos_token_id"] = keys["eos_token_id"] = len(keys["tokens"]) - 1
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys | {"pre": SAME_AS.get(name, name)})
    assert tokenizer_of(keys).encode_prompt(text) == llama_tokenize(path, text)


@pytest.mark.parametrize("name", OWN_PATTERNS)
def test_words_end_where_the_models_own_tokenizer_ends_them(name, tmp_path):
    text = mixed_text()
    merges = neighbours(text)
    keys = byte_level(merges, pre=name, add_bos_token=False)
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in OWN_PATTERNS[name]]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(keys["tokens"])}, "merges": merges},
    }
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert tokenizer_of(keys).encode(text) == list(tokenizers.Tokenizer.from_file(str(path)).compile().encode(text).ids)


@pytest.mark.parametrize("add_space_prefix", [True, False])
@pytest.mark.parametrize("tied_scores", [True, False])
def test_sentence_piece_tokens_that_span_words(add_space_prefix, tied_scores, tmp_path):
    pieces = ["aa", "a▁", "▁▁", "a▁b", "▁b", "ab", "ba", "▁ab", "▁▁▁", "bab", "a", "b", "▁"]
    keys = sentence_piece(pieces, ["<c>"], ["<u>", "b<"], add_space_prefix=add_space_prefix)
    keys["scores"] *= not tied_scores
    text = "".join(random.Random(0).choices(["a", "a", "b", "b", " ", " ", "é", "\n", "<c>", "<u>"], k=3000))
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    assert tokenizer_of(keys).encode_prompt(text) == llama_tokenize(path, text)


@pytest.mark.parametrize(
    "keys", [{}, {"add_bos_token": False, "add_space_prefix": True}], ids=["usual", "ignored keys"]
)
def test_gemma4(keys, tmp_path):
    # Merges cross spaces, and "a\n" would cross a newline. No merge leads to three newlines or to "hello".
    merges = ["a b", "▁ a", "▁ ▁", "b a", "▁a b", "b ▁", "▁▁ ▁", "> ▁", ">▁ <", "ba b", "中 文", "a \n", "\n \n", "h e"]
    random.Random(0).shuffle(merges)
    keys = gemma4(merges, ["\n\n\n", "hello"], ["<|turn>", "<turn|>"], ["<|channel>"], **keys)
    text = mixed_text([*"aabb  \n" * 12, "> <", "<|turn>", "<turn|>", "<|channel>"])
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    assert tokenizer_of(keys).encode_prompt(text) == llama_tokenize(path, text)
    assert tokenizer_of(keys).encode(text) == llama_tokenize(path, text, "--no-bos", "--no-parse-special")


def test_gemma4_on_a_large_vocabulary(tmp_path):
    # Llama 2's pieces, with every way to join two of them into a third as a merge.
    pieces = dict.fromkeys(public_tokenizer("llama-spm").vocabulary.tokens[259:])
    cuts = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    keys = gemma4([f"{left} {right}" for left, right in cuts if left in pieces and right in pieces], pieces)
    text = public_file("llama-spm", ".inp").read_text("utf-8") + mixed_text()
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    assert tokenizer_of(keys).encode_prompt(text) == llama_tokenize(path, text)


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3"])
def test_tiny_models(name):
    path = shared_file(f"architectures/{name}.gguf")
    text = mixed_text(["<s>", "</s>", "<|endoftext|>"], length=1000)
    assert Tokenizer(read_gguf(path).metadata).encode_prompt(text) == llama_tokenize(path, text)
