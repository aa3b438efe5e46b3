"""Loading a model: its file is checked, its devices are probed and opened, and it is put on them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from vkinfer.arch import has_head, is_head_alone
from vkinfer.engine.draft_model import require_same_vocabulary
from vkinfer.engine.embedder import Embedder
from vkinfer.engine.encoder_plan import EncoderSurvey, plan_encoder
from vkinfer.engine.encoder_runner import EncoderRunner
from vkinfer.engine.engine import Engine
from vkinfer.engine.guard import Guard, Result
from vkinfer.engine.model import Model
from vkinfer.engine.picture_encoder import PictureEncoder
from vkinfer.engine.picture_rows import PictureRows
from vkinfer.engine.pipeline import Pipeline
from vkinfer.engine.plan import Appetite, Budget, Plan, plan, plan_with_draft
from vkinfer.engine.projector import Projector, open_projector, plan_beside
from vkinfer.engine.runner import Runner
from vkinfer.engine.settings import LoadSettings
from vkinfer.engine.split import common_appetite, plan_split
from vkinfer.engine.survey import Survey
from vkinfer.errors import VkinferError, VkinferWarning
from vkinfer.files.gguf import GgufFile, is_embedder, read_gguf, require_language_model
from vkinfer.files.heads import find_head
from vkinfer.files.lora import read_adapters
from vkinfer.gpu.capabilities import configured_capabilities
from vkinfer.gpu.description import Description
from vkinfer.gpu.device import Device, find_device, find_devices
from vkinfer.gpu.findings import recall, refuse_wrong
from vkinfer.gpu.physical import physical_devices
from vkinfer.measure.check.first_use import open_probed
from vkinfer.ops.batch import StepShape
from vkinfer.ops.weights import PART_BYTES
from vkinfer.progress import Progress, silent


def load_model(
    file: GgufFile,
    settings: LoadSettings,
    wanted: int | str | None = None,
    progress: Progress = silent,
    budget: Budget | None = None,
) -> Model:
    """Put the file on the best device, or on the one whose index or name is `wanted`. A list such as "0,1" splits it.

    `budget` is for a caller that divides the device's memory itself. Left out, it is what the device has free.
    Such a caller has planned for no prediction head, so none is used.
    """
    if settings.speculate and not settings.draft and budget is None:
        settings = replace(settings, draft=_head_for(file, progress))
    surveys = _survey(file, settings)  # a bad file is refused before Vulkan is started
    return _guarded(lambda report: _load(surveys, settings, wanted, report, budget), progress)


def load_embedder(
    file: GgufFile,
    settings: LoadSettings,
    wanted: int | str | None = None,
    progress: Progress = silent,
    budget: Budget | None = None,
) -> Embedder:
    """The same for an embedding model or a reranker."""
    survey = _survey_encoder(file, settings)
    return _guarded(lambda report: _load_embedder(survey, settings, wanted, report, budget), progress)


def loader_for(file: GgufFile) -> Callable[..., Model]:
    return load_embedder if is_embedder(file) else load_model


def plan_for(file: GgufFile, settings: LoadSettings, wanted: int | str | None) -> tuple[list[str], list[Budget], Plan]:
    """The devices' names, what each has free, and how loading the file would use that. Raises what loading would."""
    # The file's faults come before the machine's.
    surveys = _survey_encoder(file, settings) if is_embedder(file) else _survey(file, settings)
    chosen = [find_device(wanted)] if is_embedder(file) else _choose_devices(wanted, settings)
    if any(recall(device).wrong for device in chosen):  # only a loaded model knows its kernels
        with warnings.catch_warnings(action="ignore", category=VkinferWarning):
            loader_for(file)(file, settings, wanted).close()
    names, budgets = [device.name for device in chosen], _budgets(chosen, settings)
    if isinstance(surveys, EncoderSurvey):
        return names, budgets, _plan_encoder(surveys, settings, chosen[0], budgets[0])[1]
    projector = open_projector(file, settings, chosen[0], None)
    return names, budgets, _plan(surveys, settings, chosen, budgets, projector)[0][0][1]


