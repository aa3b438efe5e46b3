// Reading a linear layer's input, with the RMS norm that may come before it.
module activations;

import common.reduce;
import common.subgroup;
import common.words;

public extern static const uint COLUMNS;
public extern static const bool NORMALIZE;
public extern static const float EPSILON;
/// Unless it is 0, each run of so many columns has a norm of its own. It is a power of two, from 8 to 8 * THREADS.
public extern static const uint NORM_SEGMENT = 0;

/// Rows of activations are padded to whole groups. What the padding holds is undefined.
public static const uint GROUPS = (COLUMNS + 31) / 32;
public static const uint OCTETS = GROUPS * 4;
static const uint SEGMENT_OCTETS = NORM_SEGMENT == 0 ? 1 : NORM_SEGMENT / 8;

groupshared float1 sums[THREADS];

/// Eight values of a row, with their norm weights.
public struct Loaded
{
    public Octet raw;
    public Octet weights;
    public uint octet;

    /// Zeros past the row's end. Adds the raw values' squares to `squares`, or with segments normalizes them at once. For
    /// that the whole workgroup must make the call, with consecutive octets.
    [ForceInline]
    public Octet weighted(inout float squares)
    {
        let values = inside(raw);
        if (!NORMALIZE)
            return values;
        let products = Octet(values.low * weights.low, values.high * weights.high);
        if (NORM_SEGMENT > 0)
            return products.times(rsqrt(reduce<Sum, 1, SEGMENT_OCTETS>(values.dot(values), octet % THREADS, sums) / NORM_SEGMENT + EPSILON));
        squares += values.dot(values);
        return products;
    }

    Octet inside(Octet values)
    {
        if (COLUMNS % 8 == 0)
            return { octet < COLUMNS / 8 ? values.low : 0, octet < COLUMNS / 8 ? values.high : 0 };
        let columns = octet * 8 + uint4(0, 1, 2, 3);
        return { select(columns < COLUMNS, values.low, 0), select(columns + 4 < COLUMNS, values.high, 0) };
    }
}

/// The norm is weight * x / rms(x). Its division is the same for the whole row, so it is left to the end, to scale
/// the layer's results: the row is then read only once, without waiting for a reduction.
public struct Input
{
    public float* rows;
    /// Padded with zeros.
    public float* normWeights;

    /// These three only start the loads.
    public Loaded load(uint row, uint octet)
    {
        let values = loadValues(row, octet);
        return { values, loadNorm(octet).weights, octet };
    }

    public Octet loadValues(uint row, uint octet) { return Octet.load(rows + row * GROUPS * 32 + min(octet, OCTETS - 1) * 8); }

    public Loaded loadNorm(uint octet)
    {
        let zeros = Octet(float4(0), float4(0));
        return { zeros, NORMALIZE ? Octet.load(normWeights + min(octet, OCTETS - 1) * 8) : zeros, octet };
    }

    /// 1 / rms of the row, from every thread's `squares`; 1 without a norm, or with segments.
    [ForceInline]
    public static float factor(float squares, uint thread)
    {
        if (!NORMALIZE || NORM_SEGMENT > 0)
            return 1;
        return rsqrt(reduce<Sum, 1, THREADS>(squares, thread, sums) / COLUMNS + EPSILON);
    }
}
