"""What a model needs, found by building it with no memory. That raises whatever loading a bad file would."""

import math
from typing import NamedTuple, cast

from vkinfer.arch import build_head, build_network
from vkinfer.arch.decoder import Decoder
from vkinfer.arch.segment import Segment, SegmentLoader
from vkinfer.errors import VkinferError
from vkinfer.files.gguf import GgufFile, Metadata, require_language_model
from vkinfer.files.lora import Updates
from vkinfer.gpu.memory import Block, Buffer, padded_size
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.batch import PAGE
from vkinfer.ops.formats import KV_FORMATS
from vkinfer.ops.weights import PART_BYTES, Allocate, Use, WeightLoader

_SNAPSHOTS = 2  # enough to go on with a chat, and to take its last turn back


class Pools(NamedTuple):
    """A number for each kind of memory that sequences keep."""

    pages: int
    window_pages: int
    states: int


class _Nowhere:
    address = 0


def nowhere(size: int) -> Buffer:
    """A buffer with no memory behind it, for work that is planned but never run."""
    return Buffer(cast(Block, _Nowhere), 0, size)


class Survey:
    """The sizes of a model's weights, caches and working memory.

    `part_bytes` is the size of the largest buffer that the device can allocate.

    With `head_of`, it is of the file's prediction head, which drafts for that model. `updates` are those of its
    LoRA adapters. With a `segment`, it is of that part of the model alone.
    """

    def __init__(
        self,
        file: GgufFile,
        kv_type: str,
        part_bytes: int = PART_BYTES,
        head_of: "Survey | None" = None,
        updates: Updates | None = None,
        segment: Segment | None = None,
    ) -> None:
        require_language_model(file)
        if kv_type not in KV_FORMATS:
            raise VkinferError(f"The KV cache type must be one of {', '.join(KV_FORMATS)}, not {kv_type!r}.")
        self.file, self.kv_type, self.part_bytes = file, kv_type, part_bytes
        self._updates, self.segment = updates or {}, segment
        self.buffers: list[tuple[int, Use]] = []
        self.is_head, self.has_head = head_of is not None, False
        loader = self.loader(self._note)
        network = self.build(loader, head_of.network if head_of else None)
        self.mixtures = loader.mixtures
        self.network: Decoder = network
        if head_of:
            head_of._make_room_for_head()
        self.layout, self.context = network.layout, network.context

        name = file.metadata.string("general.architecture")
        used, experts = (_most(file.metadata, f"{name}.expert{key}_count") for key in ("_used", ""))
        self.expert_share = used / max(experts, 1)
        tensors = (tensor for key, tensor in file.tensors.items() if key.startswith(("blk.", "per_layer_model")))
        shapes = {tensor.shape for tensor in tensors if len(tensor.shape) > 1}
        self._floats = sum(sum(shape[-2:]) * (2 * used if len(shape) > 2 else 1) for shape in shapes)
        self._floats += network.residual_width if network.streams > 1 else 0  # no matrix's input or result
        self._floats *= 2 if updates else 1  # an adapted matrix's results are stored before they are used
        self._logit_bytes = network.vocabulary * (16 if network.output.adapter else 12) * (not segment or segment.last)

    def of_segment(self, segment: Segment) -> "Survey":
        part = Survey(self.file, self.kv_type, self.part_bytes, updates=self._updates, segment=segment)
        if self.has_head and segment.last:
            part._make_room_for_head()
        return part

    def loader(self, allocate: Allocate) -> WeightLoader:
        """A loader for the weights that this survey is of."""
        if self.segment is None:
            return WeightLoader(allocate, self.part_bytes)
        elsewhere = WeightLoader(lambda size, use: nowhere(size), self.part_bytes)
        return SegmentLoader(allocate, self.part_bytes, self.segment, elsewhere)

    def build(self, loader: WeightLoader, model: Decoder | None = None) -> Decoder:
        """Builds the network with this loader. A prediction head shares weights with its `model`."""
        if self.is_head:
            assert model is not None
            return build_head(self.file, loader, KV_FORMATS[self.kv_type], model)
        network = build_network(self.file, loader, KV_FORMATS[self.kv_type], self._updates, self.segment)
        if self.has_head:
            network.keeps_hidden_states = True
            network.layout.keep_hidden_states(network.residual_width)
        return network

    def weights(self, *uses: Use) -> int:
        return sum(size for size, use in self.buffers if use in (uses or Use))

    def scratch(self, rows: int, outputs: int) -> int:
        """A bound on a step's activations: every kind of layer's inputs and results, and half as much for staging."""
        return (8 << 20) + 6 * self._floats * max(rows, outputs) + (self._logit_bytes + (32 << 10)) * outputs

    def context_scratch(self, rows: int, ctx: int) -> int:
        """What a step needs beyond that for each position of the context, as sparse attention does for its scores."""
        return math.ceil(self.context.scratch_per_position * rows * round_up(ctx, PAGE))

    def pools(self, ctx: int, rows: int) -> Pools:
        """What one sequence needs to fill a context in steps of that many rows, and to be taken up again later."""
        layout = self.layout
        pages = divide_up(ctx, PAGE) + 1  # the last is copied when it is shared
        in_window = divide_up(layout.window, PAGE) + 1
        window_pages = min(2 * in_window + rows // PAGE + 1, pages) if layout.window_page else 0
        return Pools(pages, window_pages, 1 + _SNAPSHOTS if layout.state else 0)

    def bytes(self, pools: Pools) -> int:
        sizes = self.layout.page, self.layout.window_page, self.layout.state
        return sum(count * padded_size(size) for count, size in zip(pools, sizes, strict=True))

    def _make_room_for_head(self) -> None:
        self.has_head = True
        self.layout.keep_hidden_states(self.network.residual_width)

    def _note(self, size: int, use: Use) -> Buffer:
        self.buffers.append((padded_size(size), use))
        return nowhere(size)


def _most(metadata: Metadata, key: str) -> int:
    """A count, or the largest of those that the blocks each have."""
    return int(metadata.array(key).max(initial=0)) if metadata.is_array(key) else metadata.integer(key, 0)
