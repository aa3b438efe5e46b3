// The formats with blocks of 32 weights: an f16 scale, an f16 offset in the `_1` formats, then the codes.
module blocks32;

import common.words;
import formats.format;
import formats.quantized;

/// Codes of 4 and 5 bits. The first 16 weights have the low nibbles of 16 bytes, and the rest the high ones.
/// Fifth bits, one for each weight in order, come before those bytes.
uint smallCodes(Bytes codes, uint bits, uint quad)
{
    let nibbles = byteFields(codes.word((bits - 4) * 4 + quad % 4 * 4), quad / 4 * 4, 4);
    if (bits == 4)
        return nibbles;
    let fifths = bitfieldExtract(codes.word(0), quad * 4, 4) * 0x00204081;  // bit i goes to bit 8i
    return nibbles | (fifths & byteMask(1)) << 4;
}

/// Q4_0, Q5_0 and Q8_0. Two blocks' scales share a word.
public struct Symmetric<let CODE_BITS : uint> : IBlock
{
    public static const uint GROUPS = 1;
    public static const uint BYTES = 2 + 4 * CODE_BITS;
    public static const uint BITS = CODE_BITS;
    public static const int ZERO = CODE_BITS == 8 ? 0 : 1 << (CODE_BITS - 1);
    public static const uint HEADER_BYTES = 2;

    uint scales;

    public static uint headerSource(uint offset) { return offset; }

    public static uint codes(Bytes block, uint group, uint quad)
    {
        return BITS == 8 ? block.word(2 + 4 * quad) : smallCodes(block.from(2), BITS, quad);
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scales = headers[group / 2];
        return header;
    }

    public float2 scaleAndMin(uint group, uint half) { return { unpackHalves(scales >> group % 2 * 16).x, 0 }; }
}

/// Q4_1 and Q5_1.
public struct Offset<let CODE_BITS : uint> : IBlock
{
    public static const uint GROUPS = 1;
    public static const uint BYTES = 4 + 4 * CODE_BITS;
    public static const uint BITS = CODE_BITS;
    public static const int ZERO = 0;
    public static const uint HEADER_BYTES = 4;

    uint scaleAndOffset;

    public static uint headerSource(uint offset) { return offset; }
    public static uint codes(Bytes block, uint group, uint quad) { return smallCodes(block.from(4), BITS, quad); }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scaleAndOffset = headers[group];
        return header;
    }

    public float2 scaleAndMin(uint group, uint half) { return unpackHalves(scaleAndOffset) * float2(1, -1); }
}

public typealias Q4_0 = Quantized<Symmetric<4>>;
public typealias Q5_0 = Quantized<Symmetric<5>>;
public typealias Q8_0 = Quantized<Symmetric<8>>;
public typealias Q4_1 = Quantized<Offset<4>>;
public typealias Q5_1 = Quantized<Offset<5>>;
