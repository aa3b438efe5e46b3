// The formats that quantize 4 or 8 weights together, as the index of a point in a *grid* of 256 to 2,048: IQ3, IQ2
// and IQ1. Their blocks have 256 weights.
//
// A grid is too large for a circuit, and some drivers copy a constant array to every thread's scratch memory. So it
// is a `Codebook` of 1 to 8 KB, which stays in the first cache. vkinfer/ops/codebooks.py fills it from `gguf`.
//
// The points of IQ3 and IQ2 are magnitudes, and a word has the group's 32 signs. It is rearranged at load, so that
// a shift and a mask give a quad's signs, one in each byte. Weight i of quad q is bit 8i + `signShift(q)`.
module grids;

__exported import formats.coded;

/// An *octet* is two quads. This order gives the last weights of a group's four octets the word's top nibble.
uint signShift(uint quad) { return quad % 2 * 4 + quad / 2; }

/// From a sign for each weight, in order.
uint spreadSigns(uint signs)
{
    uint spread = 0;
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        spread |= (bitfieldExtract(signs, 4 * quad, 4) * 0x00204081 & byteMask(1)) << signShift(quad);  // bit i to 8i
    return spread;
}

/// The smaller formats make an even number of each octet's signs negative, and store only the first seven.
/// That frees the top nibble for `spare`.
uint spreadSevens(uint4 sevens, uint spare) { return spreadSigns(packBytes(int4(sevens & 0x7f))) | spare << 28; }

/// From a word in which GGUF has four times seven signs, then the group's scale.
uint spreadSevensAndScale(uint word) { return spreadSevens(word >> uint4(0, 7, 14, 21), word >> 28); }

/// Puts the eighth signs in the top nibble, as the parity of the seven nibbles below it.
uint withEighthSigns(uint sevens)
{
    var parity = sevens << 4;
    parity ^= parity << 4;
    parity ^= parity << 8;
    parity ^= parity << 16;
    return sevens & 0x0fffffff | parity & 0xf0000000;
}

/// Negates bytes by inverting them and adding one. No magnitude is 0, so nothing carries into the next byte.
uint withSigns(uint magnitudes, uint signs, uint quad)
{
    let negative = byteFields(signs, signShift(quad), 1);
    return (magnitudes ^ negative * 0xff) + negative;
}

/// An index has its low byte among the group's first code bytes, and any further bits elsewhere.
uint index(Packed packed, uint point, uint high)
{
    return bitfieldExtract(packed.codes[point / 4], point % 4 * 8, 8) | high << 8;
}

/// From a grid whose points are quads.
uint quadPoint(Packed packed, uint quad, uint high) { return packed.codebook.words()[index(packed, quad, high)]; }

/// From a grid whose points are octets. An octet's two quads make the same load, and compilers keep one.
uint octetPoint(Packed packed, uint quad, uint high)
{
    return load2(packed.codebook.words() + 2 * index(packed, quad / 2, high))[quad % 2];
}

/// From the ternary grid, whose points are octets of nibbles. All weights of an octet are an eighth above the point,
/// or with `below` an eighth under it, so this counts in eighths. Going through 128 keeps a borrow within its byte.
uint ternaryPoint(Packed packed, uint quad, uint high, uint below)
{
    let digits = byteFields(packed.codebook.words()[index(packed, quad / 2, high)], quad % 2 * 4, 2);
    return (8 * digits + (128 - 8 + 1 - 2 * below) * byteMask(1)) ^ 0x80808080;
}

/// A small scale stands for an odd multiple of the block's.
float oddMultiple(uint blockScale, uint small) { return lowHalf(blockScale) * (2 * small + 1); }

