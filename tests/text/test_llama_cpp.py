"""The same ids as llama.cpp: its published vectors, and `llama-tokenize` where that is on the PATH."""

import json
import random
import shutil
import subprocess
from itertools import pairwise

import pytest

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


def mixed_text(extra=(), length=4000):
    return "".join(random.Random(0).choices([*FRAGMENTS, *extra], k=length))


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


@pytest.mark.filterwarnings("ignore:The text has bytes")
@pytest.mark.parametrize("name", PUBLIC)
def test_special_tokens_in_real_vocabularies(name):
    tokenizer = public_tokenizer(name)
    specials = list(tokenizer.vocabulary.specials)
    text = mixed_text(specials[:20] + specials[-20:])
    assert tokenizer.encode(text) == llama_tokenize(public_file(name), text, "--no-bos", "--no-parse-special")
    assert tokenizer.encode_prompt(text) == llama_tokenize(public_file(name), text)


@pytest.mark.parametrize("name", [name for pre in PRE_TOKENIZERS for name in pre.names])
def test_pre_tokenizer(name, tmp_path):
    # Any two neighbouring bytes can merge here, so a word that ends in the wrong place shows in the ids. "hello" is
    # a token that no merge leads to, which shows whether whole words skip the merges.
    text = mixed_text()
    merges = sorted({f"{left} {right}" for left, right in pairwise(spell(text))})
    random.Random(0).shuffle(merges)
    keys = byte_level(merges, words=["hello"], controls=["<s>"], pre=name)
    keys["bos_token_id"] = keys["eos_token_id"] = len(keys["tokens"]) - 1
    path = write_vocabulary(tmp_path / "vocabulary.gguf", keys)
    assert tokenizer_of(keys).encode_prompt(text) == llama_tokenize(path, text)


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
