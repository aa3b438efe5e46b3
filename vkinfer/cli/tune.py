"""`vkinfer tune`: finding the fastest tiles for a model on this device."""

from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from vkinfer.cli.loading import CtxOption, DeviceOption, KvType, KvTypeOption, MaxMemoryOption, ModelArgument, open_file
from vkinfer.cli.progress import bars
from vkinfer.cli.terminal import say, write
from vkinfer.engine.settings import LoadSettings
from vkinfer.errors import VkinferError

if TYPE_CHECKING:
    from vkinfer.measure.tune import Outcome

# Rows are printed as they come, so the widths are fixed.
_ROW = "{:<12}  {:<24}  {:>9}  {:>9}  {:>9}  {}\n"


def tune(
    model: ModelArgument,
    parallel: Annotated[int, typer.Option(metavar="N", min=1, help="Also tune for this many sequences at once.")] = 1,
    ctx: CtxOption = None,
    kv_type: KvTypeOption = KvType.F16,
    device: DeviceOption = None,
    max_memory: MaxMemoryOption = None,
) -> None:
    """Find and keep the fastest tiles for a model."""
    from vkinfer.engine.steps import DECODE_ROWS
    from vkinfer.gpu.device import find_device
    from vkinfer.loading import load_model
    from vkinfer.measure import tune as tuning

    least = 1 + min(count + depth for count, depth in tuning.STEPS)
    if ctx and ctx < least:
        raise VkinferError(f"Tuning needs a context of at least {least} tokens, not {ctx}. Raise --ctx.")
    file = open_file(model)
    trained = file.metadata.integer(f"{file.metadata.string('general.architecture')}.context_length", tuning.CONTEXT)
    settings = LoadSettings(ctx or max(least, min(tuning.CONTEXT, trained)), kv_type.value, max_memory, parallel)
    find_device(device)  # which refuses several
    with load_model(file, settings, device, bars) as loaded:
        write(_ROW.format("step", "layer", "ms before", "ms after", "wrong", "tile"))
        most = loaded.engine.scheduler.limits.parallel
        counts = {min(count, most) for count in DECODE_ROWS} - {1}
        batched = tuple((count, 0) for count in sorted(counts))
        for outcome in chain(tuning.tune(loaded), tuning.tune(loaded, batched, decodes=True)):
            write(_row(outcome))
        say(f"These tiles will be used from now on with {loaded.device.description.name}.")


def _row(outcome: "Outcome") -> str:
    before, after = next(iter(outcome.seconds.values())), outcome.seconds[outcome.winner]
    step = f"{outcome.tokens} @ d{outcome.depth}"
    wrong = f"{len(outcome.wrong)} of {len(outcome.wrong) + len(outcome.seconds)}"
    return _ROW.format(step, outcome.layer, f"{before * 1e3:.3f}", f"{after * 1e3:.3f}", wrong, outcome.winner)
