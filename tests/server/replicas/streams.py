"""A long reply in each dialect, as its own client reads it."""

from contextlib import contextmanager

import anthropic
import ollama
import openai

from tests.scripted import END, write_scripted
from tests.server.serving import PATIENCE

KEY = "sesame"
ENDLESS = "Sing@"  # the template leaves the "@" last, and the reply to that never ends


def write_model(path):
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return write_scripted(path, [b"Hello", END], [b"@", b"la", b"li", b"la"], template=template, ctx=2048)


def said(text):
    return [{"role": "user", "content": text}]


def openai_client(url, key=KEY):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def chat(url, tokens):
    with openai_client(url) as client:
        for chunk in client.chat.completions.create(model="", messages=said(ENDLESS), max_tokens=tokens, stream=True):
            if text := chunk.choices[0].delta.content:
                yield text


def responses(url, tokens):
    with openai_client(url) as client:
        events = client.responses.create(model="", input=ENDLESS, max_output_tokens=tokens, stream=True)
        for number, event in enumerate(events):
            assert event.sequence_number == number
            if event.type == "response.output_text.delta":
                yield event.delta


def messages(url, tokens):
    with (
        anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE) as client,
        client.messages.stream(model="any", messages=said(ENDLESS), max_tokens=tokens) as stream,
    ):
        yield from stream.text_stream


def ollama_chat(url, tokens):
    with ollama.Client(url, headers={"Authorization": f"Bearer {KEY}"}, timeout=PATIENCE) as client:
        for chunk in client.chat("any", said(ENDLESS), stream=True, options={"num_predict": tokens}):
            yield chunk.message.content


STREAMS = [chat, responses, messages, ollama_chat]
ERRORS = openai.APIError, anthropic.APIStatusError, ollama.ResponseError


@contextmanager
def begun(dialect, url, tokens):
    """Gives the first text of a stream, and the stream."""
    stream = dialect(url, tokens)
    try:
        yield next(stream), stream
    finally:
        stream.close()
