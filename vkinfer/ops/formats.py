"""The weight and KV-cache formats, each of which is a type in `shaders/formats`."""

from dataclasses import dataclass

from vkinfer.ops.arithmetic import divide_up, round_up

GROUP = 32


@dataclass(frozen=True)
class Format:
    name: str
    """In GGUF and in Slang."""
    bits: int
    header_bytes: int = 0
    """Of a block on the device. Only formats with integer codes have one."""
    block: int = GROUP

    @property
    def quantized(self) -> bool:
        return self.header_bytes > 0

    def row_bytes(self, columns: int) -> int:
        """What `rowWords` gives in Slang."""
        codes = round_up(divide_up(columns, GROUP) * 4 * self.bits, 16)
        return codes + round_up(columns // self.block * self.header_bytes, 16)


FORMATS = {
    format.name: format
    for format in (
        Format("F32", 32),
        Format("F16", 16),
        Format("BF16", 16),
        Format("Q4_0", 4, 2),
        Format("Q4_1", 4, 4),
        Format("Q5_0", 5, 2),
        Format("Q5_1", 5, 4),
        Format("Q8_0", 8, 2),
        Format("Q2_K", 2, 20, block=256),
        Format("Q3_K", 3, 16, block=256),
        Format("Q4_K", 4, 16, block=256),
        Format("Q5_K", 5, 16, block=256),
        Format("Q6_K", 6, 20, block=256),
    )
}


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
        """What `rowWords` gives in Slang."""
        dims = self.dims(head)
        return round_up(dims * self.bits // 8 + (0 if self.narrow_float else dims // GROUP * 4), 8)


KV_FORMATS = {"f16": KvFormat(16, "Half"), "bf16": KvFormat(16, "BFloat"), "q8_0": KvFormat(8), "q4_0": KvFormat(4)}
