"""Vocabularies for the tests: small ones made here, and llama.cpp's public ones."""

from functools import cache

import gguf
import numpy as np
from gguf import TokenType

from tests.shared import shared_file
from vkinfer.files.gguf import read_gguf
from vkinfer.files.metadata import Metadata
from vkinfer.text.tokenizer import Tokenizer

ALPHABET = gguf.vocab.bytes_to_unicode()


def spell(text):
    """A text in the alphabet of byte-level vocabularies."""
    return "".join(ALPHABET[byte] for byte in text.encode())


def byte_level(merges=("h e", "l l", "he ll"), words=(), controls=(), user_defined=(), **keys):
    """The `tokenizer.ggml` keys of a vocabulary whose first 256 tokens are the bytes, in order."""
    normal = [*(ALPHABET[byte] for byte in range(256)), *(merge.replace(" ", "") for merge in merges), *words]
    kinds = [TokenType.NORMAL] * len(normal)
    kinds += [TokenType.CONTROL] * len(controls) + [TokenType.USER_DEFINED] * len(user_defined)
    tokens = [*normal, *controls, *user_defined]
    return {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": tokens,
        "token_type": np.array(kinds),
        "merges": [*merges],
    } | keys


def sentence_piece(pieces=("▁", "▁a", "▁b"), controls=(), user_defined=(), **keys):
    """The `tokenizer.ggml` keys of a vocabulary laid out like Llama 2's. Earlier pieces score higher."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *controls, *user_defined]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL] + [TokenType.BYTE] * 256
    kinds += [TokenType.NORMAL] * len(pieces) + [TokenType.CONTROL] * len(controls)
    kinds += [TokenType.USER_DEFINED] * len(user_defined)
    scores = -np.arange(len(tokens), dtype=np.float32)
    return {"model": "llama", "tokens": tokens, "token_type": np.array(kinds), "scores": scores} | keys


def gemma4(merges=("▁ a", "h e", "\n \n"), words=(), controls=(), user_defined=(), **keys):
    """The `tokenizer.ggml` keys of a vocabulary like Gemma 4's, in which other characters are spelled in bytes."""
    pieces = dict.fromkeys([*"".join(merges).replace(" ", ""), *(merge.replace(" ", "") for merge in merges), *words])
    own = {"model": "gemma4", "merges": [*merges], "bos_token_id": 1, "eos_token_id": 2, "add_space_prefix": False}
    return sentence_piece([*pieces], controls, user_defined) | own | keys


def metadata(keys):
    """A key whose value is None is left out."""
    return Metadata({f"tokenizer.ggml.{key}": value for key, value in keys.items() if value is not None})


def tokenizer_of(keys):
    return Tokenizer(metadata(keys))


def write_vocabulary(path, keys):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in keys.items():
        value = value.tolist() if isinstance(value, np.ndarray) else value
        kind = gguf.GGUFValueType.UINT32 if key.endswith("_id") else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


PUBLIC = ["llama-spm", "phi-3", "gpt-2", "starcoder", "falcon", "mpt", "deepseek-coder"]


def public_file(name, suffix=""):
    return shared_file(f"tokenizers/ggml-vocab-{name}.gguf{suffix}")


@cache
def public_tokenizer(name):
    return Tokenizer(read_gguf(public_file(name)).metadata)
