"""Replies that a test dictates or draws at random, read as the server reads a model's."""

import json

import numpy as np
import pytest

from tests.text.vocabularies import byte_level, tokenizer_of
from vkinfer.engine.events import Narrator, Reply
from vkinfer.engine.generation import Generation, Task
from vkinfer.ops.sample import Sampling
from vkinfer.text import tool_formats as formats

END = "<|im_end|>"
ENDS = [END, "<|eot_id|>", "<|eom_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>"]
ENDS += ["<｜end▁of▁sentence｜>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>"]
TAGS += ["<channel|>", "<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>", "<|tool_call|>"]
TAGS += ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
TAGS += [f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")]
TAGS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<TOOLCALL>", "</TOOLCALL>"]
TAGS += [f"<|tool_call_{name}|>" for name in ("begin", "argument_begin", "end", "start")]
TAGS += ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"]

# Exporters disagree about what kind of token a tag is, and some vocabularies spell them in pieces.
VOCABULARIES = {
    "pieces": tokenizer_of(byte_level(controls=ENDS, bos_token_id=0, eos_token_id=259)),
    "control": tokenizer_of(byte_level(controls=[*ENDS, *TAGS, "<|python_tag|>"], eos_token_id=259)),
    "user-defined": tokenizer_of(byte_level(controls=ENDS, user_defined=TAGS, eos_token_id=259)),
}
PLAIN = VOCABULARIES["pieces"]
any_vocabulary = pytest.mark.parametrize("tokenizer", VOCABULARIES.values(), ids=VOCABULARIES)

_OBJECT = '{"name": "find", "arguments": {"text": "Oslo", "count": 12}}'
_ARGUMENTS = '{"text": "Oslo", "count": 12}'
_XML = "<function=find>\n<parameter=text>\nOslo\n</parameter>\n<parameter=count>\n12\n</parameter>\n</function>"
_DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
FOUND = ("find", {"text": "Oslo", "count": 12})
WRITTEN = {
    "TAGGED_JSON": f"<tool_call>\n{_OBJECT}\n</tool_call>",
    "TAGGED_XML": f"<tool_call>\n{_XML}\n</tool_call>",
    "BARE_JSON": _OBJECT.replace("arguments", "parameters"),
    "GEMMA": '<|tool_call>call:find{text:<|"|>Oslo<|"|>,count:12}<tool_call|>',
    "HARMONY": f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{_ARGUMENTS}",
    "MISTRAL_LIST": f"[TOOL_CALLS][{_OBJECT}]",
    "MISTRAL": f"[TOOL_CALLS]find[ARGS]{_ARGUMENTS}",
    "GRANITE_3": f"<|tool_call|>[{_OBJECT}]",
    "DEEPSEEK": _DEEPSEEK % f"find<｜tool▁sep｜>{_ARGUMENTS}",
    "DEEPSEEK_R1": _DEEPSEEK % f"function<｜tool▁sep｜>find\n```json\n{_ARGUMENTS}\n```",
    "GLM": "<tool_call>find<arg_key>text</arg_key><arg_value>Oslo</arg_value>\n"
    "<arg_key>count</arg_key>\n<arg_value>12</arg_value></tool_call>",
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
    f"<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "NEMOTRON": f"<TOOLCALL>[{_OBJECT}]</TOOLCALL>",
    "LFM": "<|tool_call_start|>[find(text='Oslo', count=12)]<|tool_call_end|>",
}
"""The call `FOUND`, by the name of each format."""
any_format = pytest.mark.parametrize(
    ("format", "written"), [(getattr(formats, name), text) for name, text in WRITTEN.items()], ids=WRITTEN
)


class Replying:
    """A generation, and its events so far."""

    def __init__(self, tokenizer, limit=2000, prompt="Hi", **options):
        tokens = tokenizer.encode(prompt, special=True)
        task = Task(tokens, limit, Sampling(), ends=tokenizer.stop_tokens, is_reply=True, **options)
        self.tokenizer, self.generation, self.events = tokenizer, Generation(tokenizer, task), []
        self._narrator = Narrator(self.generation)

    def allowed(self):
        mask = self.generation.mask
        if mask is None:
            return np.arange(self.tokenizer.size)
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")[: self.tokenizer.size])

    def push(self, token):
        self.events += self._narrator.events(self.generation.push(int(token), ((int(token), 0.0),)))
        if self.generation.finish:
            self.events += self._narrator.last_events()

    def say(self, text):
        """Whether the masks let it."""
        for token in self.tokenizer.encode(text, special=True):
            if self.generation.finish:
                break
            if self.generation.mask is not None and token not in self.allowed():
                return False
            self.push(token)
        return True

    def babble(self, seed):
        """To the end, with any token that is allowed. Punctuation and tags are the likelier, so that values end."""
        random = np.random.default_rng(seed)
        weights = np.where(np.arange(self.tokenizer.size) < 256, 1.0, 60.0)
        weights[[*b'"]},<\n']] = 60
        while not self.generation.finish:
            allowed = self.allowed()
            self.push(random.choice(allowed, p=weights[allowed] / weights[allowed].sum()))
        return self.reply

    @property
    def reply(self):
        return Reply.of(self.events)

    @property
    def parts(self):
        """The reasoning, the answer and the calls."""
        reply = self.reply
        return reply.reasoning, reply.text, [(call.name, json.loads(call.arguments)) for call in reply.calls]


def dictated(tokenizer, text, **options):
    """The reply is cut short unless it has an end token."""
    replying = Replying(tokenizer, len(tokenizer.encode(text, special=True)), **options)
    assert replying.say(text)
    return replying
