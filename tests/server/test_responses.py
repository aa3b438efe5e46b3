"""OpenAI's Responses API, through its SDK, which also checks each reply and event against its own types."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.cued import CITY, CONTEXT, serving_cued, turns
from tests.shared import shared_file
from vkinfer.engine.generation import Generation
from vkinfer.errors import VkinferError
from vkinfer.server.response_store import ResponseStore, Stored

WEATHER = {"type": "function", "name": "weather", "description": "Forecasts", "parameters": CITY, "strict": False}
SKY = {"type": "namespace", "name": "sky", "description": "All about the sky", "tools": [WEATHER]}
PATCH = {"type": "custom", "name": "patch"}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
OSLO, ROME = ({"city": city} for city in ("Oslo", "Rome"))
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving_cued(tmp_path_factory.mktemp("responses")) as served:
        yield served


def whole(served, input, **options):
    return Response.model_validate(served.client.responses.create(model="any", input=input, **options).to_dict())


def streamed(served, input, **options):
    with served.client.responses.stream(model="any", input=input, **options) as stream:
        *_, last = stream
    return last.response


both = pytest.mark.parametrize("ask", [whole, streamed])


def post(served, **body):
    return served.http.post("/v1/responses", json={"input": "Hi"} | body)


def events_of(served, input, **body):
    events = []
    for block in post(served, input=input, stream=True, **body).text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(event := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {event['type']}" and EVENT.validate_python(event).sequence_number == len(events) - 1
    return events


def kinds(events):
    """With a run of deltas as one."""
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for name, before in zip(names, ["", *names], strict=False) if name != before]


def item(*inner):
    return ["output_item.added", *inner, "output_item.done"]


def part(name, text):
    return item(f"{name}.added", f"{text}.delta", f"{text}.done", f"{name}.done")


ANSWER = part("content_part", "output_text")
SUMMARY = part("reasoning_summary_part", "reasoning_summary_text")
CALL = item("function_call_arguments.delta", "function_call_arguments.done")


@both
def test_an_answer(served, ask):
    response = ask(served, "Hi", instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert (response.status, response.output_text, response.model) == ("completed", "Hello there", "tiny")
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    assert turns(served.prompts[-1]) == [("system", "Be brief."), ("user", "Hi")]
    counted = served.client.responses.input_tokens.count(input="Hi", instructions="Be brief.").input_tokens
    assert (response.usage.input_tokens, response.usage.output_tokens) == (counted, 4)
    assert ask(served, "Hi", instructions="Be brief.").usage.input_tokens_details.cached_tokens == counted - 1


@pytest.mark.parametrize(
    "cue, body, middle",
    [
        ("Hi", {}, ANSWER),
        ("Think", {}, part("content_part", "reasoning_text") + ANSWER),
        ("Think", {"reasoning": {"summary": "auto"}}, SUMMARY + ANSWER),
        ("Call", {"tools": [SKY]}, ANSWER + CALL + CALL),
        ("Patch", {"tools": [PATCH]}, item("custom_tool_call_input.delta", "custom_tool_call_input.done")),
        ("Search", {"tools": [SEARCH]}, item()),
    ],
)
def test_the_order_of_events(served, cue, body, middle):
    events = events_of(served, cue, **body)
    assert kinds(events) == ["created", "in_progress", *middle, "completed"]
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for index, done in enumerate(output):
        added, *own = (event for event in events if event.get("output_index") == index)
        assert added["item"]["status"] == "in_progress" and done["status"] == "completed"
        assert {event.get("item_id") or event["item"]["id"] for event in (added, *own)} == {done["id"]}
        if done["type"] != "tool_search_call":
            text = done.get("arguments") or done.get("input") or (done["content"] or done["summary"])[0]["text"]
            assert "".join(event.get("delta", "") for event in own) == text


@both
@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_reasoning_comes_back_in_whichever_field_the_client_keeps(served, ask, kept):
    response = ask(served, "Think", reasoning={"effort": "low"}, include=["reasoning.encrypted_content"], store=False)
    thought, answer = response.output
    assert (thought.content[0].text, response.output_text) == ("Let me see", "Yes")
    assert "[thinking True, effort low]" in served.prompts[-1] and response.usage.output_tokens_details.reasoning_tokens
    back = {"type": "reasoning", "id": thought.id, "summary": [], kept: thought.to_dict()[kept]}
    history = [{"role": "user", "content": "Think"}, back, answer, {"role": "user", "content": "Hi"}]
    ask(served, history, reasoning={"effort": "none"})
    assert turns(served.prompts[-1])[1] == ("assistant", "(Let me see)Yes") and "thinking False" in served.prompts[-1]
    ask(served, history, reasoning={"context": "current_turn"})
    assert turns(served.prompts[-1])[1] == ("assistant", "Yes")


@both
def test_calls_in_a_namespace_and_their_results(served, ask):
    text, *calls = ask(served, "Call", tools=[SKY]).output
    assert "All about the sky" in served.prompts[-1] and "Forecasts" in served.prompts[-1]
    assert {(call.namespace, call.name) for call in calls} == {("sky", "weather")}
    assert [json.loads(call.arguments) for call in calls] == [OSLO, ROME]
    outputs = ["Sleet", [{"type": "input_text", "text": "Sun"}, {"type": "input_text", "text": "Wind"}]]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": output}
        for call, output in zip(calls, outputs, strict=True)
    ]
    ask(served, [{"role": "user", "content": "Call"}, text, *calls, *results], tools=[SKY])
    _, _, (role, turn), *rest = turns(served.prompts[-1])
    assert role == "assistant" and turn.startswith("Wait.") and turn.index("Oslo") < turn.index("Rome")
    assert rest == [("tool", "Sleet"), ("tool", "Sun\nWind")]
    assert len(ask(served, "Call", tools=[SKY], parallel_tool_calls=False).output) == 2


def test_tools_of_one_name_are_told_apart(served):
    tools = [WEATHER, SKY, SKY | {"name": "sea"}]
    (call,) = whole(served, "Clash", tools=tools).output
    assert (call.namespace, call.name) == ("sky", "weather") and "sea__weather" in served.prompts[-1]
    whole(served, [call, {"type": "function_call_output", "call_id": call.call_id, "output": "Sleet"}], tools=tools)
    assert "sky__weather" in turns(served.prompts[-1])[1][1]
    (call,) = whole(served, "Hi", tools=tools, tool_choice={"type": "function", "name": "weather"}).output
    assert (call.namespace, call.name) == (None, "weather") and json.loads(call.arguments) in (OSLO, ROME)
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "namespace", "name": "sea"}]}
    assert whole(served, "Hi", tools=tools, tool_choice=choice).output[0].namespace == "sea"


@both
def test_a_custom_tool(served, ask):
    tools = [PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: HUNK+"}}]
    response = ask(served, "Patch", tools=tools)
    (call,) = response.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "+a\n-b")
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    ask(served, [result], tools=tools, previous_response_id=response.id)
    (_, shown), _, (_, turn), last = turns(served.prompts[-1])
    assert "start: HUNK+" in shown and '{"input": "+a\\n-b"}' in turn and last == ("tool", "Done")


def test_a_custom_tool_fits_its_regular_expression(served):
    tool = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "ab|cd"}}
    assert whole(served, "Hi", tools=[tool], tool_choice=PATCH).output[0].input in ("ab", "cd")


def test_tools_that_the_client_finds_or_adds_can_be_called(served):
    first = whole(served, "Search", tools=[SEARCH])
    (search,) = first.output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "sky"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [SKY]}
    added = {"type": "additional_tools", "role": "developer", "tools": [PATCH, {"type": "web_search"}]}
    second = whole(served, [found, added], tools=[SEARCH], previous_response_id=first.id)
    assert turns(served.prompts[-1])[-1] == ("tool", '{"tools": ["weather"]}')
    assert whole(served, "Call", previous_response_id=second.id).output[1].namespace == "sky"
    assert whole(served, "Patch", previous_response_id=second.id).output[0].type == "custom_tool_call"


def test_every_kind_of_item_reaches_the_prompt(served):
    items = [
        {
            "role": "developer",
            "content": [{"type": "input_text", "text": "<a>"}, {"type": "input_text", "text": "<b>"}],
        },
        {"type": "agent_message", "author": "<c>", "content": [{"type": "input_text", "text": "<d>"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "<e>"}], "content": None},
        {
            "role": "assistant",
            "content": [{"type": "output_text", "text": "<f>"}, {"type": "refusal", "refusal": "<g>"}],
        },
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["<h>"]}},
        {"type": "function_call_output", "call_id": "1", "output": "<i>"},
        {"type": "web_search_call", "id": "2", "status": "completed", "action": {"query": "<j>"}},
        {"type": "apply_patch_call", "call_id": "3", "operation": {"path": "<k>"}},
        {"type": "apply_patch_call_output", "call_id": "3", "status": "failed", "output": "<l>"},
        {"type": "function_call", "call_id": "4", "name": "f", "arguments": "{<m>"},
        {"type": "function_call_output", "call_id": "4", "output": "<n>"},
    ]
    whole(served, items)
    places = [served.prompts[-1].index(f"<{letter}>") for letter in "abcdefghijklmn"]
    assert places == sorted(places)


def test_text_format(served):
    class Verdict(pydantic.BaseModel):
        ok: bool

    assert isinstance(served.client.responses.parse(input="Hi", text_format=Verdict).output_parsed, Verdict)
    with served.client.responses.stream(model="any", input="Hi", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


@both
def test_logprobs(served, ask):
    (content,) = ask(served, "Hi", include=["message.output_text.logprobs"], top_logprobs=2).output[0].content
    assert [(each.token, len(each.top_logprobs)) for each in content.logprobs] == [("Hel", 2), ("lo", 2), (" there", 2)]


@both
def test_a_reply_that_is_cut_off_is_incomplete(served, ask):
    response = ask(served, "Ramble", max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.output_text) == ("incomplete", " on and on")


def test_a_failure_ends_the_stream(served, monkeypatch):
    def fail(*_):
        raise VkinferError("It went wrong.")

    monkeypatch.setattr(Generation, "push", fail)
    assert kinds(events_of(served, "Hi")) == ["created", "in_progress", "failed", "error"]
    with pytest.raises(openai.APIError, match="It went wrong"):
        streamed(served, "Hi")


@both
def test_a_conversation_goes_on_from_the_store(served, ask):
    first = ask(served, "Think", instructions="Only now.")
    second = ask(served, "Hi", previous_response_id=first.id)
    assert served.client.responses.retrieve(second.id).output_text == "Hello there"
    ask(served, [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}])
    assert turns(served.prompts[-1]) == [("assistant", "(Let me see)Yes")]
    served.client.responses.delete(first.id)
    ask(served, "Bye", previous_response_id=second.id)
    texts = [text for _, text in turns(served.prompts[-1])]
    assert texts == ["Think", "(Let me see)Yes", "Hi", "Hello there", "Bye"]
    with pytest.raises(openai.NotFoundError):
        served.client.responses.retrieve(first.id)


def test_the_store_has_nothing_for_another_key_or_without_store(served):
    stranger = served.client.with_options(api_key="two")
    for client, response in ((stranger, whole(served, "Hi")), (served.client, whole(served, "Hi", store=False))):
        with pytest.raises(openai.BadRequestError, match="not found") as caught:
            client.responses.create(input="Hi", previous_response_id=response.id)
        assert caught.value.code == "previous_response_not_found"
        with pytest.raises(openai.NotFoundError):
            client.responses.create(input=[{"id": response.output[0].id}])
        for use in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                use(response.id)


def test_references_cannot_multiply_a_request(served, monkeypatch):
    monkeypatch.setattr("vkinfer.server.dialects.responses._MOST_RECALLED_BYTES", 1 << 20)
    reply = post(served, input=[{"id": whole(served, "Hi").output[0].id}] * 6000)
    assert reply.status_code == 400 and "MiB of stored items" in reply.text


@pytest.mark.parametrize("limit", [{"most_responses": 2}, {"most_bytes": 2500}])
def test_the_store_forgets_the_least_recently_used(limit):
    store = ResponseStore(**limit)
    for id in "abc":
        store.get("a")
        store.add(id, Stored("{}", ["x" * 1000], {f"item {id}": id}))
    assert [id for id in "abc" if store.get(id)] == ["a", "c"]
    assert [store.item(f"item {id}") for id in "abc"] == ["a", None, "c"]


def test_a_response_too_large_for_the_store_evicts_nothing():
    store = ResponseStore(most_bytes=1000)
    store.add("small", Stored("{}", [], {}))
    store.add("large", Stored("x" * 1000, [], {}))
    assert store.get("small") and not store.get("large")


def test_what_is_left_out_is_named(served):
    hints = {"user": "u", "service_tier": "flex", "background": False, "truncation": "auto", "conversation": None}
    assert "X-Ignored-Parameters" not in post(served, **hints).raise_for_status().headers
    foreign = [{"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}, {"role": "user", "content": "Hi"}]
    reply = post(served, input=foreign, tools=[{"type": "web_search"}, {"type": "mcp"}], colour="red")
    assert reply.headers["X-Ignored-Parameters"] == "colour, tools.web_search, tools.mcp, input.reasoning"
    assert reply.json()["status"] == "completed" and reply.json()["tools"] == []


@pytest.mark.parametrize(
    "body, cause",
    [
        ({"input": []}, "'input'"),
        ({"input": [{"content": "Hi"}]}, "role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "as its data"),
        ({"input": [{"type": "function_call_output", "output": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
        ({"input": "x" * CONTEXT}, "context_length_exceeded"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "schema"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "name"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "built-in"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "not in 'tools'"),
    ],
)
def test_refusals(served, body, cause):
    reply = post(served, stream=True, **body)
    assert reply.status_code == 400 and reply.json()["error"]["type"] == "invalid_request_error" and cause in reply.text


@pytest.mark.parametrize("client", ["codex", "openai", "pydantic-ai"])
def test_bodies_as_clients_send_them(served, client):
    requests = json.loads(shared_file(f"clients/{client}.json").read_text("utf-8"))["requests"]
    (body,) = (request["body"] for request in requests if request["route"] == "POST /v1/responses")
    reply = served.http.post("/v1/responses", json=body)
    assert reply.status_code == 200 and '"text": "Hello there"' in reply.text
    assert reply.headers.get("X-Ignored-Parameters") == ("tools.web_search" if client == "codex" else None)
