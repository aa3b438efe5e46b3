import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.text.vocabularies import (
    byte_level,
    gemma4,
    public_file,
    public_tokenizer,
    sentence_piece,
    spell,
    tokenizer_of,
)
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import read_gguf
from vkinfer.files.metadata import Metadata
from vkinfer.text.bpe import merge
from vkinfer.text.pretokenizers import PRE_TOKENIZERS, choose_pre_tokenizer

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)

# SentencePiece reads ▁ as a space, so that one character doesn't survive a round trip.
texts = st.lists(
    st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=6)
    | st.sampled_from([" ", "  ", "\n", "a", "hello", "<s>", "<c>", "<u>"])
).map("".join)


@pytest.mark.parametrize(
    "keys",
    [
        *(byte_level(controls=["<c>"], user_defined=["<u>"], pre=pre.names[0]) for pre in PRE_TOKENIZERS),
        sentence_piece(controls=["<c>"], user_defined=["<u>"]),
        sentence_piece(controls=["<c>"], user_defined=["<u>"], add_space_prefix=False),
        gemma4(controls=["<c>"], user_defined=["<u>"]),
    ],
    ids=lambda keys: keys.get("pre", keys["model"]),
)
@settings(quick, max_examples=25)
@given(text=texts, special=st.booleans())
def test_decode_undoes_encode(keys, text, special):
    tokenizer = tokenizer_of(keys)
    assert tokenizer.decode(tokenizer.encode(text, special)) == text


@quick
@given(st.text("ab", max_size=20), st.dictionaries(st.text("ab", min_size=2, max_size=4), st.integers(0, 3)))
def test_merge_equals_its_definition(word, ranks):
    symbols = list(word)
    while pairs := [
        (ranks[pair], i) for i in range(len(symbols) - 1) if (pair := "".join(symbols[i : i + 2])) in ranks
    ]:
        _, i = min(pairs)
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    assert merge(word, lambda left, right: ranks.get(left + right)) == symbols


def test_control_tokens_are_parsed_only_on_request_and_user_defined_ones_always():
    tokenizer = tokenizer_of(byte_level(controls=["<c>"], user_defined=["<u>"]))
    assert tokenizer.encode("<c><u>") == [*b"<c>", 260]
    assert tokenizer.encode("<c><u>", special=True) == [259, 260]


def test_merges_never_reach_a_control_token():
    tokenizer = tokenizer_of(sentence_piece(["<s", "<", "s", ">"], add_space_prefix=False))
    assert tokenizer.encode("<s>") == [259, 262]


@pytest.mark.parametrize(
    ("add_bos", "prompt", "expected"),
    [
        (True, "a", [1, 260]),
        (True, "<s>a", [1, 260]),
        (True, "<s><s>a", [1, 260]),
        (True, "", [1]),
        (None, "a", [1, 260]),
        (False, "a", [260]),
        (False, "<s>a", [1, 260]),
    ],
)
def test_a_prompt_has_one_bos(add_bos, prompt, expected):
    assert tokenizer_of(sentence_piece(add_bos_token=add_bos)).encode_prompt(prompt) == expected


def test_no_bos_is_added_if_the_file_names_none():
    tokenizer = tokenizer_of(byte_level(pre="llama-bpe"))
    assert (tokenizer.bos, tokenizer.add_bos, tokenizer.encode_prompt("a")) == (None, False, [97])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (byte_level(controls=["<a>", "<b>", "<c>"], eos_token_id=259, eot_token_id=260), {"<a>", "<b>"}),
        (byte_level(controls=["<a>", "<|im_start|>", "<|im_end|>"], eos_token_id=259), {"<a>", "<|im_end|>"}),
        (byte_level(words=["<end_of_turn>", "</s>"]), {"<end_of_turn>"}),
        (byte_level(controls=["<|end|>", "<|return|>", "<|call|>"]), {"<|return|>", "<|call|>"}),
        (sentence_piece(controls=["<|end|>"], eos_token_id=262), {"</s>", "<|end|>"}),
    ],
)
def test_stop_tokens(keys, expected):
    tokenizer = tokenizer_of(keys)
    assert {tokenizer.decode([token]) for token in tokenizer.stop_tokens} == expected
    assert tokenizer.stop_tokens.isdisjoint(tokenizer.encode("".join(expected)))


def test_a_vocabulary_of_fillers_falls_back_on_bytes():
    keys = sentence_piece([f"▁t{index}" for index in range(100)], scores=None)
    tokenizer = tokenizer_of(keys)
    assert tokenizer.encode("t1") == [3 + byte for byte in "▁t1".encode()]
    assert tokenizer.decode(tokenizer.encode(" a b")) == " a b"
    assert tokenizer.decode([260, 261]) == "t1 t2"


