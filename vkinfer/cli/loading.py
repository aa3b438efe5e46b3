"""The arguments of every command that loads a model, and the loading itself."""

import re
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.cli.completion import model_names
from vkinfer.cli.imports import uncollected
from vkinfer.cli.inputs import argument, is_file, read_text
from vkinfer.cli.progress import bars
from vkinfer.engine.settings import LoadSettings, parse_adapter, parse_shares, parse_size
from vkinfer.errors import VkinferError
from vkinfer.text.built_in_templates import BUILT_IN

if TYPE_CHECKING:
    from vkinfer.engine.model import Model
    from vkinfer.files.gguf import GgufFile


class KvType(StrEnum):
    F16 = auto()
    BF16 = auto()
    Q8_0 = auto()
    Q4_0 = auto()


_NAMES = "A GGUF file, a Hub repository (owner/name or owner/name:Q4_K_M) or a catalog name. It may follow -m."

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help=_NAMES, autocompletion=model_names)]
OptionalModel = Annotated[
    str | None,
    typer.Argument(metavar="MODEL", help=f"{_NAMES} Left out, it is SmolLM2-135M.", autocompletion=model_names),
]
ModelArguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODEL]...", help=f"{_NAMES} Left out, it is SmolLM2-135M.", autocompletion=model_names),
]


def _token_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15})(k?)", text.strip(), re.IGNORECASE)):
        raise typer.BadParameter(f"{text!r} is not a number of tokens, such as 4096 or 8k.")
    return int(match[1]) * (1024 if match[2] else 1)


CtxOption = Annotated[
    int | None,
    typer.Option(
        "--ctx",
        "-c",
        metavar="N",
        parser=_token_count,
        help="How many tokens the context holds, such as 4096 or 8k; 0 is the model's full length.",
    ),
]
KvTypeOption = Annotated[KvType, typer.Option(case_sensitive=False, help="The format of the KV cache.")]
DeviceOption = Annotated[
    str | None, typer.Option(metavar="INDEX|NAME", help="One of `vkinfer devices`, by its index or part of its name.")
]
DevicesOption = Annotated[
    str | None,
    typer.Option(
        metavar="INDEX|NAME", help="One of `vkinfer devices`, by its index or part of its name. 0,1 splits the model."
    ),
]
TensorSplitOption = Annotated[
    str | None,
    typer.Option(metavar="N,...", help="Each device's share of the layers, such as 3,1.  [default: by free memory]"),
]


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except VkinferError as error:
        raise typer.BadParameter(str(error)) from None


MaxMemoryOption = Annotated[
    int | None, typer.Option(metavar="SIZE", parser=_size, help="The most GPU memory to use, such as 6G or 500M.")
]
SpeculateOption = Annotated[
    bool, typer.Option("--speculate", help="Draft tokens with the model's prediction head, or from the context.")
]
DraftOption = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL", help="A small model with the same vocabulary, to draft tokens.", autocompletion=model_names
    ),
]
ProjectorOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The projector that reads pictures.  [default: the model's own]")
]
LoraOption = Annotated[
    list[str] | None,
    typer.Option(metavar="PATH[:SCALE]", help="A LoRA adapter: a GGUF file or a PEFT folder. It may be repeated."),
]
TemplateOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME|FILE", help=f"A chat template in place of the model's: a Jinja file, or {', '.join(BUILT_IN)}."
    ),
]


@dataclass(frozen=True)
class LoadFlags:
    """How `run`, `chat` and `serve` load a model. Each field is a flag."""

    ctx: CtxOption = None
    kv_type: KvTypeOption = KvType.F16
    device: DevicesOption = None
    max_memory: MaxMemoryOption = None
    tensor_split: TensorSplitOption = None
    chat_template: TemplateOption = None
    speculate: SpeculateOption = False
    draft: DraftOption = None
    mmproj: ProjectorOption = None
    no_mmproj: Annotated[bool, typer.Option("--no-mmproj", help="Load no projector, and so read no pictures.")] = False
    lora: LoraOption = None

    def settings(self, parallel: int | None = LoadSettings.parallel, pictures: bool | None = None) -> LoadSettings:
        """All but the draft model, which may take a download. `pictures` says whether any will come, if known."""
        if self.no_mmproj and (self.mmproj or pictures):
            raise VkinferError("--no-mmproj can't go with --mmproj or --image. Remove one.")
        template = None if self.chat_template is None else _read_template(self.chat_template)
        settings = LoadSettings(self.ctx, self.kv_type.value, self.max_memory, parallel, self.speculate, template)
        settings = replace(settings, adapters=tuple(map(parse_adapter, self.lora or ())))
        settings = replace(settings, tensor_split=shares_of(self.tensor_split))
        return replace(settings, mmproj=False if self.no_mmproj else self.mmproj or pictures)

    def with_draft(self, settings: LoadSettings) -> LoadSettings:
        return replace(settings, draft=None if self.draft is None else open_file(self.draft))

    def load(
        self, name: str | None, parallel: int | None = LoadSettings.parallel, pictures: bool | None = False
    ) -> "Model":
        settings = self.settings(parallel, pictures)

        with uncollected():
            from vkinfer.gpu.physical import start_vulkan_early

            start_vulkan_early()

            from vkinfer import loading

        return loading.load_model(open_file(name), self.with_draft(settings), self.device, bars)


def shares_of(tensor_split: str | None) -> tuple[float, ...] | None:
    return None if tensor_split is None else parse_shares(tensor_split)


def open_file(name: str | None) -> "GgufFile":
    from vkinfer.files.gguf import read_gguf
    from vkinfer.files.hub import resolve

    return read_gguf(resolve(name, bars))


def _read_template(given: str) -> str:
    """The Jinja source that `--chat-template` stands for: a file's, a built-in one, or the argument itself."""
    if not is_file(given):
        if given in BUILT_IN:
            return BUILT_IN[given]
        if "{{" in given:
            return argument(given, "--chat-template")
        raise VkinferError(
            f"--chat-template {given!r} is neither a file nor a built-in template. Those are {', '.join(BUILT_IN)}."
        )
    template = read_text(Path(given)) + "\n"  # Jinja drops the last line ending itself
    if template.isspace():
        raise VkinferError(f"{given} is empty. Give a file that holds a Jinja chat template.")
    return template
