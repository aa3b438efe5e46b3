// What kernels know of a weight format.
//
// A row of a matrix is a run of *groups* of 32 weights, and a group is eight *quads* of 4. On the device each row is
// split into planes, one for each 16 bytes or less of a group, so that neighbouring threads, each with a group of its
// own, make aligned loads of neighbouring addresses. A row takes the bytes that it takes in GGUF, plus padding.
module format;

import common.words;

public static const uint GROUP = 32;
public static const uint QUADS = 8;

/// GGUF's bytes, which are aligned to two at best. Reads may touch the word after the last one asked for.
public struct Bytes
{
    public uint* words;
    public uint start;

    public Bytes from(uint offset) { return { words, start + offset }; }

    /// The two bytes at an even offset.
    public uint halfword(uint offset) { return bitfieldExtract(words[(start + offset) / 4], (start + offset) % 4 * 8, 16); }

    /// The four bytes at an even offset.
    public uint word(uint offset) { return bitfieldInsert(halfword(offset), halfword(offset + 2), 16, 16); }
}

/// A table in device memory that a format decodes with. Its address is kept as two words, so that it can be stored
/// and loaded as any others are.
public struct Codebook
{
    public uint2 address;

    public uint* words() { return spirv_asm { result:$$Ptr<uint> = OpBitcast $address; }; }
}

/// A group whose quads can be asked for.
public interface IUnpacked
{
    float4 floats(uint quad);

    /// The quad as two pairs of halves, in the order (0, 2), (1, 3): one mask takes alternate bytes from a word.
    uint2 halves(uint quad);

    /// The quad as signed bytes, for formats that are made of them: weight = scale * code + offset.
    uint codes(uint quad) { return 0; }

    /// The scale and offset of `codes` for each half of the group, as (scale, offset).
    float2 affine(uint half) { return float2(0); }

    /// The code of a zero weight, in the formats that have no offset but this one.
    uint zeroCode() { return 0; }

    /// The least and the greatest of `codes`.
    int2 codeRange() { return { -128, 128 }; }

    /// `timesSlope` takes its slope in units of this.
    uint slopeGrain() { return 1; }

    /// (code - the least code) * slope, in the two halves of a word: for codes 0 and 2, and for codes 1 and 3.
    uint2 timesSlope(uint quad, uint slope)
    {
        let least = uint(-codeRange().x);
        let raised = least == 0 ? codes(quad) : (codes(quad) ^ 0x80808080) - (128 - least) * byteMask(1);
        return (uint2(raised, raised >> 8) & 0x00ff00ff) * slope;
    }
}

/// One group of a row, in registers and still packed: `load` only starts the loads, so a kernel can call it long
/// before it needs the weights. `columns` is always the row's length, and a constant.
public interface IFormat
{
    associatedtype Unpacked : IUnpacked;

    /// The size of a row on the device, a multiple of 4.
    static uint rowWords(uint columns);

    /// Writes one group's share of a device row, from the same row in GGUF.
    static void repack(Bytes source, uint* row, uint columns, uint group);

    /// Completes a device row, in the formats whose rows hold their codebook's address.
    static void link(uint* row, uint columns, Codebook codebook) {}

    /// `row` must be a row that was written, even if the result is thrown away: decoding may follow that address.
    static This load(uint* row, uint columns, uint group);

    /// Does the work that the quads share. It is a step of its own because drivers don't always merge repeated work.
    Unpacked unpack();
}
