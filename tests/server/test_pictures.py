"""Pictures in each dialect."""

import base64

import pytest

from tests.pictures.models import DATA, file_of, recorded
from tests.server.serving import serving

pytestmark = pytest.mark.slow  # the server records all its steps

FILE = file_of(recorded("qwen3vl").first)
DATA_64 = base64.b64encode(FILE).decode()
URL = f"data:image/png;base64,{DATA_64}"
TOKENS = len("_user\n__Hi__assistant\n") + 7 * 12


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def openai(url):
    messages = user({"type": "image_url", "image_url": {"url": url, "detail": "low"}}, {"type": "text", "text": "Hi"})
    return "/v1/chat/completions", {"messages": messages, "max_tokens": 3, "temperature": 0}


def responses(url):
    items = user({"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Hi"})
    return "/v1/responses", {"input": items, "max_output_tokens": 3, "temperature": 0}


def image_block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def anthropic(data):
    messages = user(image_block(data), {"type": "text", "text": "Hi"})
    return "/v1/messages", {"messages": messages, "max_tokens": 3, "temperature": 0}


def ollama(data, route="chat"):
    asked = {"messages": [{"role": "user", "content": "Hi", "images": [data]}]}
    asked = asked if route == "chat" else {"prompt": "Hi", "images": [data]}
    return f"/api/{route}", asked | {"stream": False, "options": {"num_predict": 3, "temperature": 0}}


@pytest.fixture(scope="module")
def served():
    with serving(DATA / "qwen3vl.gguf", parallel=1, ctx=256, mmproj=None) as served:
        yield served


def post(served, route, body):
    return served.http.post(route, json=body)


def test_every_dialect_makes_the_same_prompt_and_the_picture_is_encoded_once(served):
    requests = openai(URL), responses(URL), anthropic(DATA_64), ollama(DATA_64), ollama(DATA_64, "generate")
    chat, response, message, said, generated = (post(served, *request).json() for request in requests)
    assert chat["usage"]["prompt_tokens"] == said["prompt_eval_count"] == generated["prompt_eval_count"] == TOKENS
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == TOKENS - 1
    assert message["usage"]["cache_read_input_tokens"] == TOKENS - 1
    assert chat["choices"][0]["message"]["content"] == said["message"]["content"] == generated["response"]
    assert served.model.engine.runner.pictures.encoded == 1

    later = post(
        served, "/v1/responses", {"previous_response_id": response["id"], "input": "a", "max_output_tokens": 1}
    )
    assert later.json()["usage"]["input_tokens_details"]["cached_tokens"] >= TOKENS


def test_a_tool_may_return_a_picture(served):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}

    def count(*blocks):
        result = user({"type": "tool_result", "tool_use_id": "1", "content": list(blocks)})
        messages = [*user({"type": "text", "text": "a"}), call, *result]
        return post(served, "/v1/messages/count_tokens", {"messages": messages}).json()["input_tokens"]

    text = {"type": "text", "text": "b"}
    assert count(text, image_block(DATA_64)) == count(text) + 7 * 12 + 2


@pytest.mark.parametrize("dialect", [openai, responses, anthropic, ollama])
def test_nothing_is_fetched_or_opened(served, dialect, tmp_path):
    (path := tmp_path / "a.png").write_bytes(FILE)
    for given in (str(path), path.as_uri(), f"{served.http.base_url}/health", "AAAA", DATA_64[:400]):
        response = post(served, *dialect(given))
        assert response.status_code == 400 and "picture" in response.text, given


def test_a_photo_may_be_larger_than_any_text(served):
    response = post(served, *ollama(base64.b64encode(FILE + bytes(9 << 20)).decode()))
    assert response.json()["prompt_eval_count"] == TOKENS


def test_clients_are_told(served):
    assert "vision" in post(served, "/api/show", {"model": "tiny"}).json()["capabilities"]
    assert served.http.get("/props").json()["modalities"]["vision"]
