// The K-quants: blocks of 256 weights with an f16 scale, which multiplies a small integer scale for each 16 or 32.
module blocks256;

import common.words;
import formats.format;
import formats.quantized;

/// A field of `bits` bits for each weight, in runs of 32 bytes. Each run serves `8 / bits` consecutive groups.
uint fields(Bytes runs, uint bits, uint group, uint quad)
{
    return byteFields(runs.word(group * bits / 8 * 32 + quad * 4), group * bits % 8, bits);
}

/// The header of Q2_K and Q6_K: a byte for each 16 weights, then a word with the block's f16 scales.
public struct ByteScales
{
    uint bytes;
    uint block;

    static ByteScales load(uint* headers, uint group)
    {
        ByteScales header;
        header.bytes = headers[group / 8 * 5 + group % 8 / 2];
        header.block = headers[group / 8 * 5 + 4];
        return header;
    }

    static uint bitOffset(uint group, uint half) { return group % 2 * 16 + half * 8; }
}

/// 16 bytes of 4-bit scales and mins, 64 of codes, the two f16 scales.
public struct Block2 : IBlock
{
    public static const uint GROUPS = 8;
    public static const uint BYTES = 84;
    public static const uint BITS = 2;
    public static const int ZERO = 0;
    public static const uint HEADER_BYTES = 20;

    ByteScales scales;

    public static uint headerSource(uint offset) { return offset < 16 ? offset : offset + 64; }
    public static uint codes(Bytes block, uint group, uint quad) { return fields(block.from(16), 2, group, quad); }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scales = ByteScales.load(headers, group);
        return header;
    }

    public float2 scaleAndMin(uint group, uint half)
    {
        let at = ByteScales.bitOffset(group, half);
        let small = uint2(bitfieldExtract(scales.bytes, at, 4), bitfieldExtract(scales.bytes, at + 4, 4));
        return unpackHalves(scales.block) * float2(small);
    }
}

/// 32 bytes of third bits, 64 of low bits, 12 of 6-bit scales, the f16 scale.
public struct Block3 : IBlock
{
    public static const uint GROUPS = 8;
    public static const uint BYTES = 110;
    public static const uint BITS = 3;
    public static const int ZERO = 4;
    public static const uint HEADER_BYTES = 16;

    uint4 words;

    public static uint headerSource(uint offset) { return 96 + min(offset, 12); }

    public static uint codes(Bytes block, uint group, uint quad)
    {
        return fields(block.from(32), 2, group, quad) | fields(block, 1, group, quad) << 2;
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.words = load4(headers + group / 8 * 4);
        return header;
    }

    /// Scale i has its low four bits in the nibbles of eight bytes, and its high two in the four bytes after them.
    public float2 scaleAndMin(uint group, uint half)
    {
        let i = group % 8 * 2 + half;
        let low = bitfieldExtract(i % 8 < 4 ? words.x : words.y, i % 4 * 8 + i / 8 * 4, 4);
        let high = bitfieldExtract(words.z, i % 4 * 8 + i / 4 * 2, 2);
        return { unpackHalves(words.w).x * (int(bitfieldInsert(low, high, 4, 2)) - 32), 0 };
    }
}

/// Q4_K and Q5_K: the two f16 scales, 12 bytes of 6-bit scales and mins, 32 of fifth bits in Q5_K, 128 of nibbles.
public struct Block45<let CODE_BITS : uint> : IBlock
{
    public static const uint GROUPS = 8;
    public static const uint BYTES = 16 + 32 * CODE_BITS;
    public static const uint BITS = CODE_BITS;
    public static const int ZERO = 0;
    public static const uint HEADER_BYTES = 16;

    uint4 words;

    public static uint headerSource(uint offset) { return offset; }

    public static uint codes(Bytes block, uint group, uint quad)
    {
        let nibbles = fields(block.from(BYTES - 128), 4, group, quad);
        return BITS == 4 ? nibbles : nibbles | fields(block.from(16), 1, group, quad) << 4;
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.words = load4(headers + group / 8 * 4);
        return header;
    }

    /// The 6-bit scale, and the min 16 bits above it. The first four groups have the low six bits of the bytes of a word
    /// of scales and a word of mins. The other four have those bytes' top two bits, above a nibble from the last word.
    uint smallPair(uint group)
    {
        let shifted = words.yzw >> group % 4 * 8;
        let bytes = bitfieldInsert(shifted.x, shifted.y, 16, 16);
        let late = (shifted.z & 0xff) * 0x1001 & 0x000f000f | bytes >> 2 & 0x00300030;
        return (group % 8 < 4 ? bytes : late) & 0x003f003f;
    }

    public float2 scaleAndMin(uint group, uint half)
    {
        let small = smallPair(group);
        return unpackHalves(words.x) * float2(small & 0xffff, small >> 16);
    }

    public override half2 narrowScaleAndMin(uint group, uint which)
    {
        return bit_cast<half2>(words.x) * twoFields(smallPair(group), 0x003f003f, half(1024), 0);
    }
}

/// 128 bytes of nibbles, 64 of high bits, 16 signed scales, the f16 scale.
public struct Block6 : IBlock
{
    public static const uint GROUPS = 8;
    public static const uint BYTES = 210;
    public static const uint BITS = 6;
    public static const int ZERO = 32;
    public static const uint HEADER_BYTES = 20;

    ByteScales scales;

    public static uint headerSource(uint offset) { return 192 + min(offset, 16); }

    /// Unlike the other formats' nibbles, a byte's two are 64 weights apart.
    public static uint codes(Bytes block, uint group, uint quad)
    {
        let nibbles = byteFields(block.word(group / 4 * 64 + group % 2 * 32 + quad * 4), group / 2 % 2 * 4, 4);
        return nibbles | fields(block.from(128), 2, group, quad) << 4;
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scales = ByteScales.load(headers, group);
        return header;
    }

    public float2 scaleAndMin(uint group, uint half)
    {
        let small = bitfieldExtract(int(scales.bytes), ByteScales.bitOffset(group, half), 8);
        return { unpackHalves(scales.block).x * small, 0 };
    }

    public override half2 narrowScaleAndMin(uint group, uint which)
    {
        let bytes = scales.bytes >> ByteScales.bitOffset(group, 0);
        let both = bit_cast<half2>(scales.block).x * alternateBytes(bitfieldInsert(bytes, bytes >> 8, 16, 16), 0);
        return { both[which], 0 };
    }
}

public typealias Q2_K = Quantized<Block2>;
public typealias Q3_K = Quantized<Block3>;
public typealias Q4_K = Quantized<Block45<4>>;
public typealias Q5_K = Quantized<Block45<5>>;
public typealias Q6_K = Quantized<Block6>;
