// What a linear layer does with its results, before they ever reach memory.
//
// Results come in pairs of neighbouring outputs. Rows are arranged at load so that a pair is what belongs together:
// a gate and its value, or the two coordinates that a rotation mixes.
module epilogues;

import common.batch;
import common.words;
__exported import formats.floats;

/// `token` is the row of the batch, and `output` the even number of the pair's first output. An epilogue starts
/// with an address, and is the last of a kernel's push constants.
public interface IEpilogue
{
    /// Starts the loads that `finish` needs, so that they can be under way during the multiplication.
    uint2 fetch(uint token, uint output) { return uint2(0); }

    void finish(uint token, uint output, float2 values, uint2 fetched);
}

/// y = result
public struct Store<let STRIDE : uint> : IEpilogue
{
    float* y;

    public void finish(uint token, uint output, float2 values, uint2 fetched) { store2(y + token * STRIDE + output, values); }
}

/// y += result
public struct Accumulate<let STRIDE : uint> : IEpilogue
{
    float* y;

    public override uint2 fetch(uint token, uint output) { return asuint(load2(y + token * STRIDE + output)); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        store2(y + token * STRIDE + output, asfloat(fetched) + values);
    }
}

float silu(float x) { return x / (1 + exp(min(-x, 80))); }

/// y = silu(gate) * value, where gates and values alternate.
public struct SwiGlu<let STRIDE : uint> : IEpilogue
{
    float* y;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        y[token * STRIDE + output / 2] = silu(values.x) * values.y;
    }
}

/// y = silu(y) * result, where the gates are in another format and had a pass of their own.
public struct GateBy<let STRIDE : uint> : IEpilogue
{
    float* y;

    public override uint2 fetch(uint token, uint output) { return asuint(load2(y + token * STRIDE + output)); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        store2(y + token * STRIDE + output, float2(silu(asfloat(fetched.x)), silu(asfloat(fetched.y))) * values);
    }
}

/// Adds a bias first.
public struct Biased<Then : IEpilogue> : IEpilogue
{
    float* bias;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token, output, values + load2(bias + output), fetched);
    }
}

/// Where rotated keys and values go. `head` counts the key heads and then the value heads.
public interface IKvSink
{
    void put(uint token, uint position, uint head, uint dim, float2 values);
}

/// Straight into a cache of 16-bit floats.
public struct IntoCache<T : INarrowFloat, let DIMS : uint, let KV_HEADS : uint> : IKvSink
{
    uint* keys;
    uint* values;
    uint capacity;

    public void put(uint token, uint position, uint head, uint dim, float2 pair)
    {
        let at = ((head % KV_HEADS * capacity + position) * DIMS + dim) / 2;
        if (head < KV_HEADS)
            keys[at] = T.pack(pair);
        else
            values[at] = T.pack(pair);
    }
}

/// Into [token][head] rows of floats, for a cache that is quantized 32 values at a time.
public struct IntoRows<let DIMS : uint, let KV_HEADS : uint> : IKvSink
{
    float* rows;

    public void put(uint token, uint position, uint head, uint dim, float2 pair)
    {
        store2(rows + (token * 2 * KV_HEADS + head) * DIMS + dim, pair);
    }
}

/// The results are queries, keys and values, in heads of HEAD values that are stored DIMS apart.
/// Applies RoPE to the first two.
public struct Rotate<Sink : IKvSink, let HEAD : uint, let DIMS : uint, let HEADS : uint, let KV_HEADS : uint> : IEpilogue
{
    Batch* batch;
    /// For each pair of a head, in 2^-32 of a turn per position. The product with a position then wraps around
    /// exactly, where a float angle would be off by 0.01 at position 100,000.
    uint* frequencies;
    float* queries;
    Sink sink;

    public override uint2 fetch(uint token, uint output) { return { batch->start, frequencies[output % HEAD / 2] }; }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        let position = fetched.x + token;
        let head = output / HEAD;
        var pair = values;
        if (head < HEADS + KV_HEADS)
        {
            let angle = int(position * fetched.y) * (float.getPi() / 2147483648.0);
            pair = cos(angle) * values + sin(angle) * float2(-values.y, values.x);
        }
        if (head < HEADS)
            store2(queries + (token * HEADS + head) * DIMS + output % HEAD, pair);
        else
            sink.put(token, position, head - HEADS, output % HEAD, pair);
    }
}
