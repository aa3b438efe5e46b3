import json

import pytest
from gguf import TokenType
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

import vkinfer
from tests.files.samples import llama_cpp, sentencepiece_model, write_checkpoint, write_json
from vkinfer.errors import VkinferError
from vkinfer.files.checkpoint.pretokenizer import pretokenizer_name
from vkinfer.files.convert import convert
from vkinfer.files.gguf import read_gguf

PROMPT = "then that other fox jumped over 2013 dogs, naïvely"
LLAMA3_SPLIT = {
    "type": "Split",
    "pattern": {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    },
    "behavior": "Isolated",
    "invert": False,
}


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint")


def converted(folder):
    convert(str(folder), folder.with_suffix(".gguf"), "f16")
    return read_gguf(folder.with_suffix(".gguf"))


def llama_cpp_ids(file):
    return json.loads(llama_cpp("llama-tokenize", "-m", file.path, "--ids", "-p", PROMPT).splitlines()[-1])


def byte_level(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def bos_template(text, id):
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": text, "type_id": 0}}, first],
        "pair": [first, second],
        "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]}},
    }


def write_byte_level_tokenizer(folder, steps, post_processor=None):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [*map(chr, printable), *map(chr, range(256, 324))]
    merges = [["t", "h"], ["th", "e"], ["Ġ", "o"], ["1", "3"], ["0", "1"], ["Ġ", "2"], ["o", "x"]]
    tokens = ["<unk>", "<s>", "</s>", *alphabet, *map("".join, merges)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": tokens[id], **flags} for id in range(3)],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": post_processor,
        "model": {"type": "BPE", "vocab": {text: id for id, text in enumerate(tokens)}, "merges": merges},
    }
    write_json(folder / "tokenizer.json", definition)


@pytest.mark.parametrize(
    ("name", "steps", "post_processor"),
    [
        ("gpt-2", [byte_level(True)], None),
        ("smollm", [{"type": "Digits", "individual_digits": True}, byte_level(True)], None),
        ("dbrx", [LLAMA3_SPLIT | {"behavior": "Removed", "invert": True}, byte_level(False)], None),
        ("llama-bpe", [LLAMA3_SPLIT, byte_level(False)], {"type": "Sequence", "processors": [bos_template("<s>", 1)]}),
    ],
)
def test_byte_level_bpe_gives_llama_cpp_the_ids_of_the_original(folder, name, steps, post_processor):
    write_byte_level_tokenizer(folder, steps, post_processor)
    file = converted(folder)
    assert file.metadata.string("tokenizer.ggml.pre") == name
    original = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    assert llama_cpp_ids(file) == list(original.encode(PROMPT).ids)


def test_an_unknown_pretokenizer_is_refused(folder):
    write_byte_level_tokenizer(folder, [{"type": "Whitespace"}, byte_level(True)])
    with pytest.raises(VkinferError, match=r"pre-tokenizer .* is none of gpt-2"):
        converted(folder)


@pytest.mark.parametrize("source", ["tokenizer.model", "tokenizer.json"])
def test_sentencepiece_gives_llama_cpp_the_ids_of_the_original(folder, source):
    original = SentencePieceProcessor(model_proto=sentencepiece_model())
    if source == "tokenizer.json":
        ids = {original.id_to_piece(id): id for id in range(300)}
        halves = [(text[:cut], text[cut:]) for text in ids for cut in range(1, len(text))]
        merges = [f"{left} {right}" for left, right in halves if left in ids and right in ids]
        model = {"type": "BPE", "byte_fallback": True, "unk_token": "<unk>", "vocab": ids, "merges": merges}
        added = [{"id": id, "content": original.id_to_piece(id), "special": True} for id in range(3)]
        write_json(folder / source, {"model": model, "added_tokens": added, "post_processor": bos_template("<s>", 1)})
        (folder / "tokenizer.model").unlink()
    file = converted(folder)
    types = file.metadata.array("tokenizer.ggml.token_type")
    assert list(types[[0, 1, 3]]) == [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.BYTE]
    assert list(types[299:301]) == [TokenType.NORMAL, TokenType.UNUSED]
    assert llama_cpp_ids(file) == [1, *original.encode(PROMPT)]


