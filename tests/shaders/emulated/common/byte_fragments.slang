// `byte_fragments` in plain arithmetic and shared memory, so that the kernels built on it run on any device.
// Every warp of the workgroup must make each multiplication.
module byte_fragments;

import common.subgroup;
import common.words;

public static const uint WARP = 32;

/// [thread][left, right]
groupshared uint4 exchange[THREADS * 2];

public struct LeftBytes
{
    uint4 quads;

    public __init(uint2 near, uint2 far) { quads = uint4(near, far); }
}

public struct RightBytes
{
    uint4 quads;

    [ForceInline]
    public static This fromColumns<let SIZE : int>(__constref groupshared uint4 pieces[SIZE], uint first, uint pitch, uint thread)
    {
        This loaded;
        [ForceUnroll]
        for (uint i = 0; i < 4; i++)
            loaded.quads[i] = pieces[first + (thread % WARP / 4 + i / 2 * 8) * pitch + i % 2][thread % 4];
        return loaded;
    }
}

int dotBytes(uint2 a, uint2 b)
{
    let products = signedBytes(a.x) * signedBytes(b.x) + signedBytes(a.y) * signedBytes(b.y);
    return products.x + products.y + products.z + products.w;
}

public struct IntegerSums
{
    int4 near;
    int4 far;

    public __init(int start) { near = far = start; }

    public int4 line(int i) { return i == 0 ? near : far; }

    [mutating]
    public void multiplyAdd(LeftBytes left, RightBytes right, uint thread)
    {
        exchange[2 * thread] = left.quads;
        exchange[2 * thread + 1] = right.quads;
        GroupMemoryBarrierWithGroupSync();
        [loop]
        for (uint t = 0; t < 4; t++)
        {
            let rows = exchange[2 * (thread / 4 * 4 + t)];
            let even = exchange[2 * (thread / WARP * WARP + thread % 4 * 8 + t) + 1];
            let odd = exchange[2 * (thread / WARP * WARP + thread % 4 * 8 + 4 + t) + 1];
            near += int4(dotBytes(rows.xy, even.xy), dotBytes(rows.xy, odd.xy), dotBytes(rows.xy, even.zw), dotBytes(rows.xy, odd.zw));
            far += int4(dotBytes(rows.zw, even.xy), dotBytes(rows.zw, odd.xy), dotBytes(rows.zw, even.zw), dotBytes(rows.zw, odd.zw));
        }
        GroupMemoryBarrierWithGroupSync();
    }
}
