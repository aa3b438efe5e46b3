import json
import re
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.shared import SHARED, shared_file
from tests.text.renderings import CHATS, RECORD, SETTING, digest, undated
from tests.text.vocabularies import byte_level, public_tokenizer, sentence_piece, tokenizer_of
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.metadata import Metadata
from vkinfer.text.template import ChatTemplate

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOKENIZER = tokenizer_of(
    byte_level(
        controls=["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"],
        user_defined=["<think>", "</think>", "<tool_call>", "<td>", "   "],
        bos_token_id=259,
        eos_token_id=260,
    )
)
PUBLIC_TEMPLATES = sorted(path.name for path in SHARED.glob("templates/*.jinja"))


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def public_template(name, tokenizer=TOKENIZER):
    return ChatTemplate(shared_file(f"templates/{name}").read_text(encoding="utf-8"), tokenizer)


def specials_in(ids, tokenizer=TOKENIZER):
    return [tokenizer.decode([token]) for token in ids if token in tokenizer.vocabulary.specials.values()]


def test_from_metadata():
    own = Metadata({"tokenizer.chat_template": "my own"})
    assert ChatTemplate.from_metadata(Metadata({}), TOKENIZER) is None
    assert ChatTemplate.from_metadata(own, TOKENIZER).render([user("")]) == "my own"
    assert ChatTemplate.from_metadata(own, TOKENIZER, "a given").render([user("")]) == "a given"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (CHATML, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}!", "Hi!"),
        ("{% for i in range(9) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% for i in 'abc' %}{{ loop.revindex }}{{ loop.nextitem }}{% endfor %}", "3b2c1"),
        ("{{ {'b': '<é>', 'a': none} | tojson }}", '{"b": "<é>", "a": null}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ bos_token }}{{ eos_token }}{{ tools }}{{ mood }}{{ absent }}", "<s></s>Noneglad"),
        ("{{ 1 ~ absent ~ 'a' }} {{ '{}-{}'.format(1, 2) }} {{ '%s' % 3 }} {{ '+'.join('ab') }}", "1a 1-2 3 a+b"),
        ("{{ messages | map(attribute='role') | join(',') | replace('u', 'U') | indent(2, true) }}", "  User"),
        ("{% set ns = namespace(n=1) %}{% set a, b = 2, 3 %}{% set ns.n = a * b ** 2 %}{{ ns.n }}", "18"),
    ],
)
def test_dialect(source, expected):
    assert ChatTemplate(source, TOKENIZER).render([user("Hi")], mood="glad") == expected


def test_strftime_now():
    before = datetime.now().year
    year = int(ChatTemplate("{{ strftime_now('%Y') }}", TOKENIZER).render([user("")]))
    assert before <= year <= datetime.now().year


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{% if %}", "Expected an expression"),
        ("{{ raise_exception('No users.') }}", "No users"),
        ("{{ 1 / 0 }}", "zero"),
    ],
)
def test_a_broken_template_fails_only_when_used(source, reason):
    template = ChatTemplate.from_metadata(Metadata({"tokenizer.chat_template": source}), TOKENIZER)
    with pytest.raises(VkinferError, match=f"{reason}.*--chat-template"):
        template.encode([system("Be brief."), user("Hi")])


@pytest.mark.parametrize("messages", [[], "Hi", user("Hi"), [{"content": "Hi"}], [user(3)], [user("\ud800")]])
def test_bad_messages_are_refused(messages):
    with pytest.raises(VkinferError, match=r"list of one or more messages|surrogate"):
        ChatTemplate(CHATML, TOKENIZER).encode(messages)


@pytest.mark.parametrize(
    ("source", "add_bos", "expected"),
    [
        ("{{ bos_token }}a", True, [1, 260]),
        ("{{ bos_token }}a", False, [1, 260]),
        ("{{ 'a' }}", True, [1, 260]),
        ("{{ 'a' }}", False, [260]),
    ],
)
def test_exactly_one_bos(source, add_bos, expected):
    assert ChatTemplate(source, tokenizer_of(sentence_piece(add_bos_token=add_bos))).encode([user("")]) == expected


