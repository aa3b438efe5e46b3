"""`vkinfer run`: one prompt in, one reply out."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from vkinfer.cli import replies
from vkinfer.cli.inputs import argument, read_standard_input, read_text
from vkinfer.cli.loading import (
    CtxOption,
    DeviceOption,
    KvType,
    KvTypeOption,
    MaxMemoryOption,
    OptionalModel,
    SpeculateOption,
    TemplateOption,
    load_model,
)
from vkinfer.cli.views import TextView
from vkinfer.errors import VkinferError


def run(
    model: OptionalModel = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", metavar="PATH", help="A file with the prompt.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    system: replies.SystemOption = None,
    max_tokens: replies.MaxTokensOption = None,
    stop: replies.StopOption = None,
    seed: replies.SeedOption = None,
    temp: replies.TempOption = None,
    top_k: replies.TopKOption = None,
    top_p: replies.TopPOption = None,
    min_p: replies.MinPOption = None,
    repeat_penalty: replies.RepeatPenaltyOption = None,
    think: replies.ThinkOption = None,
    json_schema: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Make the answer JSON that fits the schema in this file.")
    ] = None,
    chat_template: TemplateOption = None,
    speculate: SpeculateOption = False,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
) -> None:
    """Answer one prompt, from -p, -f or standard input."""
    if raw and (system or chat_template or think is not None):
        raise VkinferError(
            "--raw uses no chat template, so it can't go with --system, --think or --chat-template. Remove one."
        )
    options = replies.reply_options(
        max_tokens,
        stop,
        temperature=temp,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        seed=seed,
    )
    schema = _read_schema(json_schema) if json_schema else None
    text = _read_prompt(prompt, file)
    messages = [{"role": "system", "content": argument(system, "--system")}] if system else []
    messages.append({"role": "user", "content": text})

    with load_model(model, ctx, device, kv_type, max_memory, chat_template, speculate=speculate) as loaded:
        loaded.refuse_far_too_long(text, "The prompt")
        guide = None if schema is None else loaded.grammars.value(schema)
        raw = raw or loaded.template is None
        if raw:
            if system:
                raise VkinferError("This model has no chat template to put --system in. Give it --chat-template.")
            tokens = loaded.tokenizer.encode_prompt(text)
        else:
            tokens = loaded.chat_tokens(messages, think)
        generation = loaded.prepare(tokens, is_reply=not raw, guide=guide, **options)
        stream = loaded.pieces(generation)
        replies.Reply(loaded, len(tokens), raw).show(stream, TextView(close_line=False), reasoning=think is not False)
    if guide and generation.finish == "length":
        raise VkinferError("The reply reached its limit before the JSON was known to be whole. Raise -n or --ctx.")


def _read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise VkinferError(f"{path} is not JSON: {error}.") from None
    if not isinstance(schema, dict):
        raise VkinferError(f'{path} is not a JSON schema, which is an object such as {{"type": "string"}}.')
    return schema


def _read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise VkinferError("There are two prompts. Give either -p or -f.")
    if prompt is not None:
        text = argument(prompt, "--prompt")
    elif file is not None:
        text = read_text(file)
    else:
        text = "" if sys.stdin.isatty() else read_standard_input()
    if not text:
        raise VkinferError("The prompt is empty. Give one with -p TEXT, with -f FILE or on standard input.")
    return text