def test_added_tokens_and_every_end_token(folder):
    added = {"300": {"content": "<|im_end|>", "special": True}, "301": {"content": "<think>", "special": False}}
    settings = {"added_tokens_decoder": added, "eos_token": {"content": "<|im_end|>"}, "add_bos_token": False}
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 300, 7, 301], "suppress_tokens": [9]})
    metadata = converted(folder).metadata
    assert metadata.array("tokenizer.ggml.eos_token_ids").tolist() == [300, 2, 7, 301]
    assert metadata.array("tokenizer.ggml.suppress_tokens").tolist() == [9]
    assert metadata.strings("tokenizer.ggml.tokens")[300:302] == ["<|im_end|>", "<think>"]
    assert list(metadata.array("tokenizer.ggml.token_type")[300:302]) == [TokenType.CONTROL, TokenType.USER_DEFINED]
    ids = [metadata.integer(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom")]
    assert ids == [1, 300, 2, 7]
    assert not metadata.flag("tokenizer.ggml.add_bos_token")


@pytest.mark.parametrize(
    ("setting", "file"),
    [("«{{ x }}»", None), ([{"name": "default", "template": "«{{ x }}»"}], None), ("outdated", "«{{ x }}»")],
)
def test_the_chat_template_wherever_it_is_kept(folder, setting, file):
    write_json(folder / "tokenizer_config.json", {"chat_template": setting})
    if file:
        (folder / "chat_template.jinja").write_text(file, "utf-8-sig")
    assert converted(folder).metadata.string("tokenizer.chat_template") == "«{{ x }}»"


def test_the_added_tokens_of_an_older_checkpoint(folder):
    write_json(folder / "added_tokens.json", {"<|im_end|>": 300, "<think>": 301})
    write_json(folder / "special_tokens_map.json", {"eos_token": "<|im_end|>"})
    metadata = converted(folder).metadata
    assert metadata.strings("tokenizer.ggml.tokens")[300:302] == ["<|im_end|>", "<think>"]
    assert list(metadata.array("tokenizer.ggml.token_type")[300:302]) == [TokenType.CONTROL, TokenType.USER_DEFINED]
    assert metadata.integer("tokenizer.ggml.eos_token_id") == 300


def test_a_normalizer_is_refused(folder):
    write_byte_level_tokenizer(folder, [byte_level(True)])
    normalizer = {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]}
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    write_json(folder / "tokenizer.json", definition | {"normalizer": normalizer})
    with pytest.raises(VkinferError, match="Lowercase normalizer"):
        converted(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model_type": "unigram"}, "Unigram"), ({"normalization_rule_name": "nfkc"}, "normalizes")],
)
def test_sentencepiece_that_works_otherwise_than_llama_s_is_refused(folder, options, message):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(hard_vocab_limit=False, **options))
    with pytest.raises(VkinferError, match=message):
        converted(folder)


def test_sentencepiece_that_puts_no_space_before_the_text(folder):
    (folder / "tokenizer.model").write_bytes(model := sentencepiece_model(add_dummy_prefix=False))
    file = converted(folder)
    assert not file.metadata.flag("tokenizer.ggml.add_space_prefix")
    assert llama_cpp_ids(file) == [1, *SentencePieceProcessor(model_proto=model).encode(PROMPT)]


def split(*patterns, last=()):
    steps = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False} for each in patterns
    ]
    steps += [*last, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    return {"type": "Sequence", "pretokenizers": steps}


def test_deepseek_s_pre_tokenizers_are_known_as_tokenizer_json_spells_them():
    words = (
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    )
    assert pretokenizer_name(split("\\p{N}{1,3}", "[一-龥\u3040-ゟ゠-ヿ]+", words)) == "deepseek-v3"
    older = "[\r\n]", "\\s?[A-Za-zµÀ-ÖØ-ö]+", "\\s?[!-/:-~！-／\u3000-。]+", "\\s+$", "[一-龥가-\ud7ff]+"
    assert pretokenizer_name(split(*older, last=[{"type": "Digits", "individual_digits": True}])) == "deepseek-llm"


def test_an_added_run_of_spaces_is_found_in_typed_text_as_sentencepiece_finds_it(folder):
    """Gemma 2 has such tokens."""
    model = sentencepiece_model(user_defined_symbols=("▁▁▁",), remove_extra_whitespaces=False, add_dummy_prefix=False)
    (folder / "tokenizer.model").write_bytes(model)
    own = SentencePieceProcessor(model_proto=model)
    added = {str(own.PieceToId("▁▁▁")): {"content": "▁▁▁", "special": False}}
    write_json(folder / "tokenizer_config.json", {"added_tokens_decoder": added})
    tokenizer, text = vkinfer.load_tokenizer(converted(folder).path), "the   fox    jumps"
    assert tokenizer.encode(text) == own.Encode(text) and tokenizer.decode(own.Encode(text)) == text
