"""What `/show` prints. Its parts have the names that they have in Ollama."""

import textwrap

from vkinfer.cli.chat.conversation import Conversation
from vkinfer.cli.chat.current_model import CurrentModel
from vkinfer.cli.chat.settings import Settings
from vkinfer.cli.show import stated_licence
from vkinfer.cli.tables import byte_size, plain_table
from vkinfer.errors import VkinferError

PARTS = ("info", "system", "template", "parameters", "license")


def show(part: str, current: CurrentModel, conversation: Conversation, settings: Settings) -> str:
    match part.lower():
        case "":
            return f"{_info(current, conversation)}\n\n{settings.table()}"
        case "info":
            return _info(current, conversation)
        case "system":
            return conversation.system or "There is no system prompt."
        case "template":
            template = current.loaded().template
            assert template
            return template.source
        case "parameters":
            return settings.table()
        case "license" | "licence":
            return stated_licence(current.file.metadata) or "The model's file names no licence."
    raise VkinferError(f"/show takes one of {', '.join(PARTS)}, not {part!r}.")


def _info(current: CurrentModel, conversation: Conversation) -> str:
    model, file = current.loaded(), current.file
    rows = [
        ("model", current.name),
        ("file", f"{file.path}, {byte_size(file.size)}"),
        ("architecture", file.metadata.string("general.architecture")),
        ("device", model.device_name),
        ("context", f"{model.ctx} tokens"),
        ("turns", str(len(conversation.turns))),
        ("system", textwrap.shorten(conversation.system, 80, placeholder=" ...") or "not set"),
    ]
    return plain_table(rows, "<<").rstrip()
