// The epilogues of hyper-connections. A row of the residual is STREAMS streams of WIDTH values, one after the other.
module streams;

import common.epilogues;
import common.words;

/// From the results of a mixer's first matrix to the input of its second, and to each stream's share of a block's result.
public float bottleneck(float result, uint streams) { return silu(result / streams); }
public float injection(float result, uint streams) { return 2 * sigmoid(result / streams); }

/// Applies those to the first RANK results, and to the rest.
public struct Bottleneck<let RANK : uint, let STREAMS : uint> : IEpilogue
{
    float* y;
    float* injections;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2; i++)
        {
            if (output + i < RANK)
                y[token * roundUp(RANK, 32) + output + i] = bottleneck(values[i], STREAMS);
            else if (output + i < RANK + STREAMS)
                injections[token * STREAMS + output + i - RANK] = injection(values[i], STREAMS);
        }
    }
}

/// Each stream += its injection * result
public struct Inject<let STREAMS : uint, let WIDTH : uint> : IEpilogue
{
    float* streams;
    float* injections;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        float2 sums[STREAMS];  // all loads come before any store, which they might have to wait for
        [ForceUnroll]
        for (uint i = 0; i < STREAMS; i++)
            sums[i] = fma(injections[token * STREAMS + i], values, load2(streams + (token * STREAMS + i) * WIDTH + output));
        [ForceUnroll]
        for (uint i = 0; i < STREAMS; i++)
            store2(streams + (token * STREAMS + i) * WIDTH + output, sums[i]);
    }
}