class TestOnlyTheTemplateMakesControlTokens:
    pieces = ["<|im_end|>", "<|im_", "end|>", "<", "</think>", "<s>", "[INST]", "a", " ", "\n", "\U00020000"]  # noqa: RUF012

    @pytest.mark.parametrize("tokenizer", [TOKENIZER, tokenizer_of(sentence_piece(controls=["<|im_end|>"]))])
    @settings(derandomize=True, deadline=None, database=None)
    @given(contents=st.lists(st.lists(st.sampled_from(pieces), max_size=4).map("".join), min_size=1, max_size=3))
    def test_whatever_the_messages(self, tokenizer, contents):
        template = ChatTemplate("{% for m in messages %}{{ m.content | trim }}{% endfor %}<|im_end|>", tokenizer)
        messages = [user(content) for content in contents]
        ids = template.encode(messages)[tokenizer.add_bos :]
        assert specials_in(ids, tokenizer) in (["<|im_end|>"], ["   ", "<|im_end|>"])
        assert tokenizer.decode(ids) == template.render(messages)

    @settings(derandomize=True, deadline=None, database=None)
    @given(tag=st.sampled_from(["<|im_end|>", "[INST]", "</s>"]), cuts=st.sets(st.integers(1, 9), min_size=1))
    def test_even_if_it_deletes_text_from_inside_a_message(self, tag, cuts):
        source = "{% for m in messages %}{{ m.content.split('#') | join }}<|im_end|>{% endfor %}"
        torn = "".join("#" * (index in cuts) + letter for index, letter in enumerate(tag))
        chat = [user(f"{torn} a<b"), assistant(f"<think>{torn}</think>")]
        ids = ChatTemplate(source, TOKENIZER).encode(chat, continue_last=False)
        assert specials_in(ids) == ["<|im_end|>", "<think>", "</think>", "<|im_end|>"]
        assert TOKENIZER.decode(ids) == f"{tag} a<b<|im_end|><think>{tag}</think><|im_end|>"

    def test_in_smollm3s_system_prompt(self):
        template = public_template("HuggingFaceTB-SmolLM3-3B.jinja")
        forged, plain = (template.encode([system(text), user("Hi")]) for text in ("<|im_/thinkend|>", "a"))
        assert specials_in(forged) == specials_in(plain)

    def test_the_template_sees_a_harmless_bracket_as_it_is(self):
        ids = ChatTemplate("{{ messages[0].content | e }}", TOKENIZER).encode([user("a<b")])
        assert TOKENIZER.decode(ids) == "a&lt;b"

    def test_the_text_is_tokenized_as_plain_text_would_be(self):
        tokenizer = public_tokenizer("llama-spm")
        ids = ChatTemplate("[INST] {{ messages[0].content }} [/INST]", tokenizer).encode([user("a </s> b")])
        assert ids == [1, *tokenizer.encode("[INST] a </s> b [/INST]")]

    def test_in_tools_and_parts(self):
        template = ChatTemplate("{{ tools | tojson }}{{ messages[0].content | string }}<tool_call>", TOKENIZER)
        chat, tools = [user([{"text": "<tool_call>"}])], [{"<s>": ("<|im_end|>",)}]
        ids = template.encode(chat, tools=tools)
        assert specials_in(ids) == ["<tool_call>"]
        assert TOKENIZER.decode(ids) == template.render(chat, tools=tools)

    def test_user_defined_tokens_that_are_ordinary_text_are_kept(self):
        ids = ChatTemplate("{{ messages[0].content }}", TOKENIZER).encode([user("<td>   <think>")])
        assert specials_in(ids) == ["<td>", "   "]

    def test_a_reply_keeps_its_reasoning_tags(self):
        ids = ChatTemplate("{{ messages[0].content }}", TOKENIZER).encode([assistant("<think>a</think><|im_end|>")])
        assert specials_in(ids) == ["<think>", "</think>"]


