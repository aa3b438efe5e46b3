"""The grammar of what is typed in a chat: commands, their paths, and messages of several lines."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from vkinfer.cli.tables import plain_table
from vkinfer.errors import VkinferError, VkinferWarning

COMMANDS = {
    "system": ("TEXT", "set the system prompt; alone, remove it"),
    "set": ("NAME VALUE", "change a setting, as in /set think off; alone, list them"),
    "show": ("PART", "show the system prompt, template or parameters; alone, a summary"),
    "model": ("MODEL", "go on with another model; alone, name this one"),
    "file": ("PATH", "put a text file into the next message"),
    "image": ("PATH", "put a picture into the next message"),
    "retry": ("", "answer the last message again"),
    "undo": ("", "take back the last file, picture, message, /clear or /load"),
    "clear": ("", "forget every turn, but not the system prompt"),
    "save": ("PATH", "write the chat to a JSON file"),
    "load": ("PATH", "go on with a saved chat, in place of this one"),
    "help": ("", "show this"),
    "bye": ("", "leave, as Ctrl-D does"),
}

HELP = plain_table([(f"/{name} {takes}", effect) for name, (takes, effect) in COMMANDS.items()], "<<") + (
    'Ctrl-C ends a reply. For several lines, paste them, press Alt-Enter, or put them between """ and """.\n'
    "Put a space before a message that looks like a command."
)

_ALIASES = {"?": "help", "exit": "bye", "quit": "bye"}
_COMMAND = re.compile(r"/(\w+|\?)(?:\s+(.*))?", re.DOTALL)  # so "/etc/hosts is what?" is a message
_SET_SYSTEM = re.compile(r"system(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)  # Ollama's way to say /system
_QUOTES = '"""'
_OPENING = re.compile(rf"(?:/(?:set\s+)?system\s+)?{_QUOTES}")


def parse(entry: str) -> tuple[str | None, str]:
    """A command's name and its text, or None and a message."""
    match = _COMMAND.fullmatch(entry)
    if not match:
        return None, _unquoted(entry)
    name, text = _ALIASES.get(match[1].lower(), match[1].lower()), _unquoted((match[2] or "").strip())
    if name == "set" and (system := _SET_SYSTEM.fullmatch(text)):
        return "system", _unquoted(system[1] or "")
    if name not in COMMANDS:
        raise VkinferError(f"There is no command /{match[1]}. /help lists them.")
    takes = COMMANDS[name][0]
    if text and not takes and name != "help":
        raise VkinferError(f"/{name} takes no text after it.")
    if takes == "PATH" and not text:
        raise VkinferError(f"/{name} needs the name of a file after it.")
    return name, text


def parse_as_text(entry: str) -> tuple[None, str]:
    """`parse` for piped data, in which nothing is a command: its author must not reach the user's files."""
    if (match := _COMMAND.fullmatch(entry)) and match[1] in COMMANDS:
        notice = "A piped line that looks like a command goes to the model as text. --commands would obey it."
        warnings.warn(notice, VkinferWarning, stacklevel=1)
    return None, _unquoted(entry)


def typed_path(text: str) -> Path:
    """Takes a path as it stands, or as a terminal writes a file that is dropped on it."""
    if "\0" in text:
        raise VkinferError("A file's name can't have a NUL character. Type it again.")
    if len(text) > 2 and text[0] == text[-1] in "'\"":
        text = text[1:-1]
    elif os.sep == "/":
        text = re.sub(r"\\(\W)", r"\1", text)
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises at "~nobody")


def is_unfinished(entry: str) -> bool:
    """Whether triple quotes have opened the entry and not yet closed it."""
    opening = _OPENING.match(entry)
    return opening is not None and _QUOTES not in entry[opening.end() :]


def entries(lines: Iterable[str], commands: bool) -> Iterator[str]:
    """Each line, or all those between triple quotes as one."""
    lines = iter(lines)
    for first in lines:
        gathered = [first]
        if is_unfinished(first) and (commands or first.startswith(_QUOTES)):
            for line in lines:
                gathered.append(line)
                if _QUOTES in line:
                    break
            else:
                raise VkinferError(f"The input ends inside a message that {_QUOTES} opened. Close it with {_QUOTES}.")
        yield "\n".join(gathered)


def _unquoted(text: str) -> str:
    match = re.fullmatch(rf"{_QUOTES}\n?(.*?)\n?{_QUOTES}\s*", text, re.DOTALL)
    return match[1] if match and _QUOTES not in match[1] else text
