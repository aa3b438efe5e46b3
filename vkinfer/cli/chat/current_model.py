"""The model that a chat talks to, which `/model` can replace."""

from dataclasses import replace

from vkinfer.cli.loading import LoadFlags, open_file
from vkinfer.cli.progress import bars
from vkinfer.engine.model import Model
from vkinfer.engine.projector import open_projector
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.loading import load_model


class CurrentModel:
    """Holds one model at a time, so that each can have all of the GPU's memory."""

    def __init__(self, name: str | None, flags: LoadFlags, pictures: bool = False) -> None:
        settings = flags.settings(pictures=pictures)
        self._refuses_pictures = flags.no_mmproj
        self.file = open_file(name)
        self.name = name or self.file.path.stem
        self._first_path, self._settings, self._device = self.file.path, flags.with_draft(settings), flags.device
        self._model: Model | None = None

    def loaded(self) -> Model:
        """The model, which is loaded again if a switch has failed after unloading it."""
        self._model = self._model or self._load(self.file)
        return self._model

    def load_projector(self) -> None:
        """Has the model read pictures. Until a chat has one, the projector's memory is left to the model."""
        if self.loaded().plan.projector:
            return
        if self._refuses_pictures:
            raise VkinferError("--no-mmproj has left the projector out, so the model can't read pictures.")
        settings = replace(self._settings_for(self.file), mmproj=True)
        open_projector(self.file, settings, self.loaded().devices[0].description, bars)  # if there is none, all stays
        self.close()
        self._model = load_model(self.file, settings, self._device, bars)

    def switch(self, name: str) -> None:
        """If this fails, the chat keeps the model that it had."""
        file = open_file(name)
        self.close()
        self._model, self.file, self.name = self._load(file), file, name

    def close(self) -> None:
        model, self._model = self._model, None
        if model:
            model.close()

    def _load(self, file: GgufFile) -> Model:
        model = load_model(file, self._settings_for(file), self._device, bars)
        try:
            if model.template is None:
                raise VkinferError(
                    "This model has no chat template. Give it one with --chat-template, or give `run` a prompt."
                )
        except BaseException:
            model.close()
            raise
        return model

    def _settings_for(self, file: GgufFile) -> LoadSettings:
        """`--chat-template`, `--draft` and `--lora` were chosen for the first model, and would spoil another."""
        if file.path.resolve() == self._first_path.resolve():
            return self._settings
        return replace(self._settings, chat_template=None, draft=None, mmproj=False, adapters=())
