"""Writes a reply as the Responses API's items, and as the events that stream them."""

import json
import secrets
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

from vkinfer.engine.events import CallArguments, CallEnd, CallStart, Candidate, Event, Finish, Logprobs, Reasoning, Text
from vkinfer.server.dialect import Json
from vkinfer.server.dialects.openai import error, timings
from vkinfer.server.dialects.responses.request import ResponsesBody
from vkinfer.server.dialects.responses.tools import CustomTool, SearchTool, Toolbox
from vkinfer.server.errors import ApiError
from vkinfer.server.transcript import pack_reasoning


class _PartKind(NamedTuple):
    """A kind of text in an item: its type, the item's field for it, and the names of its events."""

    type: str
    field: str
    part_event: str
    text_event: str


_ANSWER = _PartKind("output_text", "content", "content_part", "output_text")
_REASONING = _PartKind("reasoning_text", "content", "content_part", "reasoning_text")
_SUMMARY = _PartKind("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")


class Writer:
    """Turns a reply's events into those of the Responses stream, and puts the response together meanwhile.

    An item is added, gets its deltas and is done before the next begins. What the writer yields must be written before
    it goes on, since it changes those objects later.
    """

    def __init__(self, body: ResponsesBody, model: str, toolbox: Toolbox, keep: Callable[[Json], None]) -> None:
        self.response: Json = {"id": _new_id("resp"), "object": "response", "created_at": int(time.time())}
        self.response |= {"model": model, "status": "in_progress", "output": [], "background": False, **body.settings()}
        self.response |= dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        self._toolbox, self._keep, self._numbers = toolbox, keep, count()
        self._packs = "reasoning.encrypted_content" in body.include
        # A client that asks for a summary shows only that, so there the reasoning is its own summary.
        self._reasoning = _SUMMARY if body.reasoning.summary else _REASONING
        self._item: Json = {}
        self._part: Json = {}
        self._texts: list[str] = []
        self._logprobs: list[Json] = []  # those whose text hasn't come yet

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)

    def push(self, event: Event) -> Iterator[Json]:
        match event:
            case Logprobs():
                self._logprobs.append(_scored(event.chosen) | {"top_logprobs": [*map(_scored, event.likeliest)]})
            case Text():
                logprobs, self._logprobs = self._logprobs, []
                if self._item.get("type") != "message":
                    yield from self._open({"type": "message", "id": _new_id("msg"), "role": "assistant", "content": []})
                    yield from self._open_part(_ANSWER, annotations=[], logprobs=[])
                self._part["logprobs"] += logprobs
                yield self._delta(event.text, logprobs=logprobs)
            case Reasoning():
                if self._item.get("type") != "reasoning":
                    yield from self._open({"type": "reasoning", "id": _new_id("rs"), "summary": [], "content": []})
                    yield from self._open_part(self._reasoning)
                yield self._delta(event.text)
            case CallStart():
                yield from self._open_call(event)
            case CallArguments():
                self._texts.append(event.text)
                if self._item["type"] == "function_call":
                    yield self._about_item("function_call_arguments.delta", delta=event.text)
            case CallEnd():
                yield from self._close_call(event.broken)
            case Finish():
                yield from self._finish(event)

    def fail(self, failure: ApiError) -> Iterator[Json]:
        return failure_events(self.response, self._numbers, failure)

    def _finish(self, finish: Finish) -> Iterator[Json]:
        status, usage = "incomplete" if finish.reason == "length" else "completed", finish.usage
        yield from self._close_part(status)
        if status == "completed":
            self.response |= {"status": status, "completed_at": int(time.time())}
        else:
            self.response |= {"status": status, "incomplete_details": {"reason": "max_output_tokens"}}
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self.response["timings"] = timings(finish)
        self._keep(self.response)
        yield self._event(status, response=self.response)

    def _open(self, item: Json, announced: bool = True) -> Iterator[Json]:
        yield from self._close_part("completed")
        self._item, self._texts = item | {"status": "in_progress"}, []
        if announced:
            yield self._about_item("output_item.added", item=self._item)

    def _close(self, status: str) -> Iterator[Json]:
        self._item["status"] = status
        yield self._about_item("output_item.done", item=self._item)
        self.response["output"].append(self._item)
        self._item = {}

    def _open_part(self, kind: _PartKind, **fields: Any) -> Iterator[Json]:
        self._kind, self._part = kind, {"type": kind.type, "text": "", **fields}
        yield self._about_part(f"{kind.part_event}.added", part=self._part)

    def _delta(self, text: str, **fields: Any) -> Json:
        self._texts.append(text)
        return self._about_part(f"{self._kind.text_event}.delta", delta=text, **fields)

    def _close_part(self, status: str) -> Iterator[Json]:
        if not self._part:
            return
        part, kind, self._part = self._part, self._kind, {}
        part["text"], self._item[kind.field], fields = "".join(self._texts), [part], {}
        if kind is _ANSWER:
            part["logprobs"], self._logprobs = part["logprobs"] + self._logprobs, []
            fields["logprobs"] = part["logprobs"]
        elif self._packs:
            self._item["encrypted_content"] = pack_reasoning(part["text"])
        yield self._about_part(f"{kind.text_event}.done", text=part["text"], **fields)
        yield self._about_part(f"{kind.part_event}.done", part=part)
        yield from self._close(status)

    def _open_call(self, start: CallStart) -> Iterator[Json]:
        """Only a function's arguments can be passed on as they come. The other calls are held until they are whole."""
        namespace, tool = self._toolbox.tools.get(start.name, ("", None))
        names = {"name": tool.name if tool else start.name} | ({"namespace": namespace} if namespace else {})
        if isinstance(tool, SearchTool):
            item = {"type": "tool_search_call", "id": _new_id("tsc"), "execution": "client"}
        elif isinstance(tool, CustomTool):
            item = {"type": "custom_tool_call", "id": _new_id("ctc"), **names, "input": ""}
        else:
            item = {"type": "function_call", "id": _new_id("fc"), **names, "arguments": ""}
        yield from self._open(item | {"call_id": start.id}, announced=item["type"] == "function_call")

    def _close_call(self, broken: bool) -> Iterator[Json]:
        item, arguments = self._item, "".join(self._texts)
        if item["type"] == "function_call":
            item["arguments"] = arguments
            if not broken:
                yield self._about_item("function_call_arguments.done", name=item["name"], arguments=arguments)
        elif broken:
            self._item = {}
            return
        elif item["type"] == "tool_search_call":
            item["arguments"] = json.loads(arguments)
            yield self._about_item("output_item.added", item=item)
        else:
            yield self._about_item("output_item.added", item=item)
            values = list(json.loads(arguments).values())
            item["input"] = values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
            yield self._about_item("custom_tool_call_input.delta", delta=item["input"])
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        yield from self._close("incomplete" if broken else "completed")

    def _about_part(self, kind: str, **fields: Any) -> Json:
        return self._about_item(kind, **{f"{self._kind.field}_index": 0}, **fields)

    def _about_item(self, kind: str, **fields: Any) -> Json:
        named = {} if "item" in fields else {"item_id": self._item["id"]}
        return self._event(kind, output_index=len(self.response["output"]), **named, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def failure_events(response: Json, numbers: Iterator[int], failure: ApiError) -> Iterator[Json]:
    """Codex reads the first of these events, and the SDKs raise an exception on the second."""
    cause = {"code": "server_error" if failure.status >= 500 else "invalid_prompt", "message": str(failure)}
    failed = response | {"status": "failed", "error": cause}
    yield {"type": "response.failed", "sequence_number": next(numbers), "response": failed}
    yield {"type": "error", "sequence_number": next(numbers), **cause, "param": None, **error(failure)}


def _new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(16)}"


def _scored(candidate: Candidate) -> Json:
    token = candidate.data.decode(errors="backslashreplace")
    return {"token": token, "logprob": candidate.logprob, "bytes": list(candidate.data)}
