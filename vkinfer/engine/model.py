"""The model that users hold: text in, text out."""

import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from vkinfer.engine.defaults import default_sampling
from vkinfer.engine.draft_model import DraftModel
from vkinfer.engine.drafts import Drafter, NgramDrafter
from vkinfer.engine.engine import Engine, Event
from vkinfer.engine.events import Reply
from vkinfer.engine.generation import Generation, Piece, Task
from vkinfer.engine.guard import Guard, Result
from vkinfer.engine.offline import replies
from vkinfer.engine.options import Arguments, ChatOptions, GenerateOptions, Messages, token_ids
from vkinfer.engine.picture_prompts import NO_PROJECTOR
from vkinfer.engine.plan import Plan
from vkinfer.engine.prompter import Prompt, Prompter
from vkinfer.engine.request import Chat, Request
from vkinfer.engine.runner import Runner
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.shared_cache_head import SharedCacheHead
from vkinfer.engine.stream import Stream
from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.files.metadata import Metadata
from vkinfer.gpu.device import Device
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.sample import Sampling, pack_biases
from vkinfer.pictures.views import Span
from vkinfer.text.template import ChatTemplate
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.tool_calls import Tools

if TYPE_CHECKING:
    from vkinfer.text.grammar import Grammars, Guide


class Model:
    """A language model that `vkinfer.load` has put on a device. Threads take turns at it.

    The members that docs/python.md lists are public. The rest is for vkinfer's own commands and server.
    """

    def __init__(
        self,
        runner: Runner,
        metadata: Metadata,
        settings: LoadSettings,
        draft: Runner | None = None,
        no_pictures: str = NO_PROJECTOR,
    ) -> None:
        """Once it is made, the model owns the runners and their devices, and closes them.

        `no_pictures` says why the runner reads none, if it doesn't.
        """
        self.devices, plan = [each.device for each in runner.runners], runner.plan
        self._guard = Guard(partial(_release, runner, draft))
        weakref.finalize(self, self._guard.close).atexit = False  # the guard sees to that
        self.ctx, self.vocabulary = plan.ctx, runner.network.vocabulary
        """How many tokens the context holds, and how many logits a token has."""
        self.parallel = plan.limits.parallel
        """How many sequences run at once."""
        keeps_snapshots = bool(runner.kv.states or runner.kv.window_pages)
        cutter = runner.pictures.encoder.tower.cutter if runner.pictures else no_pictures
        self.prompter = Prompter(metadata, settings.chat_template, plan.ctx, keeps_snapshots, cutter)
        self.engine = Engine(runner, _drafter(runner, draft) if draft or settings.speculate else None)
        self._turn = 0  # counts the uses of the context, so that an overtaken generation notices

    @property
    def device(self) -> Device:
        """The device, or the last of several."""
        return self.devices[-1]

    @property
    def device_name(self) -> str:
        return " and ".join(device.description.name for device in self.devices)

    @property
    def plan(self) -> Plan:
        return self.engine.runner.plan

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.tokenizer

    @property
    def template(self) -> ChatTemplate | None:
        return self.prompter.template

    @cached_property
    def sampling(self) -> Sampling:
        """The model's default sampling, which the options of `generate` and `chat` change."""
        return default_sampling(self.prompter.metadata)

    @cached_property
    def grammars(self) -> "Grammars":
        from vkinfer.text.grammar import Grammars  # imports llguidance, which most requests never need

        return Grammars(self.tokenizer, self.vocabulary)

    @cached_property
    def _allowed(self) -> NDArray[np.uint32] | None:
        """A bit for each token that the file doesn't suppress, or None if it suppresses none."""
        return self._all_but(self.tokenizer.suppressed) if self.tokenizer.suppressed else None

    def generate(
        self, prompt: str | Iterable[int], max_tokens: int | None = None, **options: Unpack[GenerateOptions]
    ) -> Stream:
        """Continue a text or token ids, until an end token, a stop string, `max_tokens` or the end of the context.

        Whatever the prompt shares with an earlier one and its continuation is not processed again.
        """
        return self._stream(Arguments(max_tokens, None, options, GenerateOptions).for_prompt(prompt))

    def chat(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        think: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> Stream:
        """Write the assistant's next message, through the model's chat template.

        After its last piece it raises `IncompleteReply` if the context cut the reply off, or if it has no answer.
        """
        return self._stream(Arguments(max_tokens, think, options, ChatOptions).for_chat(messages))

    def generate_many(
        self,
        prompts: Iterable[str | Iterable[int]],
        max_tokens: int | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Iterator[Reply | VkinferError]:
        """Continue many prompts at once. Yields their replies in order, with an error in place of one that fails."""
        arguments = Arguments(max_tokens, None, options, GenerateOptions)
        return self._many(prompts, arguments.for_prompt, arguments)

    def chat_many(
        self,
        chats: Iterable[Messages],
        max_tokens: int | None = None,
        think: bool | None = None,
        **options: Unpack[ChatOptions],
    ) -> Iterator[Reply | VkinferError]:
        """Answer many chats at once. Yields their replies in order, with an error in place of one that fails."""
        arguments = Arguments(max_tokens, think, options, ChatOptions)
        return self._many(chats, arguments.for_chat, arguments)

    def logits(self, tokens: Sequence[int], chunk: int | None = None) -> NDArray[np.float32]:
        """Compute the logits after each token, as an array of [token, vocabulary], from an empty context.

        A step takes `chunk` tokens. A chunk of 1 takes the decode path.
        """
        checked = self._checked(tokens)
        if chunk is not None and not (isinstance(chunk, Integral) and chunk >= 1):
            raise VkinferError(f"The chunk must be a whole number, at least 1 token, not {chunk!r}.")
        return self._guard.run(partial(self._logits, checked, int(chunk or len(checked))))

    def embed(
        self, texts: Iterable[str], *, truncate: bool = False, dimensions: int | None = None, normalize: bool = True
    ) -> NDArray[np.float32]:
        """Compute an embedding model's vectors, as an array with a row for each text, of length 1 if `normalize`.

        A text that is too long raises `PromptTooLong`, or with `truncate` loses its end. `dimensions` keeps only the
        first so many.
        """
        raise VkinferError("This model generates text, and it cannot embed texts. Load an embedding model.")

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> NDArray[np.float32]:
        """Compute a reranker's score of each document, in the order given. The higher, the better it answers."""
        raise VkinferError("This model generates text, and it cannot rerank. Load a reranker.")

    def warm_up(self) -> None:
        """Compiles now what the first requests would wait for."""
        self.engine.warm_up()

    def close(self) -> None:
        """Free the device's memory. Closing twice is harmless, and a thread that is generating gets an error."""
        self._guard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generation(self, request: Request, prompt: Prompt | None = None) -> Generation:
        """Makes a request ready to run. `prompt` is what the prompter makes of it, if that was done elsewhere."""
        prompt = prompt or self.prompter.prompt(request)
        return self.prepare(
            prompt.tokens,
            request.max_tokens,
            stop=request.stop,
            is_reply=isinstance(request.prompt, Chat),
            begun=prompt.begun,
            checkpoints=prompt.checkpoints,
            guide=self.grammars.guide(prompt.constraint) if prompt.constraint else None,
            tools=prompt.tools,
            alternatives=request.logprobs,
            biases={
                **prompt.biases,
                **dict.fromkeys(self.tokenizer.stop_tokens if request.ignore_eos else (), -np.inf),
            },
            echo=prompt.echo,
            pictures=prompt.pictures,
            **vars(request.sampling),
        )

    def prepare(
        self,
        prompt: Iterable[int],
        max_tokens: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        is_reply: bool = False,
        begun: str = "",
        checkpoints: Iterable[int] = (),
        guide: "Guide | None" = None,
        tools: Tools | None = None,
        alternatives: int | None = None,
        biases: Mapping[int, float] | None = None,
        echo: str | None = None,
        pictures: tuple[Span, ...] = (),
        **options: Any,
    ) -> Generation:
        """Makes a generation from token ids, and checks it now. It touches no device, so any thread may call it."""
        sampling = replace(self.sampling, **{name: value for name, value in options.items() if value is not None})
        tokens = self._checked(prompt)
        room = self.ctx - len(tokens)
        if max_tokens is not None and not (isinstance(max_tokens, Integral) and max_tokens >= 0):
            raise VkinferError(f"The most tokens to generate must be a whole number, 0 or more, not {max_tokens!r}.")
        if room == 0:
            raise PromptTooLong(f"The prompt's {len(tokens)} tokens fill the context of {self.ctx}. Raise --ctx.")
        limit = room if max_tokens is None else min(max_tokens, room)
        allowed = self._allowed
        if biases:
            self._require_known(biases)
            if banned := [token for token, bias in biases.items() if bias == -np.inf]:
                allowed = self._all_but([*banned, *self.tokenizer.suppressed])
            biases = {token: bias for token, bias in biases.items() if bias != -np.inf}
        task = Task(
            tokens,
            limit,
            sampling,
            context_limits=limit != max_tokens,
            ends=self.tokenizer.stop_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            is_reply=is_reply,
            begun=begun,
            checkpoints=frozenset(checkpoints),
            guide=guide,
            tools=tools,
            alternatives=alternatives,
            allowed=allowed,
            biases=pack_biases(biases) if biases else None,
            echo=echo,
            pictures=pictures,
        )
        return Generation(self.tokenizer, task)

    def pieces(self, generation: Generation) -> Iterator[Piece]:
        """Runs a generation alone, and yields its pieces."""
        if generation.finish:
            return
        turn, runner, total = self.take_turn(), self.engine.runner, len(generation.prompt)
        self.add(turn, generation)

        def read_prompt() -> list[Event]:
            runner.progress("Reading the prompt", min(self.engine.prefilled(generation), total - 1), total)
            if events := self.engine.step():
                runner.progress("Reading the prompt", total, total)
            return events

        while not generation.finish:
            for _, outcome in self.step(turn) if generation.count else self._during(turn, read_prompt):
                if isinstance(outcome, VkinferError):
                    raise outcome
                yield outcome

    def take_turn(self) -> int:
        """Cancels whatever the engine was doing. The number lets its holder `add` and `step`, until the next turn."""

        def take() -> int:
            self._turn += 1
            self.engine.cancel_all()
            return self._turn

        return self._guard.run(take)

    def add(self, turn: int, generation: Generation) -> None:
        self._during(turn, partial(self.engine.add, generation))

    def step(self, turn: int) -> list[Event]:
        return self._during(turn, self.engine.step)

    def _during(self, turn: int, use: Callable[[], Result]) -> Result:
        """Uses the engine under the guard, unless a later turn has been taken."""

        def checked() -> Result:
            self._require_usable()
            if turn != self._turn:
                raise VkinferError("This generation can't go on, because the model has been used since.")
            return use()

        return self._guard.run(checked)

    def _stream(self, request: Request) -> Stream:
        generation = self.generation(request)
        return Stream(generation, self.pieces(generation))

    def _many(
        self, prompts: Iterable[Any], to_request: Callable[[Any], Request], arguments: Arguments
    ) -> Iterator[Reply | VkinferError]:
        if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
            raise VkinferError(f"Give a list of prompts or chats, not a value of type {type(prompts).__name__}.")
        self.generation(arguments.request([0]))  # a wrong option is raised now, and not in the place of every reply

        def request(prompt: Any) -> Request | VkinferError:
            try:
                return to_request(prompt)
            except VkinferError as error:
                return error

        return replies(self, map(request, prompts))

    def _logits(self, tokens: list[int], chunk: int) -> NDArray[np.float32]:
        self._turn += 1
        result, done = np.empty((len(tokens), self.vocabulary), np.float32), 0
        for rows in self.engine.logits(tokens, chunk):
            result[done : done + len(rows)] = rows
            done += len(rows)
            self._require_usable()
        return result

    def _require_usable(self) -> None:
        self._guard.require_open()
        for device in self.devices:
            device.require_usable()

    def _checked(self, ids: Iterable[int]) -> list[int]:
        """Returns the ids as a list, if they fit the vocabulary and the context. Kernels check no bounds."""
        self._require_usable()
        if not (tokens := token_ids(ids)):
            raise VkinferError("The prompt is empty.")
        if len(tokens) > self.ctx:
            raise PromptTooLong(
                f"The prompt has {len(tokens)} tokens, but the context holds {self.ctx}. Shorten it, or raise --ctx."
            )
        self._require_known(tokens)
        return tokens

    def _require_known(self, tokens: Collection[int]) -> None:
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocabulary:
                raise VkinferError(f"The token id {token} is outside the model's vocabulary of {self.vocabulary}.")

    def _all_but(self, tokens: Sequence[int]) -> NDArray[np.uint32]:
        """Makes the sampler's mask that allows every token but these."""
        allowed = np.arange(round_up(self.vocabulary, 32)) < self.vocabulary
        allowed[[token for token in tokens if token < self.vocabulary]] = False
        if not allowed.any():
            raise VkinferError("Every token is banned, so the model could say nothing. Ban fewer.")
        return np.packbits(allowed, bitorder="little").view(np.uint32)


def _drafter(runner: Runner, draft: Runner | None) -> Drafter:
    if draft is None:
        return NgramDrafter(6 if runner.device.capabilities.cpu else 3)  # a dear step waits for a longer match
    return (SharedCacheHead if draft.network.reads_model_cache else DraftModel)(draft, runner)


def _release(runner: Runner, draft: Runner | None) -> None:
    for each in filter(None, (runner, draft)):
        each.close()
    for each in runner.runners:
        each.device.close()
