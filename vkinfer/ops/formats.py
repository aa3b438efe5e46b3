"""The weight and KV-cache formats, each of which is a type in `shaders/formats`."""

from dataclasses import dataclass, field

from vkinfer.gpu.kernel import provide_type
from vkinfer.ops.arithmetic import divide_up, round_up
from vkinfer.ops.codebooks import table_type

GROUP = 32
_ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Format:
    name: str
    """The format's name, in GGUF and in Slang."""
    module: str
    """Its file in `shaders/formats`."""
    bits: int
    """The bits of one weight, in the planes of codes."""
    header_bytes: int = 0
    """The bytes of a block's header on the device. Only formats with integer codes have one."""
    block: int = GROUP
    extra_bytes: int = 0
    """The further bytes of a group, which lie in a plane of their own."""
    scales: int = field(default=1, repr=False)
    """How many scales a group has.

    Saved tiles are filed under a format's text, so this field and the next stay out of it.
    """
    mins: bool = field(default=False, repr=False)
    """Whether each scale has an offset beside it."""

    @property
    def quantized(self) -> bool:
        return self.header_bytes > 0

    @property
    def has_codebook(self) -> bool:
        """Whether it decodes with a table in device memory, whose address ends each row."""
        return self.module == "grids"

    def row_bytes(self, columns: int) -> int:
        """The size of a row on the device, which must agree with `rowWords` in Slang."""
        groups = divide_up(columns, GROUP)
        headers = columns // self.block * self.header_bytes + (_ADDRESS_BYTES if self.has_codebook else 0)
        planes = (groups * 4 * self.bits, groups * self.extra_bytes, headers)
        return sum(round_up(plane, 16) for plane in planes)

    def declaration(self) -> str:
        """The Slang that gives `name` its meaning. IQ4_XS, for one, is the module's `Iq4Xs` with its table."""
        lines = [f"import formats.{self.module};"]
        if self.module == "tables":
            coding = self.name.title().replace("_", "")
            lines += [table_type(self.name), f"typealias {self.name} = Coded<{coding}<{self.name}_Table>>;"]
        return "\n".join(lines)


FORMATS = {
    format.name: format
    for format in (
        Format("F32", "floats", 32),
        Format("F16", "floats", 16),
        Format("BF16", "floats", 16),
        Format("Q4_0", "blocks32", 4, 2),
        Format("Q4_1", "blocks32", 4, 4, mins=True),
        Format("Q5_0", "blocks32", 5, 2),
        Format("Q5_1", "blocks32", 5, 4, mins=True),
        Format("Q8_0", "blocks32", 8, 2),
        Format("Q2_K", "blocks256", 2, 20, block=256, scales=2, mins=True),
        Format("Q3_K", "blocks256", 3, 16, block=256, scales=2),
        Format("Q4_K", "blocks256", 4, 16, block=256, mins=True),
        Format("Q5_K", "blocks256", 5, 16, block=256, mins=True),
        Format("Q6_K", "blocks256", 6, 20, block=256, scales=2),
        Format("IQ4_NL", "tables", 4, 2),
        Format("IQ4_XS", "tables", 4, 8, block=256),
        Format("MXFP4", "tables", 4, 1),
        Format("NVFP4", "tables", 4, 4, block=64, scales=2),
        Format("IQ3_S", "grids", 2, 16, block=256, extra_bytes=4),
        Format("IQ3_XXS", "grids", 2, 2, block=256, extra_bytes=4),
        Format("IQ2_S", "grids", 2, 2, block=256, extra_bytes=2, scales=2),
        Format("IQ2_XS", "grids", 2, 2, block=256, extra_bytes=1, scales=2),
        Format("IQ2_XXS", "grids", 2, 2, block=256),
        Format("IQ1_M", "grids", 1, 8, block=256, extra_bytes=2, scales=2),
        Format("IQ1_S", "grids", 1, 2, block=256, extra_bytes=2),
        Format("TQ1_0", "ternary", 1, 8, block=256, extra_bytes=2),
        Format("TQ2_0", "ternary", 2, 2, block=256),
        Format("Q2_0", "ternary", 2, 2, block=64),
    )
}

for _format in FORMATS.values():
    provide_type(_format.name, _format.declaration)


@dataclass(frozen=True)
class KvFormat:
    bits: int
    narrow_float: str | None = None
    """The Slang type of a value, where values are stored one by one."""

    @property
    def slang_type(self) -> str:
        return f"NarrowKv<{self.narrow_float}>" if self.narrow_float else f"QuantizedKv<{self.bits}>"

    def dims(self, head: int) -> int:
        """A head's size, padded to whole matrix fragments or whole groups."""
        return round_up(head, 16 if self.narrow_float else GROUP)

    def row_bytes(self, head: int) -> int:
        """The size of a row in the cache, which must agree with `rowWords` in Slang."""
        dims = self.dims(head)
        return round_up(dims * self.bits // 8 + (0 if self.narrow_float else dims // GROUP * 4), 8)


KV_FORMATS = {"f16": KvFormat(16, "Half"), "bf16": KvFormat(16, "BFloat"), "q8_0": KvFormat(8), "q4_0": KvFormat(4)}