/// The f16 scale, 64 index bytes, 8 bytes of their ninth bits, 32 of signs, 4 of the groups' scales.
/// The header takes the ninth bits and both kinds of scale.
public struct Iq3S : ICoding
{
    public static const uint GROUPS = 8, BYTES = 110;
    public static const uint CODE_BYTES = 8, EXTRA_BYTES = 4, HEADER_BYTES = 16;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 15; }

    public static Packed gather(Bytes block, uint group)
    {
        let header = uint4(block.twoWords(66), block.word(106), block.halfword(0));
        return { block.twoWords(2 + 8 * group).xyxy, spreadSigns(block.word(74 + 4 * group)), header };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let ninths = (group < 4 ? packed.header.x : packed.header.y) >> group % 4 * 8;
        return eachQuad((uint quad) => withSigns(quadPoint(packed, quad, ninths >> quad & 1), packed.extra, quad));
    }

    public static float scale(Packed packed, uint group, uint half)
    {
        return oddMultiple(packed.header.w, bitfieldExtract(packed.header.z, 4 * group, 4));
    }
}

/// The f16 scale, 64 index bytes, then for each group a word of signs and scale.
public struct Iq3Xxs : ICoding
{
    public static const uint GROUPS = 8, BYTES = 98;
    public static const uint CODE_BYTES = 8, EXTRA_BYTES = 4, HEADER_BYTES = 2;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 62; }

    public static Packed gather(Bytes block, uint group)
    {
        let signs = spreadSevensAndScale(block.word(66 + 4 * group));
        return { block.twoWords(2 + 8 * group).xyxy, signs, uint4(block.halfword(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let signs = withEighthSigns(packed.extra);
        return eachQuad((uint quad) => withSigns(quadPoint(packed, quad, 0), signs, quad));
    }

    public static float scale(Packed packed, uint group, uint half) { return oddMultiple(packed.header.x, packed.extra >> 28) / 4; }
}

/// The f16 scale, 32 index bytes, 32 bytes of signs, 8 of the indices' top two bits, 8 of scales for each 16 weights.
/// A group's extra bytes are its scales, then its top bits.
public struct Iq2S : ICoding
{
    public static const uint GROUPS = 8, BYTES = 82;
    public static const uint CODE_BYTES = 8, EXTRA_BYTES = 2, HEADER_BYTES = 2;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 43; }

    public static Packed gather(Bytes block, uint group)
    {
        let codes = uint2(block.word(2 + 4 * group), spreadSigns(block.word(34 + 4 * group)));
        return { codes.xyxy, block.byte(74 + group) | block.byte(66 + group) << 8, uint4(block.halfword(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let highs = packed.extra >> 8;
        return eachQuad((uint quad) => withSigns(octetPoint(packed, quad, highs >> quad / 2 * 2 & 3), packed.codes.y, quad));
    }

    public static float scale(Packed packed, uint group, uint half)
    {
        return oddMultiple(packed.header.x, bitfieldExtract(packed.extra, 4 * half, 4)) / 8;
    }
}

/// The f16 scale, 32 halfwords with seven signs above a 9-bit index, 8 bytes of scales for each 16 weights.
/// The indices' ninth bits go to the signs' spare nibble.
public struct Iq2Xs : ICoding
{
    public static const uint GROUPS = 8, BYTES = 74;
    public static const uint CODE_BYTES = 8, EXTRA_BYTES = 1, HEADER_BYTES = 2;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 43; }

    public static Packed gather(Bytes block, uint group)
    {
        let octets = block.twoWords(2 + 8 * group).xxyy >> uint4(0, 16, 0, 16);
        let ninths = (octets >> 8 & 1) << uint4(0, 1, 2, 3);
        let codes = uint2(packBytes(int4(octets)), spreadSevens(octets >> 9, ninths.x | ninths.y | ninths.z | ninths.w));
        return { codes.xyxy, block.byte(66 + group), uint4(block.halfword(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let signs = withEighthSigns(packed.codes.y);
        return eachQuad((uint quad) => withSigns(octetPoint(packed, quad, packed.codes.y >> (28 + quad / 2) & 1), signs, quad));
    }

    public static float scale(Packed packed, uint group, uint half)
    {
        return oddMultiple(packed.header.x, bitfieldExtract(packed.extra, 4 * half, 4)) / 8;
    }
}

/// The f16 scale, then for each group four index bytes and a word of signs and scale.
public struct Iq2Xxs : ICoding
{
    public static const uint GROUPS = 8, BYTES = 66;
    public static const uint CODE_BYTES = 8, EXTRA_BYTES = 0, HEADER_BYTES = 2;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 43; }

    public static Packed gather(Bytes block, uint group)
    {
        let stored = block.twoWords(2 + 8 * group);
        return { uint4(stored.x, spreadSevensAndScale(stored.y), 0, 0), 0, uint4(block.halfword(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let signs = withEighthSigns(packed.codes.y);
        return eachQuad((uint quad) => withSigns(octetPoint(packed, quad, 0), signs, quad));
    }

    public static float scale(Packed packed, uint group, uint half) { return oddMultiple(packed.header.x, packed.codes.y >> 28) / 8; }
}

/// 32 index bytes, then a nibble for each: three more bits of index, and `below`. Last come four halfwords, each with
/// four 3-bit scales for 16 weights under a nibble of the f16 scale.
public struct Iq1M : ICoding
{
    public static const uint GROUPS = 8, BYTES = 56;
    public static const uint CODE_BYTES = 4, EXTRA_BYTES = 2, HEADER_BYTES = 8;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 9; }

    /// Each word of the header takes 24 bits of small scales, under a byte of the f16.
    public static Packed gather(Bytes block, uint group)
    {
        let stored = block.twoWords(48);
        let header = stored & 0xf0000fff | stored >> 4 & 0x00fff000 | stored << 12 & 0x0f000000;
        return { uint4(block.word(4 * group)), block.halfword(32 + 2 * group), header.xyxy };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let nibbles = packed.extra;
        return eachQuad((uint quad) => ternaryPoint(packed, quad, nibbles >> quad / 2 * 4 & 7, nibbles >> (quad / 2 * 4 + 3) & 1));
    }

    public static float scale(Packed packed, uint group, uint half)
    {
        let small = bitfieldExtract(group < 4 ? packed.header.x : packed.header.y, group % 4 * 6 + 3 * half, 3);
        return oddMultiple(packed.header.x >> 24 | packed.header.y >> 24 << 8, small) / 8;
    }
}

/// The f16 scale, 32 index bytes, then a halfword for each group: three more bits of each index, a 3-bit scale, `below`.
public struct Iq1S : ICoding
{
    public static const uint GROUPS = 8, BYTES = 50;
    public static const uint CODE_BYTES = 4, EXTRA_BYTES = 2, HEADER_BYTES = 2;
    public override static bool hasCodebook() { return true; }
    public override static int largestCode() { return 9; }

    public static Packed gather(Bytes block, uint group)
    {
        return { uint4(block.word(2 + 4 * group)), block.halfword(34 + 2 * group), uint4(block.halfword(0)) };
    }

    public static uint[QUADS] codes(Packed packed, uint group)
    {
        let below = bitfieldExtract(packed.extra, 15, 1);
        return eachQuad((uint quad) => ternaryPoint(packed, quad, packed.extra >> quad / 2 * 3 & 7, below));
    }

    public static float scale(Packed packed, uint group, uint half)
    {
        return oddMultiple(packed.header.x, bitfieldExtract(packed.extra, 12, 3)) / 8;
    }
}

public typealias IQ3_S = Coded<Iq3S>;
public typealias IQ3_XXS = Coded<Iq3Xxs>;
public typealias IQ2_S = Coded<Iq2S>;
public typealias IQ2_XS = Coded<Iq2Xs>;
public typealias IQ2_XXS = Coded<Iq2Xxs>;
public typealias IQ1_M = Coded<Iq1M>;
public typealias IQ1_S = Coded<Iq1S>;
