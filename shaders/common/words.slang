// Loading, storing and taking apart 32-bit words. Memory is only ever touched in whole words,
// so no kernel needs 8-bit or 16-bit storage.
module words;

/// False on drivers that flush subnormal halves to zero.
public extern static const bool SUBNORMAL_HALVES = true;

public uint divideUp(uint value, uint divisor) { return (value + divisor - 1) / divisor; }
public uint roundUp(uint value, uint multiple) { return divideUp(value, multiple) * multiple; }

/// `value`, where the driver can't see it: it stays in a register, and a loop up to it stays a loop.
public uint opaque(uint value)
{
    let workgroups = spirv_asm { result:$$uint3 = OpLoad builtin(NumWorkgroups:uint3); };
    return value * min(workgroups.z, 1);
}

// Slang takes a pointer to be aligned as its scalars are, and drivers would then split these into single words.
public uint2 load2(uint* at) { return loadAligned<8>((uint2*)at); }
public uint4 load4(uint* at) { return loadAligned<16>((uint4*)at); }
public float2 load2(float* at) { return loadAligned<8>((float2*)at); }
public float4 load4(float* at) { return loadAligned<16>((float4*)at); }
public void store2(uint* at, uint2 value) { storeAligned<8>((uint2*)at, value); }
public void store4(uint* at, uint4 value) { storeAligned<16>((uint4*)at, value); }
public void store2(float* at, float2 value) { storeAligned<8>((float2*)at, value); }
public void store4(float* at, float4 value) { storeAligned<16>((float4*)at, value); }

// Conversions between a word and two 16-bit floats, which need no 16-bit arithmetic. The low half comes first.
public float2 unpackHalves(uint word)
{
    let values = spirv_asm { result:$$float2 = OpExtInst glsl450 UnpackHalf2x16 $word; };
    if (SUBNORMAL_HALVES)
        return values;
    // A half with no exponent is its mantissa times 2^-24.
    let bits = uint2(word, word >> 16);
    let subnormals = asfloat(asuint(float2(bits & 0x3ff) * (1.0 / 16777216)) | (bits & 0x8000) << 16);
    return select((bits & 0x7c00) == 0, subnormals, values);
}

public uint packHalves(float2 values)
{
    return spirv_asm { result:$$uint = OpExtInst glsl450 PackHalf2x16 $values; };
}

public float2 unpackBFloats(uint word) { return asfloat(uint2(word << 16, word & 0xffff0000)); }

/// Rounds to the nearest, ties to even. A NaN stays one: rounding would carry it over into the sign.
public uint packBFloats(float2 values)
{
    let bits = asuint(values);
    let rounded = select(isnan(values), uint2(0x7fc0), (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
    return bitfieldInsert(rounded.x, rounded.y, 16, 16);
}

/// The word with `bits` low bits set in each byte.
public uint byteMask(uint bits) { return ((1u << bits) - 1) * 0x01010101; }

/// `bitfieldExtract` on each of a word's four bytes at once.
public uint byteFields(uint word, uint offset, uint bits) { return (word >> offset) & byteMask(bits); }

public int4 signedBytes(uint word)
{
    let bytes = int(word);
    return int4(bitfieldExtract(bytes, 0, 8), bitfieldExtract(bytes, 8, 8), bitfieldExtract(bytes, 16, 8), bytes >> 24);
}

public uint packBytes(int4 values)
{
    let bytes = uint4(values);
    return bitfieldInsert(bitfieldInsert(bitfieldInsert(bytes.x, bytes.y, 8, 8), bytes.z, 16, 8), bytes.w, 24, 8);
}

/// a * b, never fused with a later addition. A compiler may fuse in one copy of an unrolled loop and not in the next,
/// and a row's bits would then depend on its place in the step.
public float2 roundedProduct(float2 a, float2 b)
{
    return spirv_asm { %product:$$float2 = OpFMul $a $b; OpDecorate %product NoContraction; result:$$float2 = OpCopyObject %product; };
}

public float largest(float4 values) { return max(max(values.x, values.y), max(values.z, values.w)); }
public float total(float4 values) { return (values.x + values.y) + (values.z + values.w); }

/// Eight neighbouring values: what one 16-byte load of halves holds.
public struct Octet
{
    public float4 low;
    public float4 high;

    public static Octet load(float* at) { return { load4(at), load4(at + 4) }; }
    public void store(float* at) { store4(at, low); store4(at + 4, high); }
    public float largestMagnitude() { return largest(max(abs(low), abs(high))); }
    public Octet times(float factor) { return { low * factor, high * factor }; }

    [mutating]
    public void add(Octet other, float factor)
    {
        low = fma(other.low, factor, low);
        high = fma(other.high, factor, high);
    }

    public float dot(Octet other)
    {
        var sum = low.x * other.low.x;
        [ForceUnroll]
        for (uint i = 1; i < 8; i++)
            sum = i < 4 ? fma(low[i], other.low[i], sum) : fma(high[i - 4], other.high[i - 4], sum);
        return sum;
    }

    public uint4 halves() { return { packHalves(low.xy), packHalves(low.zw), packHalves(high.xy), packHalves(high.zw) }; }
}
