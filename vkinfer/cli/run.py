"""`vkinfer run`: one prompt in, one reply out. It also leads to a batch of prompts, or with no prompt to the chat."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from vkinfer.cli.asking import Asking
from vkinfer.cli.chat import converse
from vkinfer.cli.flag_groups import with_flag_groups
from vkinfer.cli.inputs import argument, input_is_waiting, is_standard_input, read_standard_input, read_text
from vkinfer.cli.loading import LoadFlags, OptionalModel
from vkinfer.cli.replies import Reply
from vkinfer.cli.reply_flags import ReplyFlags
from vkinfer.cli.terminal import write
from vkinfer.cli.views import TextView, ValueView
from vkinfer.errors import VkinferError
from vkinfer.pictures.picture import Picture


@with_flag_groups
def run(
    model: OptionalModel = None,
    question: Annotated[
        str | None, typer.Argument(metavar="QUESTION", help="The prompt. Text from -f or a pipe is put before it.")
    ] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt.")] = None,
    file: Annotated[Path | None, typer.Option("--file", "-f", metavar="PATH", help="A file with the prompt.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A JPEG, PNG, WebP or GIF to put before the prompt. It can be repeated."),
    ] = None,
    batch: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Answer each line or JSON line of this file, as JSON Lines; - is a pipe."),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Prompts of a batch that run at once.  [default: by the device]"),
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    json_schema: Annotated[
        str | None, typer.Option(metavar="JSON|FILE", help="Make the answer JSON that fits this schema.")
    ] = None,
    *,
    reply: ReplyFlags,
    loading: LoadFlags,
) -> None:
    """Answer a prompt, or a file of prompts. With no prompt, open the chat."""
    if raw and (reply.system or loading.chat_template or reply.think is not None):
        raise VkinferError(
            "--raw uses no chat template, so it can't go with --system, --think or --chat-template. Remove one."
        )
    if raw and image:
        raise VkinferError("A picture needs the chat template, so --image can't go with --raw. Remove one.")
    pictures = tuple(map(Picture.read, image or ()))
    if parallel is not None and batch is None:
        raise VkinferError("--parallel is for the prompts of --batch. Remove it.")
    if sys.stdin.isatty() and not raw and {question, prompt, file, batch, json_schema} == {None}:
        return converse(model, reply, loading, pictures=pictures)

    options = reply.request()
    if json_schema is not None:
        from vkinfer.cli.schema_file import read_schema

        options = replace(options, schema=read_schema(json_schema))
    asking = Asking(options, reply.system_prompt, reply.think, raw, pictures)
    input_is_taken = batch == "-" or any(map(is_standard_input, (file, batch, json_schema, loading.chat_template)))
    input_is_taken |= any(map(is_standard_input, image or ()))

    if batch is not None:
        from vkinfer.cli.batch import answer_batch

        if prompt is not None or file is not None:
            raise VkinferError("--batch has its own prompts, so it can't go with -p or -f. Remove one.")
        if not input_is_taken and input_is_waiting():
            raise VkinferError("Standard input has text, which only `--batch -` reads. To skip it, add </dev/null.")
        load = partial(loading.load, model, parallel, pictures=bool(pictures) or None)
        return answer_batch(batch, argument(question or "", "the question"), asking, load)

    unread = not input_is_taken and question is None and (prompt is not None or file is not None)
    text = _read_prompt(question, prompt, file, piped=not (input_is_taken or unread))
    _answer(text, asking, model, loading, watch_input=unread)


def _answer(text: str, asking: Asking, model: str | None, loading: LoadFlags, watch_input: bool) -> None:
    def refuse_waiting_input() -> None:
        """It may be meant for the model, or be the list of a `while read` loop, so neither guess is safe."""
        if watch_input and input_is_waiting():
            raise VkinferError(
                "Standard input has text, which -p and -f don't read. "
                'To join it to a question, use `vkinfer run MODEL "question"`. To leave it unread, add </dev/null.'
            )

    is_json = asking.options.schema is not None
    refuse_waiting_input()
    with loading.load(model, pictures=bool(asking.pictures)) as loaded:
        refuse_waiting_input()  # a slow program may have written by now
        generation = loaded.generation(asking.request(loaded, text))
        reply, view = Reply(loaded.ctx), ValueView() if is_json else TextView(close_line=False)
        reply.show(generation, loaded.pieces(generation), view, reasoning=asking.think is not False)
    reply.conclude(generation)
    refuse_waiting_input()
    if is_json:
        if generation.finish == "length":
            raise VkinferError("The reply reached its limit before the JSON was known to be whole. Raise -n.")
        write(f"{reply.answer.strip()}\n")


def _read_prompt(question: str | None, prompt: str | None, file: Path | None, piped: bool) -> str:
    """The file, standard input and the question, with an empty line between those that there are."""
    if prompt is not None and (question is not None or file is not None):
        raise VkinferError('There are two prompts. Give either -p or -f, or `vkinfer run MODEL "question"` without -p.')
    parts = [read_text(file)] if file else []
    if parts == [""]:
        raise VkinferError(f"{file} is empty. Give a file that holds text.")
    parts += [read_standard_input() if piped else "", argument(question or prompt or "", "the prompt")]
    if not any(parts):
        raise VkinferError(
            'The prompt is empty. Give one as in `vkinfer run MODEL "question"`, with -p or -f, or on standard input.'
        )
    return "\n\n".join(filter(None, parts))