def _choose_devices(wanted: int | str | None, settings: LoadSettings) -> list[Description]:
    devices, shares = find_devices(wanted), settings.tensor_split
    if shares is not None and len(shares) != len(devices):
        raise VkinferError(
            f"--tensor-split needs one share for each device, but it has {len(shares)} and --device names "
            f"{len(devices)}. Give both alike, as in --device 0,1 --tensor-split 3,1."
        )
    return devices


def _budgets(devices: list[Description], settings: LoadSettings) -> list[Budget]:
    return [
        Budget.of(physical_devices()[device.index], settings.max_memory, devices[:at] + devices[at + 1 :])
        for at, device in enumerate(devices)
    ]


def _guarded(load: Callable[[Progress], Result], progress: Progress) -> Result:
    def report(task: str, done: int, total: int) -> None:
        Guard.require_running()
        progress(task, done, total)

    with closing(Guard()) as guard:  # the program may end while a daemon thread loads
        return guard.run(lambda: load(report))


def _head_for(file: GgufFile, progress: Progress) -> GgufFile | None:
    """The file that has the model's prediction head: its own, or one that came with it."""
    if has_head(file):
        return file
    path = find_head(file.path, progress)
    return head if path and is_head_alone(head := read_gguf(path)) else None


def _survey(file: GgufFile, settings: LoadSettings, part_bytes: int = PART_BYTES) -> list[Survey]:
    """Of the model, and of the draft model or prediction head that drafts for it, if there is one."""
    updates = read_adapters(settings.adapters, file)
    model, draft = Survey(file, settings.kv_type, part_bytes, updates=updates), settings.draft
    if draft is None:
        return [model]
    is_head = is_head_alone(draft) or (has_head(draft) and draft.path == file.path)
    require_same_vocabulary(draft, file)
    return [model, Survey(draft, settings.kv_type, part_bytes, head_of=model if is_head else None)]


def _plan(
    surveys: list[Survey],
    settings: LoadSettings,
    devices: list[Description],
    budgets: list[Budget],
    projector: Projector | str,
) -> tuple[list[tuple[Survey, Plan]], Projector | str]:
    """Each survey with its plan, and the projector that the first device has room for, or why there is none."""
    if (largest := min(device.max_allocation for device in devices)) < PART_BYTES:
        surveys = _survey(surveys[0].file, settings, largest)
    least_first = projector.layers if isinstance(projector, Projector) else 0

    def within(left: Budget, appetite: Appetite) -> Sequence[Plan]:
        if len(devices) > 1:
            return plan_split(surveys, settings, [left, *budgets[1:]], appetite, least_first)
        terms = left, appetite, settings.ctx, settings.parallel
        return plan_with_draft(surveys[0], surveys[1], *terms) if settings.draft else [plan(surveys[0], *terms)]

    appetite = common_appetite([Appetite.of(configured_capabilities(device)) for device in devices])
    plans, projector = plan_beside(projector, settings, budgets[0], appetite, within)
    return list(zip(surveys, plans, strict=True)), projector


def _load(
    surveys: list[Survey], settings: LoadSettings, wanted: int | str | None, progress: Progress, budget: Budget | None
) -> Model:
    with ExitStack() as on_failure:
        devices = _open_devices(on_failure, _choose_devices(wanted, settings), wanted, progress)
        described = [device.description for device in devices]
        surveys[0].file.require_unchanged()
        budgets = [budget] if budget else _budgets(described, settings)
        projector = open_projector(surveys[0].file, settings, described[0], progress)
        planned, projector = _plan(surveys, settings, described, budgets, projector)
        for note in planned[0][1].notes:
            warnings.warn(note, VkinferWarning, stacklevel=1)
        pictures, no_pictures = None, projector if isinstance(projector, str) else ""
        if isinstance(projector, Projector):
            pictures = PictureRows(PictureEncoder(projector, planned[0][1].ctx, devices[0], progress), len(devices))
            on_failure.enter_context(closing(pictures))
        if len(devices) == 1:
            runner = Runner(*planned[0], devices[0], progress, None, pictures)
        else:
            runner = Pipeline(*planned[0], devices, progress, pictures)
        on_failure.enter_context(closing(runner))
        draft = None
        if settings.draft:
            draft = Runner(*planned[1], runner.device, progress, runner if surveys[1].is_head else None)
            on_failure.enter_context(closing(draft))
        model = on_failure.enter_context(Model(runner, surveys[0].file.metadata, settings, draft, no_pictures))
        for each in runner.runners:
            if each.device.pipelines.wrong:
                _refuse_wrong_kernels(each, model.engine.shapes(), draft)
        on_failure.pop_all()
    return model


