"""Vision towers: a file for each kind of projector, which is the GGUF file that comes with a model to read pictures."""

from collections.abc import Callable

from vkinfer.arch.vision import gemma3, gemma4, qwen, smolvlm
from vkinfer.arch.vision.source import TowerSource
from vkinfer.arch.vision.tower import Tower
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.files.projectors import SERVED
from vkinfer.ops.weights import WeightLoader

_BUILDERS: dict[str, Callable[[TowerSource], Tower]] = {
    "idefics3": smolvlm.build,
    "qwen3vl_merger": qwen.build,
    "gemma3": gemma3.build,
    "gemma4v": gemma4.build,
    "gemma4uv": gemma4.build_unified,
}


def build_tower(projector: GgufFile, model: GgufFile, loader: WeightLoader, most_tokens: int) -> Tower:
    """Refuses a projector that isn't implemented, or isn't this model's. `most_tokens` limits views that can shrink."""
    metadata, path = projector.metadata, projector.path
    if metadata.string("general.architecture", "") != "clip":
        raise VkinferError(f"{path} is not a projector. Give the file whose name has mmproj in it.")
    if not metadata.flag("clip.has_vision_encoder", False):
        raise VkinferError(f"The projector {path} has no vision tower, so it can't read pictures.")
    kind = metadata.string("clip.vision.projector_type", metadata.string("clip.projector_type", "mlp"))
    if kind not in SERVED:
        raise VkinferError(
            f"The projector {path} is of the type {kind[:80]!r}, which is not supported. "
            f"vkinfer runs: {', '.join(SERVED)}."
        )
    build, architectures = _BUILDERS[kind], SERVED[kind]
    source = TowerSource(projector, model, loader, most_tokens)
    source.require_fit(source.model_architecture in architectures, f"it is for {', '.join(architectures)}")
    tower = build(source)
    source.refuse_unread()
    return tower
