"""The tiny models that read pictures, and the chat that transformers' logits are for. See `data/pictures/make.py`."""

import io
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.engine import models
from vkinfer.engine.options import Arguments, ChatOptions

DATA = models.DATA / "pictures"
NAMES = sorted(path.stem for path in DATA.glob("*.npz"))


class Recorded(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    tokens: np.ndarray
    places: np.ndarray
    logits: np.ndarray


def recorded(name):
    with np.load(DATA / f"{name}.npz") as saved:
        return Recorded(**saved)


def load(name, ctx=1024, **options):
    return models.load(DATA / f"{name}.gguf", ctx, **options)


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": "user", "content": content}


def chat(first, second):
    return [asking(first, "What is it?"), {"role": "assistant", "content": "A cat."}, asking("And", second)]


def prompt_of(model, messages):
    return model.prompter.prompt(Arguments(1, None, {}, ChatOptions).for_chat(messages))


def file_of(image, format="PNG", **options):
    with io.BytesIO() as file:
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
        return file.getvalue()