def _refuse_wrong_kernels(runner: Runner, shapes: list[StepShape], draft: Runner | None) -> None:
    """Builds every step of the runner's device now, since otherwise one may be built in the middle of a reply."""
    device, steps = runner.device, [runner.build(shape)[0] for shape in shapes]
    if draft and draft.device is device:
        steps += [draft.build(shape)[0] for shape in Engine(draft).shapes()]
    if runner.pictures and (encoder := runner.pictures.encoder).device is device:
        steps += [encoder.build(size)[0] for size in encoder.sizes]
    kernels = (kernel for step in steps for stage in step.stages for kernel in stage.kernels)
    refuse_wrong(device.description, device.pipelines.wrong, kernels)


def _survey_encoder(file: GgufFile, settings: LoadSettings) -> EncoderSurvey:
    if not is_embedder(file):
        require_language_model(file)
        raise VkinferError(f"{file.path} generates text, and it cannot embed texts. Use an embedding model.")
    extras = {"draft model": settings.draft, "projector": settings.mmproj, "adapter": settings.adapters}
    for name, given in (*extras.items(), ("tensor split", settings.tensor_split)):
        if given:
            raise VkinferError(f"{file.path} is an embedding model or a reranker, so it takes no {name}.")
    return EncoderSurvey(file)


def _plan_encoder(
    survey: EncoderSurvey, settings: LoadSettings, device: Description, budget: Budget
) -> tuple[EncoderSurvey, Plan]:
    if device.max_allocation < PART_BYTES:
        survey = EncoderSurvey(survey.file, device.max_allocation)
    return survey, plan_encoder(survey, budget, Appetite.of(configured_capabilities(device)), settings.ctx)


def _load_embedder(
    survey: EncoderSurvey, settings: LoadSettings, wanted: int | str | None, progress: Progress, budget: Budget | None
) -> Embedder:
    with ExitStack() as on_failure:
        (device,) = _open_devices(on_failure, [find_device(wanted)], wanted, progress)
        budget = budget or Budget.of(physical_devices()[device.description.index], settings.max_memory)
        survey, planned = _plan_encoder(survey, settings, device.description, budget)
        for note in planned.notes:
            warnings.warn(note, VkinferWarning, stacklevel=1)
        runner = on_failure.enter_context(closing(EncoderRunner(survey, planned, device, progress)))
        model = on_failure.enter_context(Embedder(runner, survey.file.metadata))
        if device.pipelines.wrong:
            stages = [stage for rows in runner.sizes for stage in runner.build(rows)[0].stages]
            refuse_wrong(device.description, device.pipelines.wrong, (each for s in stages for each in s.kernels))
        on_failure.pop_all()
    return model


def _open_devices(
    on_failure: ExitStack, chosen: list[Description], wanted: int | str | None, progress: Progress
) -> list[Device]:
    devices = [on_failure.enter_context(closing(open_probed(each.index, progress))) for each in chosen]
    if devices[0].capabilities.cpu and wanted is None:
        note = f"No GPU was found, so the model runs on the CPU, slowly ({chosen[0].name})."
        warnings.warn(note, VkinferWarning, stacklevel=1)
    return devices