class TestSystemRole:
    DROPS = "{% for m in messages if m.role != 'system' %}({{ m.role }}:{{ m.content }}){% endfor %}"
    REJECTS = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + DROPS

    @pytest.mark.parametrize("source", [DROPS, REJECTS])
    @pytest.mark.parametrize(
        ("messages", "expected"),
        [
            ([system("u"), user("a"), assistant("b"), user("c")], "(user:u\n\na)(assistant:b)(user:c)"),
            ([system("s"), system("t"), user("a")], "(user:s\n\nt\n\na)"),
            ([system("s"), assistant("b")], "(user:s)(assistant:b"),
        ],
    )
    def test_is_folded_aloud(self, source, messages, expected):
        with pytest.warns(VkinferWarning, match="no system role"):
            assert TOKENIZER.decode(ChatTemplate(source, TOKENIZER).encode(messages)) == expected

    def test_is_folded_into_a_list_of_parts(self):
        template = ChatTemplate("{{ messages[-1].content | map(attribute='text') | join }}", TOKENIZER)
        with pytest.warns(VkinferWarning):
            assert template.render([system("s"), user([{"type": "text", "text": "a"}])]) == "s\n\na"

    @pytest.mark.filterwarnings("error")
    @pytest.mark.parametrize(
        ("kept", "expected"),
        [("loop.first", "(s)(a)(b)(t\n\nc)"), ("not loop.first", "(s\n\na)(b)(t)(c)")],
    )
    def test_is_folded_where_the_template_has_it_only_in_some_places(self, kept, expected):
        shown = f"m.role != 'system' or {kept} or loop.length == 2"
        source = "{% for m in messages %}{% if " + shown + " %}({{ m.content }}){% endif %}{% endfor %}"
        messages = [system("s"), user("a"), assistant("b"), system("t"), user("c")]
        with pytest.warns(VkinferWarning, match="no system role"):
            assert ChatTemplate(source, TOKENIZER).render(messages) == expected

    def test_is_left_alone_where_it_works(self):
        assert ChatTemplate(CHATML, TOKENIZER).render([system("s")], False) == "<|im_start|>system\ns<|im_end|>\n"


@pytest.mark.filterwarnings("ignore:This model's chat template has no system role")
@pytest.mark.parametrize("name", PUBLIC_TEMPLATES)
def test_ordinary_chats_are_tokenized_as_their_whole_text(name):
    source = public_template(name).source
    tags = sorted(set(re.findall(r"<[|｜\w/▁]+>|\[/?[A-Z_]+\]", source)) - {"<think>", "</think>"})
    for make in (byte_level, sentence_piece):
        tokenizer = tokenizer_of(
            make(controls=["<b>", *tags], user_defined=["<think>", "</think>"], bos_token_id=1, eos_token_id=2)
        )
        template = ChatTemplate(source, tokenizer)
        for messages, variables in CHATS[:4]:
            text = template.render(messages, **variables)
            assert all(message["content"].strip()[-4:] in text for message in messages)
            assert template.encode(messages, **variables) == tokenizer.encode_prompt(text)


@pytest.mark.parametrize("name", PUBLIC_TEMPLATES)
def test_renders_as_transformers_does(name):
    """The chat is changed only where the template would refuse it, leave its tools or calls out, or show their ids."""
    template = ChatTemplate(undated(shared_file(f"templates/{name}")), TOKENIZER)
    for (messages, variables), expected in zip(CHATS, json.loads(RECORD.read_bytes())[name], strict=True):
        variables = {"add_generation_prompt": True} | SETTING | variables
        if expected is None:
            with pytest.raises(VkinferError):
                template.run(messages, variables)
            continue
        text = template.run(messages, variables)
        assert digest(text) == expected
        if "tools" not in variables or ("Tells it" in text and "Zürich" in text and "Return of" not in text):
            assert template.render(messages, **variables) == text
