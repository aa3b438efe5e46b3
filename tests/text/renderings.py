"""Chats, and digests of what `transformers` makes of them with each public template.

With `transformers` installed, `python -m tests.text.renderings` records the digests again.
"""

import hashlib
import json
import re
from pathlib import Path

import jinja2

from tests.shared import SHARED

RECORD = Path(__file__).with_suffix(".json")
SETTING = {"bos_token": "<s>", "eos_token": "</s>"}


def _said(role, content, **more):
    return {"role": role, "content": content, **more}


CALL = {"id": "123456789", "type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "<a> city"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": CITY}}]
CHATS = [
    ([_said("user", "Hi")], {}),
    ([_said("user", " 1 < 2 \n"), _said("assistant", "Yes.")], {"add_generation_prompt": False}),
    (
        [_said("user", "Hi"), _said("assistant", "<think>\nHm.\n</think>\n\nHello"), _said("user", "Ça va? 🦙")],
        {"enable_thinking": True},
    ),
    (
        [_said("system", "Be brief."), _said("user", "Hi"), _said("assistant", "Hello"), _said("user", "More")],
        {"enable_thinking": False},
    ),
    (
        [
            _said("user", "Weather?"),
            _said("assistant", "", tool_calls=[CALL]),
            {"role": "tool", "name": "weather", "tool_call_id": "123456789", "content": "Rain"},
        ],
        {"tools": TOOLS},
    ),
]


def undated(path):
    return re.sub(r"strftime_now\(.*?\)", "'today'", path.read_text("utf-8"))


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _rendered_by_transformers(source, messages, variables):
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        [text], _ = render_jinja_template(
            [messages], chat_template=source, **{"add_generation_prompt": True} | SETTING | variables
        )
    except jinja2.TemplateError:
        return None
    return digest(text)


if __name__ == "__main__":
    record = {
        path.name: [_rendered_by_transformers(undated(path), *chat) for chat in CHATS]
        for path in sorted(SHARED.glob("templates/*.jinja"))
    }
    RECORD.write_text(json.dumps(record, indent=1) + "\n", "utf-8")
