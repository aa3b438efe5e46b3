"""Anthropic's Messages API, through its SDK."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent

from tests.server.cued import CITY, CONTEXT, serving_cued, turns
from tests.shared import shared_file
from vkinfer.engine.generation import Generation
from vkinfer.errors import VkinferError

WEATHER = {"name": "weather", "description": "Forecasts", "input_schema": CITY}
OSLO, ROME = ({"city": city} for city in ("Oslo", "Rome"))
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (
        serving_cued(tmp_path_factory.mktemp("anthropic")) as served,
        anthropic.Anthropic(base_url=str(served.http.base_url), api_key="one", max_retries=0) as served.client,
    ):
        yield served


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}


def text(text, **more):
    return {"type": "text", "text": text, **more}


def whole(served, *messages, max_tokens=100, **options):
    reply = served.client.messages.create(model="any", messages=messages, max_tokens=max_tokens, **options)
    return Message.model_validate(reply.to_dict())


def streamed(served, *messages, max_tokens=100, **options):
    with served.client.messages.stream(model="any", messages=messages, max_tokens=max_tokens, **options) as stream:
        return stream.get_final_message()


both = pytest.mark.parametrize("ask", [whole, streamed])


def post(served, **body):
    return served.http.post("/v1/messages?beta=true", json={"messages": [user("Hi")], "max_tokens": 100} | body)


@both
def test_an_answer(served, ask):
    system = [text("Be brief."), text("Be kind.", cache_control={"type": "ephemeral"})]
    reply = ask(served, user("Hi"), system=system)
    assert ([block.text for block in reply.content], reply.stop_reason) == (["Hello there"], "end_turn")
    assert turns(served.prompts[-1]) == [("system", "Be brief.\nBe kind."), ("user", "Hi")]
    assert "thinking False" in served.prompts[-1]
    counted = served.client.messages.count_tokens(model="any", messages=[user("Hi")], system=system).input_tokens
    usage = ask(served, user("Hi"), system=system).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, counted - 1, 4)


def test_a_prompt_longer_than_the_context_can_be_counted(served):
    assert served.client.messages.count_tokens(model="any", messages=[user("x" * CONTEXT)]).input_tokens > CONTEXT


@pytest.mark.parametrize(
    "cue, blocks",
    [("Think", [["thinking", "signature"], ["text"]]), ("Call", [["text"], ["input_json"], ["input_json"]])],
)
def test_the_order_of_events(served, cue, blocks):
    seen, reply = [], post(served, messages=[user(cue)], tools=[WEATHER], thinking={"type": "adaptive"}, stream=True)
    for block in reply.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        event = EVENT.validate_json(data.removeprefix("data: "))
        assert name == f"event: {event.type}"
        if event.type == "message_start":
            assert event.message.content == [] and event.message.usage.input_tokens > 100
        step = (getattr(event, "index", None), event.delta.type if event.type == "content_block_delta" else event.type)
        seen += [step] * (step not in seen[-1:])
    middle = [
        (index, name)
        for index, deltas in enumerate(blocks)
        for name in ("content_block_start", *(f"{delta}_delta" for delta in deltas), "content_block_stop")
    ]
    assert seen == [(None, "message_start"), *middle, (None, "message_delta"), (None, "message_stop")]


@both
@pytest.mark.parametrize("display, shown", [("summarized", "Let me see"), ("omitted", "")])
def test_thinking_comes_back_even_if_it_was_not_shown(served, ask, display, shown):
    reply = ask(served, user("Think"), thinking={"type": "enabled", "budget_tokens": 1024, "display": display})
    thought, answer = reply.content
    assert (thought.thinking, answer.text) == (shown, "Yes") and thought.signature
    assert "[thinking True, effort low]" in served.prompts[-1]
    history = [user("Think"), {"role": "assistant", "content": reply.content}, user("Hi")]
    ask(served, *history, thinking={"type": "adaptive"}, output_config={"effort": "high"})
    assert turns(served.prompts[-1])[1] == ("assistant", "(Let me see)Yes") and "effort high" in served.prompts[-1]


@pytest.mark.parametrize("keep, kept", [("all", 2), ({"type": "thinking_turns", "value": 1}, 1)])
def test_old_thinking_is_cleared_on_request(served, keep, kept):
    turn = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, text("Yes")]}
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    post(served, messages=[user("Hi"), turn] * 2 + [user("Hi")], context_management=edits).raise_for_status()
    assert [said for _, said in turns(served.prompts[-1])[1::2]] == ["Yes"] * (2 - kept) + ["(Hm)Yes"] * kept


@both
def test_calls_and_their_results(served, ask):
    reply = ask(served, user("Call"), tools=[WEATHER | {"input_examples": [{"city": "Bern"}]}])
    said, *calls = reply.content
    assert (reply.stop_reason, said.text) == ("tool_use", "Wait.")
    assert [(call.name, call.input) for call in calls] == [("weather", OSLO), ("weather", ROME)]
    assert "Forecasts" in served.prompts[-1] and "Bern" in served.prompts[-1]
    results = user(
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "No signal", "is_error": True},
        text("Hurry."),
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [text("Sun"), text("Wind")]},
    )
    ask(served, user("Call"), {"role": "assistant", "content": reply.content}, results, tools=[WEATHER])
    _, _, (role, turn), *rest = turns(served.prompts[-1])
    assert role == "assistant" and turn.startswith("Wait.") and turn.index("Oslo") < turn.index("Rome")
    assert rest == [("tool", "Error: No signal"), ("tool", "Sun\nWind"), ("user", "Hurry.")]


@both
def test_tool_choice(served, ask):
    tools = [WEATHER, WEATHER | {"name": "tides"}]
    for choice, names in (({"type": "any"}, ("weather", "tides")), ({"type": "tool", "name": "tides"}, ("tides",))):
        reply = ask(served, user("Hi"), tools=tools, tool_choice=choice)
        (call,) = reply.content
        assert reply.stop_reason == "tool_use" and call.name in names and call.input in (OSLO, ROME)
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert [block.type for block in ask(served, user("Call"), tools=tools, tool_choice=one).content][1:] == ["tool_use"]
    assert ask(served, user("Call"), tools=tools, tool_choice={"type": "none"}).stop_reason == "end_turn"


@both
def test_stop_reasons(served, ask):
    reply = ask(served, user("Hi"), stop_sequences=["zzz", "o th"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Hell", "stop_sequence", "o th")
    reply = ask(served, user("Hi"), max_tokens=2)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Hello", "max_tokens", None)
    assert ask(served, user("Hi"), max_tokens=0).content == []
    reply = ask(served, user("Ramble"), system="x" * (CONTEXT - 80))
    assert reply.stop_reason == "model_context_window_exceeded"


def test_structured_output(served):
    class Verdict(pydantic.BaseModel):
        ok: bool

    reply = served.client.messages.parse(model="any", messages=[user("Hi")], max_tokens=100, output_format=Verdict)
    assert isinstance(reply.parsed_output, Verdict)
    older = post(served, output_format={"type": "json_schema", "schema": CITY})
    assert json.loads(older.json()["content"][0]["text"]) in (OSLO, ROME)


@pytest.mark.parametrize("joint", [None, "\n", "\r\n", ""])
def test_a_changing_header_line_leaves_the_prefix_cache_whole(served, joint):
    for number in ("1a2b3", "4c5d6"):
        parts = [
            f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number};",
            "x-axis: a=b",
        ]
        reply = whole(served, user("Hi"), system=[*map(text, parts)] if joint is None else joint.join(parts))
    assert reply.usage.input_tokens == 1 and turns(served.prompts[-1])[0] == ("system", "x-axis: a=b")


def test_every_kind_of_block_reaches_the_prompt(served):
    plain = {"type": "text", "media_type": "text/plain", "data": "<c>"}
    messages = [
        user(
            {"type": "document", "title": "<a>", "context": "<b>", "source": plain},
            {"type": "document", "source": {"type": "content", "content": [text("<d>")]}},
            {"type": "search_result", "title": "<e>", "source": "<f>", "content": [text("<g>")]},
        ),
        {"role": "assistant", "content": "<h>"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {"q": "<i>"}}]},
        user({"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "<j>"}]}),
        {"role": "system", "content": "<k>"},
    ]
    whole(served, *messages)
    places = [served.prompts[-1].index(f"<{letter}>") for letter in "abcdefghijk"]
    assert places == sorted(places)


def test_system_messages_change_the_tools_and_the_effort(served):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": WEATHER | {"name": "tides"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    messages = [
        user("Hi"),
        {"role": "system", "content": changes, "output_config": {"effort": "low"}},
        {"role": "system", "content": "Passing", "clear_at": "next_user_message"},
        {"role": "assistant", "content": "Yes"},
        user("Hi"),
    ]
    post(served, messages=messages, tools=[WEATHER], thinking={"type": "adaptive"}).raise_for_status()
    assert [word in served.prompts[-1] for word in ("tides", "effort low", "weather", "Passing")] == [1, 1, 0, 0]


def test_what_is_left_out_is_named(served):
    hints = {"metadata": {"user_id": "u"}, "cache_control": {"type": "ephemeral"}, "mcp_servers": [], "top_k": 5}
    tools = [WEATHER | {"cache_control": {"type": "ephemeral"}, "defer_loading": True}]
    assert "X-Ignored-Parameters" not in post(served, tools=tools, **hints).raise_for_status().headers
    foreign = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("Yes")]}
    search = {"type": "web_search_20250305", "name": "web_search"}
    reply = post(served, messages=[user("Hi"), foreign, user("Hi")], tools=[search], colour="red").raise_for_status()
    assert reply.headers["X-Ignored-Parameters"] == "colour, messages.redacted_thinking, tools.web_search_20250305"


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


@pytest.mark.parametrize(
    "body, cause",
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "no content"),
        ({"messages": [user(IMAGE)]}, "reads only text"),
        ({"messages": [user({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]})]}, "reads only text"),
        ({"messages": [user({"type": "document", "source": {"type": "base64", "data": "AAAA"}})]}, "plain text"),
        ({"messages": [user({"type": "container_upload", "file_id": "1"})]}, "container_upload"),
        ({"messages": [user({"type": "tool_use", "id": "1", "name": "f", "input": {}})]}, "role"),
        ({"messages": [user("x" * CONTEXT)]}, "prompt is too long"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool"}}, "name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tools"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_refusals(served, body, cause):
    reply = post(served, stream=True, **body)
    assert (reply.status_code, reply.json()["type"]) == (400, "error")
    assert reply.json()["error"]["type"] == "invalid_request_error" and cause in reply.json()["error"]["message"]


def test_a_wrong_key(served):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        served.client.with_options(api_key="three").messages.create(model="any", messages=[user("Hi")], max_tokens=1)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")


def test_a_failure_ends_the_stream(served, monkeypatch):
    def fail(*_):
        raise VkinferError("It went wrong.")

    monkeypatch.setattr(Generation, "push", fail)
    with pytest.raises(anthropic.APIStatusError, match="It went wrong"):
        streamed(served, user("Hi"))


def test_each_sdk_gets_its_own_form_of_the_model_list(served):
    (model,) = served.client.models.list()
    assert ModelInfo.model_validate(model.to_dict()).id == served.client.models.retrieve("tiny").id == "tiny"
    assert model.max_input_tokens == CONTEXT and served.http.get("/v1/models").json()["object"] == "list"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        served.client.models.retrieve("other")


def test_bodies_as_the_sdk_sends_them(served):
    for request in json.loads(shared_file("clients/anthropic.json").read_text("utf-8"))["requests"]:
        reply = served.http.post(request["route"].removeprefix("POST "), json=request["body"])
        assert reply.status_code == 200 and "X-Ignored-Parameters" not in reply.headers
