"""`vkinfer chat`: a conversation, on a terminal or a line a turn from a pipe."""

import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated

import typer

from vkinfer.cli.flag_groups import with_flag_groups
from vkinfer.cli.inputs import standard_input_lines
from vkinfer.cli.loading import LoadFlags, OptionalModel
from vkinfer.cli.reply_flags import ReplyFlags
from vkinfer.cli.terminal import say
from vkinfer.pictures.picture import Picture


@with_flag_groups
def chat(
    model: OptionalModel = None,
    commands: Annotated[
        bool, typer.Option("--commands", help="Obey /file, /save and the other commands in piped lines too.")
    ] = False,
    *,
    reply: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Talk with a model."""
    converse(model, reply, loading, commands)


def converse(
    model: str | None,
    reply: ReplyFlags,
    loading: LoadFlags,
    piped_commands: bool = False,
    pictures: Sequence[Picture] = (),
) -> None:
    """Holds a chat on standard input, until that ends or the user leaves. `pictures` go with the first message."""
    from vkinfer.cli.chat.commands import entries, parse, parse_as_text
    from vkinfer.cli.chat.current_model import CurrentModel
    from vkinfer.cli.chat.session import ChatSession
    from vkinfer.cli.chat.settings import Settings

    request, system = reply.request(), reply.system_prompt
    with closing(CurrentModel(model, loading, bool(pictures))) as current:
        settings = Settings(current.loaded().sampling, request, reply.think)
        if not sys.stdin.isatty():
            session = ChatSession(current, system, settings, confirm=lambda question: False)
            session.follow(entries(standard_input_lines(), piped_commands), parse if piped_commands else parse_as_text)
            raise typer.Exit(session.status)

        from vkinfer.cli.chat.editor import confirm, typed_entries

        say(f"Running on {current.loaded().device_name}. /help lists the commands.", dim=True)
        with closing(typed_entries()) as typed:
            ChatSession(current, system, settings, confirm, pictures).follow(typed, parse)
