"""`vkinfer chat`: a conversation, on a terminal or a line a turn from a pipe."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import typer

from vkinfer.cli import replies
from vkinfer.cli.inputs import argument, decode
from vkinfer.cli.loading import CtxOption, DeviceOption, KvType, KvTypeOption, OptionalModel, TemplateOption, load_model
from vkinfer.cli.terminal import say
from vkinfer.errors import VkinferError


def chat(
    model: OptionalModel = None,
    system: replies.SystemOption = None,
    max_tokens: replies.MaxTokensOption = None,
    stop: replies.StopOption = None,
    seed: replies.SeedOption = None,
    temp: replies.TempOption = None,
    top_k: replies.TopKOption = None,
    top_p: replies.TopPOption = None,
    min_p: replies.MinPOption = None,
    repeat_penalty: replies.RepeatPenaltyOption = None,
    chat_template: TemplateOption = None,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DeviceOption = None,
) -> None:
    """Talk with a model."""
    from vkinfer.cli.chat_session import ChatSession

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
    system = argument(system or "", "--system")
    with load_model(model, ctx, device, kv_type, chat_template) as loaded:
        if loaded.template is None:
            raise VkinferError("This model has no chat template. Give it one with --chat-template, or use `run`.")
        session = ChatSession(loaded, system, options)
        typed = sys.stdin.isatty()
        if typed:
            say(f"Running on {loaded.runner.device.description.name}. /help lists the commands.", dim=True)
        session.follow(_typed_lines() if typed else _piped_lines())
    if session.failed and not typed:
        raise typer.Exit(1)


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield decode(line, "Standard input").removesuffix("\n")


def _typed_lines() -> Iterator[str]:
    """Until Ctrl-D. The editor draws on standard error, so that redirected output holds only the replies."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor = PromptSession[str](">>> ", key_bindings=keys, output=create_output(sys.stderr))
    with suppress(EOFError):
        while True:
            try:
                yield editor.prompt()
            except KeyboardInterrupt:
                say("To leave, press Ctrl-D or type /bye.", dim=True)
