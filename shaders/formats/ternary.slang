// The formats whose weights are -1, 0 or 1, times an f16 scale for each 256, or in Q2_0 for each 64.
module ternary;

import formats.coded;
import formats.quantized;

/// 64 bytes of 2-bit codes, in runs of 32 that serve four groups each, then the scale.
public struct TwoBitTrits : IBlock
{
    public static const uint GROUPS = 8;
    public static const uint BYTES = 66;
    public static const uint BITS = 2;
    public static const int ZERO = 1;
    public static const uint HEADER_BYTES = 2;

    uint scales;

    public static uint headerSource(uint offset) { return 64; }

    public static uint codes(Bytes block, uint group, uint quad)
    {
        return byteFields(block.word(group / 4 * 32 + quad * 4), group % 4 * 2, 2);
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scales = headers[group / 16];
        return header;
    }

    public float2 scaleAndMin(uint group, uint half) { return { lowHalf(scales >> group / 8 % 2 * 16), 0 }; }
}

/// The scale, then 16 bytes that each hold a quad's codes, from the lowest bits. The code 3 stands for 2.
public struct TwoBitQuads : IBlock
{
    public static const uint GROUPS = 2;
    public static const uint BYTES = 18;
    public static const uint BITS = 2;
    public static const int ZERO = 1;
    public static const uint HEADER_BYTES = 2;

    uint scales;

    public static uint headerSource(uint offset) { return 0; }

    public static uint codes(Bytes block, uint group, uint quad)
    {
        let byte = bitfieldExtract(block.halfword(2 + group * 8 + quad / 2 * 2), quad % 2 * 8, 8);
        return (byte | byte << 6 | byte << 12 | byte << 18) & byteMask(2);
    }

    public static This load(uint* headers, uint group)
    {
        This header;
        header.scales = headers[group / 4];
        return header;
    }

    public float2 scaleAndMin(uint group, uint half) { return { lowHalf(scales >> group / 2 % 2 * 16), 0 }; }
}

/// A byte is a fraction of 256 with five digits in base 3. This gives one digit of bytes 0 and 2.
uint digits(uint fractions, uint place)
{
    let power = place == 0 ? 1 : place == 1 ? 3 : place == 2 ? 9 : place == 3 ? 27 : 81;
    return ((fractions & 0x00ff00ff) * power & 0x00ff00ff) * 3 >> 8 & 0x00030003;
}

/// 52 bytes of five digits, or four in the last four, then the scale. GGUF spreads a byte's digits over several groups,
/// so they are packed again, by *pairs*: weights (0, 2) or (1, 3) of a quad, which `digits` gives together.
/// A group's code bytes hold ten pairs, its extra bytes five, and a nibble of the header the last.
public struct PackedTrits : ICoding
{
    public static const uint GROUPS = 8, BYTES = 54;
    public static const uint CODE_BYTES = 4, EXTRA_BYTES = 2, HEADER_BYTES = 8;

    public override static int largestCode() { return 1; }

    /// A pair from GGUF, where runs of 32, 16 and 4 bytes each give all their first digits, then all their second.
    static uint storedPair(Bytes block, uint group, uint pair)
    {
        let weight = group * GROUP + pair / 2 * 4;
        let run = weight < 160 ? uint2(0, 32) : weight < 240 ? uint2(32, 16) : uint2(48, 4);  // start and length
        let within = weight - 5 * run.x;
        return digits(block.word(run.x + within % run.y) >> pair % 2 * 8, within / run.y);
    }

    public static Packed gather(Bytes block, uint group)
    {
        Packed packed = { uint4(0), 0, uint4(block.halfword(52), 0, 0, 0) };
        uint number = 0;
        [loop]
        for (uint pair = 0; pair < 15; pair++)
        {
            number = 3 * number + storedPair(block, group, pair);
            if (pair % 5 < 4)
                continue;
            let fractions = (uint2(number & 0xffff, number >> 16) * 256 + 242) / 243;
            if (pair < 10)
                packed.codes.x |= (fractions.x | fractions.y << 16) << pair / 5 * 8;
            else
                packed.extra = fractions.x | fractions.y << 8;
            number = 0;
        }
        [loop]
        for (uint other = 0; other < GROUPS; other++)
            packed.header.y |= storedPair(block, other, 15) << 2 * other;
        return packed;
    }

    static uint pairOf(Packed packed, uint group, uint pair)
    {
        if (pair < 10)
            return digits(packed.codes.x >> pair / 5 * 8, pair % 5);
        if (pair < 15)
            return digits(bitfieldInsert(packed.extra, packed.extra >> 8, 16, 8), pair % 5);
        return packed.header.y >> 2 * group & 0x00030003;
    }

    /// One less than the digits. Going through 127 keeps a borrow within its byte.
    public static uint[QUADS] codes(Packed packed, uint group)
    {
        return eachQuad((uint quad) =>
            ((pairOf(packed, group, 2 * quad) | pairOf(packed, group, 2 * quad + 1) << 8) + byteMask(7)) ^ 0x80808080);
    }

    public static float scale(Packed packed, uint group, uint half) { return lowHalf(packed.header.x); }
}

public typealias TQ1_0 = Coded<PackedTrits>;
public typealias TQ2_0 = Quantized<TwoBitTrits>;
public typealias Q2_0 = Quantized<TwoBitQuads>;