def test_token_bytes():
    tokenizer = public_tokenizer("llama-spm")
    assert [tokenizer.token_bytes(token) for token in (1, 3 + 0xF0, 15043)] == [b"<s>", b"\xf0", b" Hello"]
    assert tokenizer.decode([3 + 0xF0]) == "\ufffd"


@pytest.mark.parametrize(("make", "token"), [(byte_level, 0x1B), (sentence_piece, 3 + 0x1B), (gemma4, 3 + 0x1B)])
def test_a_byte_without_a_token_is_refused(make, token):
    keys = make()
    keys["tokens"][token] = "spare"
    with pytest.raises(VkinferError, match=r"byte 0x1B.* Remove"):
        tokenizer_of(keys).encode("a\x1bb")


class TestPreTokenizerName:
    DIGITS = byte_level(merges=["1 2"])  # qwen2 keeps digits apart, gpt-2 doesn't

    def test_alias(self):
        assert tokenizer_of(self.DIGITS | {"pre": "deepseek-r1-qwen"}).encode("12") == [*b"12"]

    @pytest.mark.parametrize("name", ["gpt-2", "starcoder", "falcon", "mpt", "deepseek-coder"])
    def test_absent_from_a_well_known_vocabulary(self, name):
        named = read_gguf(public_file(name)).metadata
        unnamed = Metadata({key: value for key, value in named.items() if key != "tokenizer.ggml.pre"})
        assert choose_pre_tokenizer(unnamed) is choose_pre_tokenizer(named)

    def test_an_override_leaves_other_models_alone(self, monkeypatch):
        monkeypatch.setenv("VKINFER_PRE_TOKENIZER", "gpt-2")
        assert tokenizer_of(self.DIGITS | {"pre": "qwen2"}).encode("12") == [*b"12"]

    @pytest.mark.parametrize(("name", "cause"), [("novel", "'novel'"), (None, "doesn't name"), ("", "doesn't name")])
    def test_unknown_and_overridden(self, monkeypatch, name, cause):
        keys = self.DIGITS | {"pre": name}
        with pytest.raises(VkinferError, match=f"{cause}.*VKINFER_PRE_TOKENIZER.*qwen2"):
            tokenizer_of(keys)
        monkeypatch.setenv("VKINFER_PRE_TOKENIZER", "gpt-2")
        assert tokenizer_of(keys).encode("12") == [256]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        (gemma4() | {"merges": None}, "no list of merges"),
        (byte_level(model="rwkv"), "'rwkv' is not supported"),
        (byte_level(model=None), "tokenizer.ggml.model"),
        (byte_level(tokens=[]), "no tokens"),
        (byte_level(tokens=np.arange(4)), "list of strings"),
        (byte_level() | {"merges": None}, "merges"),
        (byte_level() | {"merges": 3}, "list of strings"),
        (byte_level(token_type=np.ones(3)), "3 entries for 259 tokens"),
        (byte_level(bos_token_id=259), "bos_token_id"),
        (byte_level(eot_token_id=-1), "eot_token_id"),
        (byte_level(user_defined=["x"] * 70_000), "special tokens"),
        (sentence_piece(scores=np.zeros(5)), "scores"),
        (sentence_piece(token_type=np.full(262, 6)), "byte token"),
    ],
)
def test_malformed_vocabularies_are_refused(keys, reason):
    with pytest.raises(VkinferError, match=reason):
        tokenizer = tokenizer_of(keys)
        tokenizer.decode(tokenizer.encode("a hello"))


def test_odd_but_usable_vocabularies():
    keys = byte_level(merges=["h e", "nonsense", "", "l l", "h e"], words=[spell("é")], controls=[""])
    keys["tokens"][keys["tokens"].index("ll")] = "他"  # a merge without its token, and a token outside the alphabet
    tokenizer = tokenizer_of(keys)
    assert tokenizer.decode(tokenizer.encode("hello", special=True)) == "hello"
    assert tokenizer.decode([259]) == "他"


@pytest.mark.parametrize("token", [-1, 259])
def test_ids_out_of_range_are_refused(token):
    with pytest.raises(VkinferError, match="0 to 258"):
        tokenizer_of(byte_level()).decode([token])


@pytest.mark.parametrize("keys", [byte_level(), sentence_piece()])
def test_lone_surrogates_are_refused(keys):
    with pytest.raises(VkinferError, match="surrogate") as refusal:
        tokenizer_of(keys).encode("a\udc80")
    assert str(refusal.value).isascii()


@pytest.mark.parametrize(("controls", "stops"), [(["<|user|>", "<|observation|>"], 2), (["<|user|>"], 0)])
def test_glm_ends_a_turn_by_opening_the_next_and_phi_does_not(controls, stops):
    assert len(tokenizer_of(byte_level(controls=controls)).stop_tokens) == stops
