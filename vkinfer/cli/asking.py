"""How `run` turns a user's text into a request."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from vkinfer.engine.request import Chat, Message, Request, content_of
from vkinfer.errors import VkinferError
from vkinfer.pictures.picture import Picture

if TYPE_CHECKING:
    from vkinfer.engine.model import Model


@dataclass(frozen=True)
class Asking:
    """All of a request but its text, as the flags of `run` give it. A record of a batch may change any of it."""

    options: Request
    """Its prompt is not used."""
    system: str = ""
    think: bool | None = None
    raw: bool = False
    pictures: tuple[Picture, ...] = ()
    """They come before the text."""

    def request(self, model: "Model", text: str) -> Request:
        """Unless it is raw, the user's text stays text, even where it spells a control token."""
        if self.raw:
            return replace(self.options, prompt=text)
        model.prompter.refuse_far_too_long(text, "The prompt")
        if model.template is None and not self.pictures:
            if self.system:
                raise VkinferError("This model has no chat template to put --system in. Give it --chat-template.")
            return replace(self.options, prompt=model.prompter.tokenize(text, special=False, bos=True))
        system = [Message("system", self.system)] if self.system else []
        question = Message("user", content_of([*self.pictures, text]))
        return replace(self.options, prompt=Chat([*system, question], think=self.think))
