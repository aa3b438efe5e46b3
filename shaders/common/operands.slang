// The kinds of arithmetic that multiply weights by activations without matrix hardware: float, int8 dot and paired halves.
module operands;

import common.activations;
import common.reduce;
import common.subgroup;
import common.words;
import formats.format;

/// Staged operands, in shared or in device memory: 16-byte pieces, addressed by their number in a group.
public interface IPieces
{
    uint4 get(uint piece);
    void set(uint piece, uint4 value);
    void setPair(uint piece, uint pair, uint2 value);
}

/// One of the PARTS parts of a group of weights or activations, ready to be multiplied.
public interface IOperand
{
    static const uint PARTS;
    /// Of a whole group.
    static const uint PIECES;

    static This decode<Group : IUnpacked>(Group weights, uint part);
    static This load<Pieces : IPieces>(Pieces group, uint part);
    void store<Pieces : IPieces>(Pieces group, uint part);

    /// Stages activations. The whole workgroup calls it, four consecutive threads for a group. Only the `active` write.
    static void stage<Pieces : IPieces>(Pieces group, Octet values, bool active, uint thread);

    /// `sum` plus the dot product of these weights and those activations.
    float multiplyAdd(This activations, float sum);
}

public struct FloatOperand : IOperand
{
    public static const uint PARTS = 8;
    public static const uint PIECES = 8;

    float4 values;

    __init(float4 values) { this.values = values; }

    public static This decode<Group : IUnpacked>(Group weights, uint part) { return This(weights.floats(part)); }
    public static This load<Pieces : IPieces>(Pieces group, uint part) { return This(asfloat(group.get(part))); }
    public void store<Pieces : IPieces>(Pieces group, uint part) { group.set(part, asuint(values)); }

    public static void stage<Pieces : IPieces>(Pieces group, Octet values, bool active, uint thread)
    {
        if (!active)
            return;
        group.set(thread % 4 * 2, asuint(values.low));
        group.set(thread % 4 * 2 + 1, asuint(values.high));
    }

    public float multiplyAdd(This activations, float sum)
    {
        let x = activations.values;
        return fma(values.w, x.w, fma(values.z, x.z, fma(values.y, x.y, fma(values.x, x.x, sum))));
    }
}

groupshared float1 neighbours[THREADS];

/// Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits, at a fraction of a conversion's cost.
public uint roundedBytes(float4 values, float scale) { return packBytes(asint(fma(values, 1 / max(scale, 1e-30), 12582912))); }

/// 32 signed bytes, and (scale, term) for each 16 of them. The term is the offset in weights, and the sum of the
/// values in activations, so that a dot product is  scale * scale * dot(codes, codes) + offset * sum.
public struct Int8Operand : IOperand
{
    public static const uint PARTS = 1;
    public static const uint PIECES = 3;

    uint4 codes[2];
    float4 terms;

    public static This decode<Group : IUnpacked>(Group weights, uint part)
    {
        This operand;
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
            operand.codes[quad / 4][quad % 4] = weights.codes(quad);
        operand.terms = float4(weights.affine(0), weights.affine(1));
        return operand;
    }

    public static This load<Pieces : IPieces>(Pieces group, uint part)
    {
        This operand;
        operand.codes = { group.get(0), group.get(1) };
        operand.terms = asfloat(group.get(2));
        return operand;
    }

    public void store<Pieces : IPieces>(Pieces group, uint part)
    {
        group.set(0, codes[0]);
        group.set(1, codes[1]);
        group.set(2, asuint(terms));
    }

    [ForceInline]
    public static void stage<Pieces : IPieces>(Pieces group, Octet values, bool active, uint thread)
    {
        let scale = reduce<Max, 1, 2>(values.largestMagnitude(), thread, neighbours) / 127;
        let codes = uint2(roundedBytes(values.low, scale), roundedBytes(values.high, scale));
        let codeSum = dot4add_i8packed(codes.x, byteMask(1), dot4add_i8packed(codes.y, byteMask(1), 0));
        let carried = total(values.low + values.high);  // a code can't be NaN, so the scale takes that over
        let sum = reduce<Sum, 1, 2>(isnan(carried) ? carried : codeSum, thread, neighbours);
        if (!active)
            return;
        group.setPair(thread % 4 / 2, thread % 2, codes);
        if (thread % 2 == 0)
            group.setPair(2, thread % 4 / 2, asuint(float2(isnan(sum) ? sum : scale, scale * sum)));
    }

    public float multiplyAdd(This activations, float sum)
    {
        var result = sum;
        [ForceUnroll]
        for (uint half = 0; half < 2; half++)
        {
            int product = 0;
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
                product = dot4add_i8packed(codes[half][i], activations.codes[half][i], product);
            result = fma(product, terms[2 * half] * activations.terms[2 * half], result);
            result = fma(terms[2 * half + 1], activations.terms[2 * half + 1], result);
        }
        return result;
    }
}

/// 32 signed bytes for the kernels whose time goes on arithmetic. A group of activations has one scale, and weights
/// pay only for what their format has: SCALES scales in a group, and with MINS an offset beside each.
///
/// The terms of activations are (scale, sum, first half's sum, second half's sum). Those of weights are
/// (scale, offset) if they have one scale, and otherwise both scales and then both offsets.
public struct GroupInt8Operand<let SCALES : uint, let MINS : bool> : IOperand
{
    public static const uint PARTS = 1;
    public static const uint PIECES = 3;

    uint4 codes[2];
    float4 terms;

