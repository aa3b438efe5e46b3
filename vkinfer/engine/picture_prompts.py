"""Chats with pictures: from their messages, through the chat template, to tokens with views in their places."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from vkinfer.errors import PromptTooLong, VkinferError
from vkinfer.pictures.picture import Picture
from vkinfer.pictures.views import Cutter, Pieces, Span, View
from vkinfer.text.template import ChatTemplate
from vkinfer.text.tokenizer import Tokenizer
from vkinfer.text.turns import Message, text_of

NO_PROJECTOR = "This model reads only text, since it has no projector for pictures. Give its own with --mmproj."


def pictures_in(messages: Sequence[Message]) -> Iterator[Picture]:
    for message in messages:
        content = message.get("content") if isinstance(message, Mapping) else None
        yield from (part for part in content if isinstance(part, Picture)) if isinstance(content, list) else ()


@lru_cache(maxsize=8)  # a chat sends its pictures again with each turn
def cut(cutter: Cutter, picture: Picture) -> Pieces:
    return cutter.cut(picture.decode())


def count_tokens(cutter: Cutter, picture: Picture) -> int:
    return _tokens(cut(cutter, picture))


@dataclass
class PictureChat:
    """Encodes one chat, and any variations on it. A content that is a list may have `Picture`s among its parts."""

    template: ChatTemplate
    tokenizer: Tokenizer
    cutter: Cutter
    pieces: dict[Picture, Pieces]
    spans: tuple[Span, ...] = ()
    """Those of the prompt that was last encoded."""

    @classmethod
    def of(
        cls, messages: Sequence[Message], template: ChatTemplate, tokenizer: Tokenizer, cutter: Cutter, ctx: int
    ) -> "PictureChat":
        """Decodes the chat's pictures, but no more of them than the context could hold."""
        if messages[-1].get("role") == "assistant" and any(pictures_in(messages[-1:])):
            raise VkinferError("A message that the model is to continue can't have a picture. Put it in the user's.")
        pieces: dict[Picture, Pieces] = {}
        total = 0
        for count, picture in enumerate(pictures_in(messages), 1):
            if picture not in pieces:
                pieces[picture] = cut(cutter, picture)
            total += _tokens(pieces[picture])
            if total >= ctx:
                which = "The picture takes" if count == 1 else f"The chat's first {count} pictures take"
                raise PromptTooLong(f"{which} {total} tokens, but the context holds {ctx}. Raise --ctx, or send fewer.")
        return cls(template, tokenizer, cutter, pieces)

    def encode(self, messages: Sequence[Message], **options: Any) -> list[int]:
        """The template places the pictures if it knows of them. If not, they go where they stand in the text."""
        pictures = list(pictures_in(messages))
        with suppress(VkinferError):
            parts = [_with(message, {"type": "image"}) for message in messages]
            return self.template.encode_with(
                partial(self._tokenize, self.cutter.placeholder, pictures), parts, **options
            )
        mark = f"Picture{secrets.token_hex(8)}"
        texts = [_as_text(_with(message, mark)) for message in messages]
        return self.template.encode_with(partial(self._tokenize, mark, pictures), texts, **options)

    def _tokenize(self, placeholder: str, pictures: list[Picture], text: str, stand_ins: dict[int, str]) -> list[int]:
        """The text beside a picture is tokenized together with the text that marks it, as transformers does."""
        first, *others = text.split(placeholder)
        if len(others) != len(pictures):
            raise VkinferError("This model's chat template would leave a picture out. Put it in the user's message.")
        texts, views = [first], []
        for picture, following in zip(pictures, others, strict=True):
            for piece in (*self.pieces[picture], following):
                if isinstance(piece, View):
                    views.append(piece)
                    texts.append("")
                else:
                    texts[-1] += piece
        tokens, spans = self.tokenizer.encode_prompt(texts[0], stand_ins), []
        for view, following in zip(views, texts[1:], strict=True):
            spans.append(Span(len(tokens), view))
            tokens += [self.cutter.stand_in] * view.tokens
            tokens += self.tokenizer.encode_prompt(following, stand_ins)[self.tokenizer.add_bos :]
        self.spans = tuple(spans)
        return tokens


def without_pictures(messages: Sequence[Message]) -> list[Message]:
    return [_as_text(_with(message, "")) for message in messages]


def _tokens(pieces: Pieces) -> int:
    return sum(piece.tokens for piece in pieces if isinstance(piece, View))


def _with(message: Message, stand_in: object) -> Message:
    """The message with something else in the place of each picture."""
    if not isinstance(content := message.get("content"), list):
        return message
    return {**message, "content": [stand_in if isinstance(part, Picture) else part for part in content]}


def _as_text(message: Message) -> Message:
    return {**message, "content": text_of(message["content"])} if isinstance(message.get("content"), list) else message
