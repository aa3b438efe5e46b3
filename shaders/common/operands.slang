// The two kinds of arithmetic that multiply weights by activations without matrix hardware: float, and int8 dot.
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

    /// Adding 1.5 * 2^23 rounds to a whole number and leaves it in the low bits, at a fraction of a conversion's cost.
    static uint roundedBytes(float4 values, float scale)
    {
        return packBytes(asint(fma(values, 1 / max(scale, 1e-30), 12582912)));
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

/// A row of activations staged in device memory, as [piece][group].
public struct DevicePieces : IPieces
{
    uint* first;

    public __init(uint* staged, uint pieces, uint row, uint group) { first = staged + (row * pieces * GROUPS + group) * 4; }

    public uint4 get(uint piece) { return load4(first + piece * GROUPS * 4); }
    public void set(uint piece, uint4 value) { store4(first + piece * GROUPS * 4, value); }
    public void setPair(uint piece, uint pair, uint2 value) { store2(first + piece * GROUPS * 4 + pair * 2, value); }
}
