"""The flags that shape a reply. They are checked before a model is loaded, so that a mistake costs no time."""

import re
from dataclasses import dataclass, fields
from typing import Annotated, Any

import typer

from vkinfer.cli.imports import uncollected
from vkinfer.cli.inputs import argument
from vkinfer.engine.request import Request, SamplingOptions
from vkinfer.errors import VkinferError

_ELSE = "[default: the model's, or else"
_BIAS = re.compile(r"(?:(\d{1,9})(?==?[+-])=?|(\d{1,9})=|(.+)=)([+-]?\d{1,6}(?:\.\d*)?|[+-]?\.\d+|-inf)", re.DOTALL)


@dataclass(frozen=True)
class SamplingFlags:
    """How tokens are drawn in `run` and `chat`, and in `serve` for a request that doesn't say. Each field is a flag."""

    seed: Annotated[
        int | None, typer.Option(metavar="N", help="The same seed gives the same reply; -1 takes a fresh one.")
    ] = None
    temperature: Annotated[
        float | None, typer.Option("--temp", metavar="T", help=f"Temperature; 0 is greedy.  {_ELSE} 0.8]")
    ] = None
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help=f"Keep the K likeliest tokens; 0 keeps all.  {_ELSE} 40]")
    ] = None
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help=f"Keep the likeliest tokens that add up to P.  {_ELSE} 0.95]")
    ] = None
    min_p: Annotated[
        float | None,
        typer.Option(metavar="P", help=f"Keep tokens at least P times as likely as the best.  {_ELSE} 0.05]"),
    ] = None
    repeat_penalty: Annotated[
        float | None, typer.Option(metavar="R", help=f"Above 1, recent tokens become less likely.  {_ELSE} 1.0]")
    ] = None
    repeat_last_n: Annotated[
        int | None, typer.Option(metavar="N", help=f"How many tokens count as recent; -1 is all.  {_ELSE} 64]")
    ] = None
    presence_penalty: Annotated[
        float | None, typer.Option(metavar="P", help="Lower the logit of a token that is in the reply.  [default: 0]")
    ] = None
    frequency_penalty: Annotated[
        float | None, typer.Option(metavar="P", help="The same, for each time that it is there.  [default: 0]")
    ] = None
    logit_bias: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TOKEN=BIAS", help="Add to the logit of a token id or a text; -inf bans. May be repeated."
        ),
    ] = None
    think: Annotated[
        bool | None,
        typer.Option("--think/--no-think", help="Switch the model's reasoning on or off.  [default: the template's]"),
    ] = None

    def options(self) -> SamplingOptions:
        return checked_sampling({field.name: getattr(self, field.name) for field in fields(SamplingOptions)})

    def biases(self) -> dict[int | str, float]:
        """From `15043=2` or `word=-inf`, and from llama.cpp's `15043+2`."""
        biases: dict[int | str, float] = {}
        for text in self.logit_bias or []:
            if not (match := _BIAS.fullmatch(argument(text, "--logit-bias"))):
                raise VkinferError(f"--logit-bias takes a token and a number, like 15043=2 or word=-inf, not {text!r}.")
            biases[match[3] or int(match[1] or match[2])] = float(match[4])
        return biases


@dataclass(frozen=True)
class ReplyFlags(SamplingFlags):
    """All that `run` and `chat` ask of a reply."""

    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")] = None
    max_tokens: Annotated[
        int | None,
        typer.Option("--max-tokens", "-n", metavar="N", min=-1, help="The most tokens in a reply; -1 is no limit."),
    ] = None
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End a reply just before this text. May be repeated.")
    ] = None
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Never draw an end token, so that a reply goes on to its limit.")
    ] = False

    @property
    def system_prompt(self) -> str:
        return argument(self.system or "", "--system")

    def request(self) -> Request:
        """A request that lacks only its prompt."""
        if self.stop and "" in self.stop:
            raise VkinferError("--stop is empty, which would end every reply at once. Remove it.")
        return Request(
            "",
            max_tokens=None if self.max_tokens == -1 else self.max_tokens,
            stop=[argument(text, "--stop") for text in self.stop or []],
            ignore_eos=self.ignore_eos,
            sampling=self.options(),
            logit_bias=self.biases(),
        )


def checked_sampling(values: dict[str, Any]) -> SamplingOptions:
    """Refuses a value that is out of range. As in llama.cpp, a seed of -1 is a fresh one, and a top-k of -1 is all."""
    with uncollected():
        from vkinfer.ops.sample import Sampling

    given = {name: value for name, value in values.items() if value is not None and (name, value) != ("seed", -1)}
    if given.get("top_k") == -1:
        given["top_k"] = 0
    Sampling(**given)
    return SamplingOptions(**given)
