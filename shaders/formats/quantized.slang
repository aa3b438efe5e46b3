// What formats with evenly spaced weights share: weight = scale * (code - ZERO) - min, with a small integer code.
//
// GGUF scatters a group's code bits differently in every format. They are gathered once, at load, into one layout
// that word-wide masks take apart, so a format has only to say where its bits are and what its scales are.
//
// A device row is the plane of low code bits, the plane of high code bits if any, then the blocks' headers.
module quantized;

import common.words;
import formats.format;

/// A GGUF block type. A value of it holds the part of a block's header that one group needs.
public interface IBlock
{
    static const uint GROUPS;
    static const uint BYTES;
    static const uint BITS;
    static const int ZERO;

    /// The header is the block's scales, copied as they are: two bytes, or whole words.
    static const uint HEADER_BYTES;

    /// Where in the block a byte of the header is.
    static uint headerSource(uint offset);

    /// The four codes of a quad, a byte each. `group` counts within the block.
    static uint codes(Bytes block, uint group, uint quad);

    /// From a row's headers. Here and below, `group` counts within the row.
    static This load(uint* headers, uint group);

    /// (scale, min) for one half of the group.
    float2 scaleAndMin(uint group, uint half);

    half2 narrowScaleAndMin(uint group, uint which) { return half2(scaleAndMin(group, which)); }
}

/// Whole numbers from bit fields, less `zero`: two at once, and with no conversion. The fields land in the mantissa of
/// `base`, where their last bit is worth 1. A mask and an XOR are one instruction, if only one has a literal.
public half2 twoFields(uint word, uint mask, half base, int zero)
{
    return bit_cast<half2>(word & mask ^ opaque(bit_cast<uint>(half2(base)))) - (base + half(zero));
}

/// The same for signed bytes 0 and 2. 0x6480 is the half 1024 + 128, and flips their top bits to make them unsigned.
public half2 alternateBytes(uint codes, int zero)
{
    return bit_cast<half2>((codes & 0x00ff00ff) ^ opaque(0x64806480)) - half(1152 + zero);
}

/// WIDTH bits of each of a group's 32 codes, in WIDTH words: 1, 2, 4 or 8, or 0 for no plane at all.
/// A byte of a word holds the same weight of 8 / WIDTH consecutive quads.
struct BitPlane<let WIDTH : uint>
{
    uint4 words[2];

    static This load(uint* plane, uint groups, uint group)
    {
        This loaded = {};
        if (WIDTH == 1)
            loaded.words[0].x = plane[group];
        if (WIDTH == 2)
            loaded.words[0].xy = load2(plane + 2 * group);
        if (WIDTH >= 4)
            loaded.words[0] = load4(plane + 4 * group);
        if (WIDTH == 8)
            loaded.words[1] = load4(plane + 4 * (groups + group));
        return loaded;
    }

    void store(uint* plane, uint groups, uint group)
    {
        [ForceUnroll]
        for (uint i = 0; i < WIDTH; i++)
            plane[min(WIDTH, 4) * (i / 4 * groups + group) + i % 4] = words[i / 4][i % 4];
    }

    uint extract(uint quad)
    {
        let bit = quad * WIDTH;
        return byteFields(words[bit / 32][bit / 8 % 4], bit % 8, WIDTH);
    }

    [mutating]
    void insert(uint quad, uint codes)
    {
        let bit = quad * WIDTH;
        words[bit / 32][bit / 8 % 4] |= (codes & byteMask(WIDTH)) << bit % 8;
    }
}

public struct Quantized<Block : IBlock> : IFormat, IUnpacked
{
    public typealias Unpacked = This;

    static const uint LOW_BITS = 2 << (Block.BITS / 4);  // 2, 4 or 8
    static const uint HIGH_BITS = Block.BITS - LOW_BITS;

    BitPlane<LOW_BITS> low;
    BitPlane<HIGH_BITS> high;
    Block header;
    uint group;

    static uint headerStart(uint columns) { return roundUp(columns / GROUP * Block.BITS, 4); }
    static uint headerWords(uint columns) { return divideUp(columns / GROUP / Block.GROUPS * Block.HEADER_BYTES, 4); }

    public static uint rowWords(uint columns) { return roundUp(headerStart(columns) + headerWords(columns), 4); }

