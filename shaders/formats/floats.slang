// F32, F16 and BF16. Their rows have any length, so the last group is filled with zeros.
module floats;

import common.words;
import formats.format;

/// A group of PLANES times 16 bytes.
struct Planes<let PLANES : uint>
{
    uint4 planes[PLANES];

    static uint rowWords(uint columns) { return divideUp(columns, GROUP) * PLANES * 4; }

    static uint* address(uint* row, uint columns, uint group, uint plane)
    {
        return row + (plane * divideUp(columns, GROUP) + group) * 4;
    }

    static This load(uint* row, uint columns, uint group)
    {
        This loaded;
        [ForceUnroll]
        for (uint plane = 0; plane < PLANES; plane++)
            loaded.planes[plane] = load4(address(row, columns, group, plane));
        return loaded;
    }
}

public struct F32 : IFormat, IUnpacked
{
    public typealias Unpacked = This;

    Planes<8> data;

    public static uint rowWords(uint columns) { return Planes<8>.rowWords(columns); }

    public static void repack(Bytes source, uint* row, uint columns, uint group)
    {
        for (uint i = 0; i < GROUP; i++)
        {
            let column = group * GROUP + i;
            Planes<8>.address(row, columns, group, i / 4)[i % 4] = column < columns ? source.word(4 * column) : 0;
        }
    }

    public static This load(uint* row, uint columns, uint group)
    {
        This loaded;
        loaded.data = Planes<8>.load(row, columns, group);
        return loaded;
    }

    public This unpack() { return this; }
    public float4 floats(uint quad) { return asfloat(data.planes[quad]); }
    public uint2 halves(uint quad) { return { packHalves(floats(quad).xz), packHalves(floats(quad).yw) }; }
}

/// A 16-bit float that is only stored, and widened for arithmetic.
public interface INarrowFloat
{
    static float2 unpack(uint word);
    static uint pack(float2 values);
    static uint toHalves(uint word);
}

public struct Half : INarrowFloat
{
    public static float2 unpack(uint word) { return unpackHalves(word); }
    public static uint pack(float2 values) { return packHalves(values); }
    public static uint toHalves(uint word) { return word; }
}

public struct BFloat : INarrowFloat
{
    public static float2 unpack(uint word) { return unpackBFloats(word); }
    public static uint pack(float2 values) { return packBFloats(values); }
    public static uint toHalves(uint word) { return packHalves(unpackBFloats(word)); }
}

/// Each quad is stored in the order of `halves`.
public struct Narrow<T : INarrowFloat> : IFormat, IUnpacked
{
    public typealias Unpacked = This;

    Planes<4> data;

    public static uint rowWords(uint columns) { return Planes<4>.rowWords(columns); }

    public static void repack(Bytes source, uint* row, uint columns, uint group)
    {
        for (uint quad = 0; quad < QUADS; quad++)
        {
            uint4 bits;
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
            {
                let column = group * GROUP + quad * 4 + i;
                bits[i] = column < columns ? source.halfword(2 * column) : 0;
            }
            store2(Planes<4>.address(row, columns, group, quad / 2) + quad % 2 * 2, bits.xy | bits.zw << 16);
        }
    }

    public static This load(uint* row, uint columns, uint group)
    {
        This loaded;
        loaded.data = Planes<4>.load(row, columns, group);
        return loaded;
    }

    public static uint* octetAddress(uint* row, uint columns, uint octet) { return Planes<4>.address(row, columns, octet / 4, octet % 4); }
    public static float4 widened(uint2 quad) { return float4(T.unpack(quad.x), T.unpack(quad.y)).xzyw; }

    uint2 stored(uint quad) { return quad % 2 == 0 ? data.planes[quad / 2].xy : data.planes[quad / 2].zw; }

    public This unpack() { return this; }
    public float4 floats(uint quad) { return widened(stored(quad)); }
    public uint2 halves(uint quad) { return { T.toHalves(stored(quad).x), T.toHalves(stored(quad).y) }; }
}

public typealias F16 = Narrow<Half>;
public typealias BF16 = Narrow<BFloat>;
