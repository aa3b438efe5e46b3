"""The memory plan of an embedder or a reranker: its weights, and one step's working memory, whatever it is given."""

from collections import Counter

from vkinfer.arch.encoder import Encoder, build_encoder
from vkinfer.engine.plan import Appetite, Budget, Plan
from vkinfer.engine.scheduler import Limits
from vkinfer.engine.survey import Pools, nowhere
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile
from vkinfer.gpu.memory import Buffer, padded_size
from vkinfer.ops.arithmetic import round_up
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.weights import PART_BYTES, Use, WeightLoader
from vkinfer.ops.whole_batch import most_pages

USUAL_LENGTH = 8192  # a text takes one step, so a longer limit costs gigabytes
LONGEST = 32768  # a dispatch has a workgroup for each row, and may have 65,535
_LEAST_ROWS = 128
_MOST_TEXTS = 256  # attention's workgroups each search the list of a step's texts
_ROWS_A_TEXT = 8


class EncoderSurvey:
    """The sizes of an encoder's weights and activations. Making it raises whatever loading a bad file would."""

    def __init__(self, file: GgufFile, part_bytes: int = PART_BYTES) -> None:
        self.file, self.part_bytes, self.weights = file, part_bytes, 0
        self.network = self.build(WeightLoader(self._note, part_bytes))
        matrices = (tensor.shape for name, tensor in file.tensors.items() if name.startswith(("blk.", "dense_")))
        self._floats = sum(sum(shape[-2:]) * (shape[0] if len(shape) > 2 else 1) for shape in set(matrices))

    def build(self, loader: WeightLoader) -> Encoder:
        return build_encoder(self.file, loader, KV_FORMATS["f16"])

    def scratch(self, rows: int) -> int:
        """A bound on a step's activations: every kind of layer's inputs and results, and half as much for staging."""
        return (8 << 20) + 6 * self._floats * rows

    def _note(self, size: int, use: Use) -> Buffer:
        self.weights += padded_size(size)
        return nowhere(size)


def texts_in(rows: int) -> int:
    """How many texts a step of so many rows has room for."""
    return min(rows // _ROWS_A_TEXT, _MOST_TEXTS)


def device_bytes(plan: Plan) -> int:
    return plan.weights + plan.context + plan.working


def plan_encoder(survey: EncoderSurvey, budget: Budget, appetite: Appetite, ctx: int | None) -> Plan:
    """The plan with the largest step that suits the device and fits. `ctx` is a limit on a text's tokens.

    One above the model's own is lowered to that, since a server gives all of its models the same.
    """
    if ctx is not None and ctx < 0:
        raise VkinferError(f"The context must be 0 or more tokens, not {ctx}.")
    wanted = min(USUAL_LENGTH if ctx is None else ctx or LONGEST, survey.network.longest, LONGEST)
    least = round_up(wanted, _LEAST_ROWS) if ctx else _LEAST_ROWS
    rows = max(round_up(wanted, _LEAST_ROWS), 4 * appetite.rows)  # narrow layers need many rows to fill a GPU
    while True:
        texts, length = texts_in(rows), min(wanted, rows)
        pages, limits = most_pages(rows, texts), Limits(texts, rows, rows, texts, None)
        notes = [f"Texts may have {length} tokens: no more of the model's {wanted} fit in the GPU's memory."]
        sizes = survey.weights, pages * survey.network.page, survey.scratch(rows)
        plan = Plan(length, *sizes, Counter(), Pools(pages, 0, 0), limits, notes * (length < wanted))
        if device_bytes(plan) <= budget.device:
            return plan
        if rows == least:
            raise VkinferError(
                f"The model needs {device_bytes(plan) >> 20:,} MiB for texts of {length} tokens, and there are "
                f"{budget.device >> 20:,} on the GPU. Use a smaller model, lower --ctx, or raise --max-memory."
            )
        rows = max(round_up(rows // 2, _LEAST_ROWS), least)