    [ForceInline]
    public static void repack(Bytes source, uint* row, uint columns, uint group)
    {
        let block = source.from(group / Block.GROUPS * Block.BYTES);
        BitPlane<LOW_BITS> low = {};
        BitPlane<HIGH_BITS> high = {};
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
        {
            let codes = Block.codes(block, group % Block.GROUPS, quad);
            low.insert(quad, codes);
            high.insert(quad, codes >> LOW_BITS);
        }
        let groups = columns / GROUP;
        low.store(row, groups, group);
        high.store(row + LOW_BITS * groups, groups, group);

        // No format has more than a word of header for each group, so the threads of a row copy one each.
        if (group < headerWords(columns))
        {
            let pair = uint2(headerHalfword(source, columns, 4 * group), headerHalfword(source, columns, 4 * group + 2));
            row[headerStart(columns) + group] = bitfieldInsert(pair.x, pair.y, 16, 16);
        }
    }

    static uint headerHalfword(Bytes source, uint columns, uint offset)
    {
        let block = min(offset / Block.HEADER_BYTES, columns / GROUP / Block.GROUPS - 1);
        return source.halfword(block * Block.BYTES + Block.headerSource(offset % Block.HEADER_BYTES));
    }

    public static This load(uint* row, uint columns, uint group)
    {
        let groups = columns / GROUP;
        This loaded;
        loaded.low = BitPlane<LOW_BITS>.load(row, groups, group);
        loaded.high = BitPlane<HIGH_BITS>.load(row + LOW_BITS * groups, groups, group);
        loaded.header = Block.load(row + headerStart(columns), group);
        loaded.group = group;
        return loaded;
    }

    public This unpack() { return this; }
    public override uint codes(uint quad) { return low.extract(quad) | high.extract(quad) << LOW_BITS; }

    public override uint zeroCode() { return Block.ZERO; }

    public override int2 codeRange() { return Block.BITS == 8 ? int2(-128, 128) : int2(0, (1 << Block.BITS) - 1); }

    public override uint slopeGrain() { return Block.BITS == 4 ? 16 : 1; }

    /// A high nibble is multiplied where it lies, as 16 times its code.
    public override uint2 timesSlope(uint quad, uint slope)
    {
        let word = Block.BITS == 4 ? low.words[0][quad / 2] : Block.BITS == 8 ? codes(quad) ^ 0x80808080 : codes(quad);
        let mask = Block.BITS == 4 ? 0x000f000f << quad % 2 * 4 : 0x00ff00ff;
        return (uint2(word, word >> 8) & mask) * (Block.BITS == 4 && quad % 2 == 0 ? 16 * slope : slope);
    }

    public override float2 affine(uint half)
    {
        let scales = header.scaleAndMin(group, half);
        return { scales.x, -(Block.ZERO * scales.x + scales.y) };
    }

    public float4 floats(uint quad)
    {
        let terms = affine(quad / 4);
        return float4(signedBytes(codes(quad))) * terms.x + terms.y;
    }

    public uint2 halves(uint quad)
    {
        let scales = header.narrowScaleAndMin(group, quad / 4);
        let first = fma(twoCodes(quad, 0), scales.xx, -scales.yy);
        let second = fma(twoCodes(quad, 1), scales.xx, -scales.yy);
        return { bit_cast<uint>(first), bit_cast<uint>(second) };
    }

    /// Those of bytes `byte` and `byte + 2`, less ZERO. Nibbles are taken where they are, which saves most shifts,
    /// and any high bits are moved in just above them.
    half2 twoCodes(uint quad, uint byte)
    {
        if (LOW_BITS != 4)
            return alternateBytes(codes(quad) >> 8 * byte, Block.ZERO);
        let at = quad % 2 * 4;
        let nibbles = low.words[0][quad / 2] >> 8 * byte;
        let above = high.words[0][quad * HIGH_BITS / 8];
        let from = quad * HIGH_BITS % 8 + 8 * byte;
        let moved = from > at + 4 ? above >> from - at - 4 : above << at + 4 - from;
        let mask = 0x000f000f << at;
        let word = HIGH_BITS == 0 ? nibbles : moved ^ (nibbles ^ moved) & opaque(mask);
        return twoFields(word, ((1 << Block.BITS) - 1) * 0x00010001 << at, half(1024 >> at), Block.ZERO);
    }
}