    public static This decode<Group : IUnpacked>(Group weights, uint part)
    {
        // Adding 128 - zero to each byte never carries, and flipping its top bit then takes the 128 away.
        let zero = weights.zeroCode();
        This operand;
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
            operand.codes[quad / 4][quad % 4] = zero == 0 ? weights.codes(quad) : weights.codes(quad) + (128 - zero) * byteMask(1) ^ 0x80808080;
        let terms = float4(weights.affine(0), weights.affine(1));
        operand.terms = SCALES == 1 ? float4(terms.xy, 0, 0) : terms.xzyw;
        return operand;
    }

    public static This load<Pieces : IPieces>(Pieces group, uint part)
    {
        This operand;
        operand.codes = { group.get(0), group.get(1) };
        operand.terms = asfloat(group.get(2));
        return operand;
    }

    public void store<Pieces : IPieces>(Pieces group, uint part)
    {
        group.set(0, codes[0]);
        group.set(1, codes[1]);
        group.set(2, asuint(terms));
    }

    [ForceInline]
    public static void stage<Pieces : IPieces>(Pieces group, Octet values, bool active, uint thread)
    {
        let scale = reduce<Max, 1, 4>(values.largestMagnitude(), thread, neighbours) / 127;
        let codes = uint2(roundedBytes(values.low, scale), roundedBytes(values.high, scale));
        let codeSum = dot4add_i8packed(codes.x, byteMask(1), dot4add_i8packed(codes.y, byteMask(1), 0));
        let carried = total(values.low + values.high);
        let near = reduce<Sum, 1, 2>(isnan(carried) ? carried : codeSum, thread, neighbours);
        let sum = reduce<Sum, 2, 4>(near, thread, neighbours);
        if (!active)
            return;
        group.setPair(thread % 4 / 2, thread % 2, codes);
        if (thread % 4 == 0)
            group.set(2, asuint(float4(isnan(sum) ? sum : scale, scale * float3(sum, near, sum - near))));
    }

    public float multiplyAdd(This activations, float sum)
    {
        int products[2] = { 0, 0 };
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
        {
            let which = quad / 4 % SCALES;
            products[which] = dot4add_i8packed(codes[quad / 4][quad % 4], activations.codes[quad / 4][quad % 4], products[which]);
        }
        let x = activations.terms;
        let first = products[0] * terms.x;
        let result = fma(SCALES == 1 ? first : fma(products[1], terms.y, first), x.x, sum);
        if (!MINS)
            return result;
        return SCALES == 1 ? fma(terms.y, x.y, result) : fma(terms.w, x.w, fma(terms.z, x.z, result));
    }
}

/// 16 halves, for GPUs that have no int8 dot but multiply two halves at once. A run of 16 products is summed in halves,
/// and the runs in a float. A group of activations is scaled to a fixed peak, and its last piece undoes that.
public struct HalfOperand : IOperand
{
    public static const uint PARTS = 2;
    public static const uint PIECES = 5;
    /// High enough for small products not to be subnormal, and low enough for 16 weights of 100 not to overflow.
    static const float PEAK = 32;

    uint4 pairs[2];
    float scale;

    public static This decode<Group : IUnpacked>(Group weights, uint part)
    {
        This operand;
        [ForceUnroll]
        for (uint i = 0; i < 2; i++)
            operand.pairs[i] = uint4(weights.halves(4 * part + 2 * i), weights.halves(4 * part + 2 * i + 1));
        operand.scale = 1;
        return operand;
    }

    public static This load<Pieces : IPieces>(Pieces group, uint part)
    {
        This operand;
        operand.pairs = { group.get(2 * part), group.get(2 * part + 1) };
        operand.scale = asfloat(group.get(4).x);
        return operand;
    }

    public void store<Pieces : IPieces>(Pieces group, uint part)
    {
        group.set(2 * part, pairs[0]);
        group.set(2 * part + 1, pairs[1]);
    }

    [ForceInline]
    public static void stage<Pieces : IPieces>(Pieces group, Octet values, bool active, uint thread)
    {
        let scale = max(reduce<Max, 1, 4>(values.largestMagnitude(), thread, neighbours) / PEAK, 1e-30);
        let scaled = values.times(1 / scale);
        if (!active)
            return;
        group.set(thread % 4, Octet(scaled.low.xzyw, scaled.high.xzyw).halves());  // in the order of `IUnpacked.halves`
        if (thread % 4 == 0)
            group.set(4, asuint(scale));
    }

    public float multiplyAdd(This activations, float sum)
    {
        var runs = bit_cast<half2>(pairs[0].x) * bit_cast<half2>(activations.pairs[0].x);
        [ForceUnroll]
        for (uint i = 1; i < 8; i++)
            runs = fma(bit_cast<half2>(pairs[i / 4][i % 4]), bit_cast<half2>(activations.pairs[i / 4][i % 4]), runs);
        return fma(float(runs.x + runs.y), activations.scale, sum);
    }
}

/// A row of activations staged in device memory, as [piece][group].
public struct DevicePieces : IPieces
{
    uint* first;

    public __init(uint* staged, uint pieces, uint row, uint group) { first = staged + (row * pieces * GROUPS + group) * 4; }

    public uint4 get(uint piece) { return load4(first + piece * GROUPS * 4); }
    public void set(uint piece, uint4 value) { store4(first + piece * GROUPS * 4, value); }
    public void setPair(uint piece, uint pair, uint2 value) { store2(first + piece * GROUPS * 4 + pair * 2, value); }
}
