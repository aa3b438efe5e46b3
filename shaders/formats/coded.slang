// What formats share whose weights take work to decode: weight = scale * code, where the signed byte `code` comes
// from a table, a grid or a packed number. Spelling the codes out at load, as `Quantized` does, would take up to twice
// the memory, so they are decoded as they are used.
//
// A device row is three planes: the groups' code bytes, the groups' extra bytes if any, and the blocks' headers.
// If the format has a codebook, the row's last two words are its address.
module coded;

__exported import common.words;
__exported import formats.format;
import formats.quantized;

/// What one group needs of its block. Past each part's size, the bits are undefined.
public struct Packed
{
    public uint4 codes;
    public uint extra;
    public uint4 header;
    public Codebook codebook = { uint2(0) };
}

/// A GGUF block type. Here `group` counts within the block.
public interface ICoding
{
    static const uint GROUPS;
    static const uint BYTES;

    // The sizes of the parts of `Packed`, each a power of two or 0.
    static const uint CODE_BYTES;
    static const uint EXTRA_BYTES;
    static const uint HEADER_BYTES;

    static bool hasCodebook() { return false; }

    /// No code is further from zero.
    static int largestCode() { return 128; }

    /// Runs once, at load. The header must be the same for all groups of a block.
    static Packed gather(Bytes block, uint group);

    /// Each quad as signed bytes.
    static uint[QUADS] codes(Packed packed, uint group);

    static float scale(Packed packed, uint group, uint half);
}

public extension Bytes
{
    public uint byte(uint offset) { return bitfieldExtract(words[(start + offset) / 4], (start + offset) % 4 * 8, 8); }

    /// The four bytes at any offset.
    public uint unalignedWord(uint offset)
    {
        return byte(offset) | byte(offset + 1) << 8 | byte(offset + 2) << 16 | byte(offset + 3) << 24;
    }

    /// The eight bytes at an even offset.
    public uint2 twoWords(uint offset) { return { word(offset), word(offset + 4) }; }
}

/// The f16 in a word's low half.
public float lowHalf(uint word) { return unpackHalves(word).x; }

/// An array of items of SIZE bytes. Small items share a word.
struct Plane<let SIZE : uint>
{
    static const uint SHARING = SIZE == 1 ? 4 : SIZE == 2 ? 2 : 1;

    static uint words(uint items) { return roundUp(items * SIZE, 16) / 4; }

    /// The words that hold an item, untouched, since a shift would wait for them.
    static uint4 load(uint* plane, uint item)
    {
        if (SIZE == 0)
            return 0;
        let at = plane + item * SIZE / 4;
        if (SIZE == 16)
            return load4(at);
        if (SIZE == 8)
            return uint4(load2(at), 0, 0);
        return uint4(*at, 0, 0, 0);
    }

    static uint4 extract(uint4 loaded, uint item) { return loaded >> item % SHARING * SIZE * 8; }

    /// One thread must store all the items of a word, in order.
    static void store(uint* plane, uint item, uint4 value)
    {
        let at = plane + item * SIZE / 4;
        if (SIZE == 16)
            store4(at, value);
        else if (SIZE == 8)
            store2(at, value.xy);
        else if (SIZE > 0)
            *at = item % SHARING == 0 ? value.x : bitfieldInsert(*at, value.x, item % SHARING * SIZE * 8, SIZE * 8);
    }
}

/// For codings whose quads are decoded one by one.
[ForceInline]
public uint[QUADS] eachQuad<Decode : IFunc<uint, uint>>(Decode decode)
{
    uint quads[QUADS];
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        quads[quad] = decode(quad);
    return quads;
}

public struct ScaledBytes : IUnpacked
{
    uint quads[QUADS];
    float2 scales;
    int largest;

    __init(uint quads[QUADS], float2 scales, int largest)
    {
        this.largest = largest;
        this.quads = quads;
        this.scales = scales;
    }

    public override uint codes(uint quad) { return quads[quad]; }
    public override int2 codeRange() { return { -largest, largest }; }
    public override float2 affine(uint half) { return { scales[half], 0 }; }
    public float4 floats(uint quad) { return float4(signedBytes(quads[quad])) * scales[quad / 4]; }

    public uint2 halves(uint quad)
    {
        let scale = half(scales[quad / 4]);
        return { bit_cast<uint>(alternateBytes(quads[quad], 0) * scale), bit_cast<uint>(alternateBytes(quads[quad] >> 8, 0) * scale) };
    }
}

public struct Coded<Coding : ICoding> : IFormat
{
    public typealias Unpacked = ScaledBytes;
    typealias Codes = Plane<Coding.CODE_BYTES>;
    typealias Extras = Plane<Coding.EXTRA_BYTES>;
    typealias Headers = Plane<Coding.HEADER_BYTES>;

    Packed loaded;
    uint group;

    static uint extraStart(uint columns) { return Codes.words(columns / GROUP); }
    static uint headerStart(uint columns) { return extraStart(columns) + Extras.words(columns / GROUP); }
    static uint addressStart(uint columns) { return rowWords(columns) - 2; }

    public static uint rowWords(uint columns)
    {
        let bytes = columns / GROUP / Coding.GROUPS * Coding.HEADER_BYTES + (Coding.hasCodebook() ? 8 : 0);
        return headerStart(columns) + roundUp(bytes, 16) / 4;
    }

    /// The first of the groups that share a word does the work of them all.
    public static void repack(Bytes source, uint* row, uint columns, uint group)
    {
        let run = max(Extras.SHARING, Headers.SHARING * Coding.GROUPS);
        if (group % run != 0)
            return;
        [loop]
        for (uint i = group; i < min(group + run, columns / GROUP); i++)
        {
            let packed = Coding.gather(source.from(i / Coding.GROUPS * Coding.BYTES), i % Coding.GROUPS);
            Codes.store(row, i, packed.codes);
            Extras.store(row + extraStart(columns), i, packed.extra);
            Headers.store(row + headerStart(columns), i / Coding.GROUPS, packed.header);
        }
    }

    public override static void link(uint* row, uint columns, Codebook codebook)
    {
        if (Coding.hasCodebook())
            store2(row + addressStart(columns), codebook.address);
    }

    public static This load(uint* row, uint columns, uint group)
    {
        This weights;
        weights.loaded.codes = Codes.load(row, group);
        weights.loaded.extra = Extras.load(row + extraStart(columns), group).x;
        weights.loaded.header = Headers.load(row + headerStart(columns), group / Coding.GROUPS);
        weights.loaded.codebook.address = Coding.hasCodebook() ? load2(row + addressStart(columns)) : 0;
        weights.group = group;
        return weights;
    }

    public ScaledBytes unpack()
    {
        let header = Headers.extract(loaded.header, group / Coding.GROUPS);
        let packed = Packed(loaded.codes, Extras.extract(loaded.extra, group).x, header, loaded.codebook);
        let within = group % Coding.GROUPS;
        let scales = float2(Coding.scale(packed, within, 0), Coding.scale(packed, within, 1));
        return ScaledBytes(Coding.codes(packed, within), scales, Coding.largestCode());
    }
}
