// `fragments` in plain arithmetic and shared memory, so that the kernels built on it run on any device.
// Every warp of the workgroup must make each multiplication.
module fragments;

__exported import common.elements;
import common.subgroup;
import common.words;

public static const uint WARP = 32;

/// [warp][left, right][line][pair of places]
groupshared uint exchange[THREADS * 8];

uint lineOf(uint thread, uint pair) { return thread % WARP / 4 + pair / 2 * 8; }
uint placeOf(uint thread, uint pair) { return thread % 4 * 2 + pair % 2 * 8; }

public struct Left<E : IElement>
{
    uint4 pairs;

    public __init(uint4 pairs) { this.pairs = pairs; }
}

public struct Right<E : IElement>
{
    uint4 pairs;

    public __init(uint4 pairs) { this.pairs = pairs; }

    [ForceInline]
    public static This fromColumns<let SIZE : int>(__constref groupshared uint4 octets[SIZE], uint first, uint pitch, uint thread)
    {
        uint4 pairs;
        for (uint pair = 0; pair < 4; pair++)
            pairs[pair] = octets[first + lineOf(thread, pair) * pitch + pair % 2][thread % 4];
        return This(pairs);
    }

    [ForceInline]
    public static This fromRows<let SIZE : int>(__constref groupshared uint4 octets[SIZE], uint first, uint pitch, uint thread)
    {
        uint4 pairs = 0;
        for (uint i = 0; i < 8; i++)
        {
            let column = lineOf(thread, i / 2);
            let word = octets[first + (placeOf(thread, i / 2) + i % 2) * pitch + column / 8][column % 8 / 2];
            pairs[i / 2] |= bitfieldExtract(word, column % 2 * 16, 16) << i % 2 * 16;
        }
        return This(pairs);
    }
}

public struct Sums
{
    float4 near;
    float4 far;

    public static Sums zero()
    {
        Sums sums;
        sums.near = sums.far = 0;
        return sums;
    }

    public float4 line(uint i) { return i == 0 ? near : far; }

    [mutating]
    public void scaleLines(float2 factors)
    {
        near *= factors.x;
        far *= factors.y;
    }

    [mutating]
    public void multiplyAdd<E : IElement>(Left<E> left, Right<E> right, uint thread)
    {
        let mine = thread / WARP * 256;
        [loop]
        for (uint i = 0; i < 8; i++)
            exchange[mine + i / 4 * 128 + lineOf(thread, i % 4) * 8 + placeOf(thread, i % 4) / 2] = i < 4 ? left.pairs[i % 4] : right.pairs[i % 4];
        GroupMemoryBarrierWithGroupSync();
        [loop]
        for (uint i = 0; i < 64; i++)
        {
            let element = i / 8;
            let row = exchange[mine + lineOf(thread, element / 2) * 8 + i % 8];
            let column = exchange[mine + 128 + (placeOf(thread, element / 2) + element % 2) * 8 + i % 8];
            let product = select(uint4(0, 1, 2, 3) == element % 4, dot(E.unpack(row), E.unpack(column)), 0);
            near += element < 4 ? product : 0;
            far += element < 4 ? 0 : product;
        }
        GroupMemoryBarrierWithGroupSync();
    }
}
