// The 16-bit floats that matrix hardware multiplies. Kernels handle them only as words of two.
module elements;

import common.words;
import formats.format;

public interface IElement
{
    associatedtype Scalar : ICoopElement;

    static uint pack(float2 values);
    static vector<Scalar, 2> split(uint word);
    static uint join(Scalar low, Scalar high);
    static float2 unpack(uint word);

    /// A quad of weights, in the order of `IUnpacked.halves`.
    static uint2 quad<Group : IUnpacked>(Group weights, uint quad);
}

public struct HalfElement : IElement
{
    public typealias Scalar = half;

    public static uint pack(float2 values) { return packHalves(values); }
    public static half2 split(uint word) { return bit_cast<half2>(word); }
    public static uint join(half low, half high) { return bit_cast<uint>(half2(low, high)); }
    public static float2 unpack(uint word) { return unpackHalves(word); }
    public static uint2 quad<Group : IUnpacked>(Group weights, uint quad) { return weights.halves(quad); }
}

/// For BF16 weights, which halves can't all hold.
public struct BFloatElement : IElement
{
    public typealias Scalar = BFloat16;

    public static uint pack(float2 values) { return packBFloats(values); }
    public static vector<BFloat16, 2> split(uint word) { return bit_cast<vector<BFloat16, 2>>(word); }
    public static uint join(BFloat16 low, BFloat16 high) { return bit_cast<uint>(vector<BFloat16, 2>(low, high)); }
    public static float2 unpack(uint word) { return unpackBFloats(word); }

    /// Narrowing only undoes the widening, so compilers drop both.
    public static uint2 quad<Group : IUnpacked>(Group weights, uint quad)
    {
        let bits = asuint(weights.floats(quad));
        return bits.xy >> 16 | bits.zw & 0xffff0000;
    }
}
