// The formats in which four bits choose one of 16 unevenly spaced values: IQ4_NL, IQ4_XS, MXFP4 and NVFP4.
//
// SPIR-V has no byte permutation, and a load for each weight would cost more than the weights' own. So the table is
// applied as a circuit, to a whole group at once. A group is stored *sliced*: word b has bit b of all 32 indices.
// Each bit of a value is a function of those four words, a few logic operations. Transposing the eight results gives
// the bytes. That comes to two or three operations a weight, and no memory.
module tables;

__exported import formats.coded;

/// Written from the `gguf` package's values by vkinfer/ops/codebooks.py.
public interface ITable
{
    /// The eight bits of 32 values, from the four bits of their indices.
    static uint[8] lookUp(uint4 index);
}

/// Each bit from `clear` or from `set`, as that bit of `condition` is.
public uint choose(uint condition, uint clear, uint set) { return clear & ~condition | set & condition; }

/// Adds a quad's indices, a byte each, to a sliced group. There, weight i of quad q is bit 8i + q.
uint4 withQuad(uint4 sliced, uint quad, uint indices)
{
    return sliced | (indices >> uint4(0, 1, 2, 3) & byteMask(1)) << quad;
}

/// From nibbles in runs of RUN bytes: a run's low nibbles are consecutive weights, and its high ones follow them.
uint4 slice<let RUN : uint>(Bytes nibbles)
{
    uint4 sliced = 0;
    [ForceUnroll]
    for (uint word = 0; word < 4; word++)
    {
        let indices = nibbles.unalignedWord(4 * word);
        let quad = word + word / (RUN / 4) * (RUN / 4);
        sliced = withQuad(withQuad(sliced, quad, indices), quad + RUN / 4, indices >> 4);
    }
    return sliced;
}

/// Looks a sliced group up, and transposes the 8 x 8 bits in every byte: each round swaps blocks of half the size.
uint[QUADS] values<Table : ITable>(uint4 sliced)
{
    var words = Table.lookUp(sliced);
    [ForceUnroll]
    for (uint span = 4; span > 0; span /= 2)
    {
        let upper = opaque(span == 4 ? 0xf0f0f0f0 : span == 2 ? 0xcccccccc : 0xaaaaaaaa);
        let before = words;
        [ForceUnroll]
        for (uint i = 0; i < QUADS; i++)
            words[i] = choose(upper, before[i & ~span] >> (i & span), before[i | span] << (~i & span));
    }
    return words;
}

/// An f16 scale, 16 bytes of nibbles.
public struct Iq4Nl<Table : ITable> : ICoding
{
    public static const uint GROUPS = 1, BYTES = 18;
    public static const uint CODE_BYTES = 16, EXTRA_BYTES = 0, HEADER_BYTES = 2;

    public static Packed gather(Bytes block, uint group) { return { slice<16>(block.from(2)), 0, uint4(block.halfword(0)) }; }
    public static uint[QUADS] codes(Packed packed, uint group) { return values<Table>(packed.codes); }
    public static float scale(Packed packed, uint group, uint half) { return lowHalf(packed.header.x); }
}

/// An f16 scale, the high two bits of the groups' 6-bit scales, their low four, 128 bytes of nibbles.
public struct Iq4Xs<Table : ITable> : ICoding
{
    public static const uint GROUPS = 8, BYTES = 136;
    public static const uint CODE_BYTES = 16, EXTRA_BYTES = 0, HEADER_BYTES = 8;

    public static Packed gather(Bytes block, uint group)
    {
        return { slice<16>(block.from(8 + 16 * group)), 0, block.twoWords(0).xyxy };
    }

    public static uint[QUADS] codes(Packed packed, uint group) { return values<Table>(packed.codes); }

    public static float scale(Packed packed, uint group, uint half)
    {
        let small = bitfieldInsert(packed.header.y >> 4 * group & 15, packed.header.x >> (16 + 2 * group), 4, 2);
        return lowHalf(packed.header.x) * (int(small) - 32);
    }
}

/// An exponent, 16 bytes of 4-bit floats. The table has those floats doubled, which makes them whole numbers.
public struct Mxfp4<Table : ITable> : ICoding
{
    public static const uint GROUPS = 1, BYTES = 17;
    public static const uint CODE_BYTES = 16, EXTRA_BYTES = 0, HEADER_BYTES = 1;

    public override static int largestCode() { return 12; }
    public static Packed gather(Bytes block, uint group) { return { slice<16>(block.from(1)), 0, uint4(block.byte(0)) }; }
    public static uint[QUADS] codes(Packed packed, uint group) { return values<Table>(packed.codes); }

    /// 2^(exponent - 128), or 0 for the two exponents that would make it subnormal.
    public static float scale(Packed packed, uint group, uint half)
    {
        return asfloat((max(packed.header.x & 0xff, 1) - 1) << 23);
    }
}

/// Four 8-bit float scales, each for 16 weights, then 32 bytes of MXFP4's 4-bit floats.
public struct Nvfp4<Table : ITable> : ICoding
{
    public static const uint GROUPS = 2, BYTES = 36;
    public static const uint CODE_BYTES = 16, EXTRA_BYTES = 0, HEADER_BYTES = 4;

    public override static int largestCode() { return 12; }
    public static Packed gather(Bytes block, uint group)
    {
        return { slice<8>(block.from(4 + 16 * group)), 0, uint4(block.word(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group) { return values<Table>(packed.codes); }

    /// Four bits of exponent, biased by 7, over three of mantissa; halved for the table. Its NaN, 0x7f, counts as 0.
    public static float scale(Packed packed, uint group, uint half)
    {
        let stored = bitfieldExtract(packed.header.x, 16 * group + 8 * half, 8);
        let bits = stored == 0x7f ? 0 : stored & 0x7f;
        return bits < 8 ? bits / 1024.0 : asfloat((bits << 20) + (119 << 23));
    }
}
