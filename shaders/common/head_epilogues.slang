// Epilogues that send a linear layer's results to several places, as the heads of latent attention need them.
module head_epilogues;

import common.epilogues;
import common.words;

/// The first COUNT outputs go to one epilogue, and the others, numbered from 0 again, to another. Neither may fetch.
public struct Divided<First : IEpilogue, Second : IEpilogue, let COUNT : uint> : IEpilogue
{
    First first;
    Second second;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        if (output < COUNT)
            first.finish(token, output, values, fetched);
        else
            second.finish(token, output - COUNT, values, fetched);
    }
}

/// Gives each of a token's heads, of SIZE outputs, a row of its own. The epilogue may not fetch.
public struct RowPerHead<Then : IEpilogue, let HEADS : uint, let SIZE : uint> : IEpilogue
{
    Then then;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token * HEADS + output / SIZE, output % SIZE, values, fetched);
    }
}

/// y = factor * result, as halves.
public struct StoreHalves<let STRIDE : uint> : IEpilogue
{
    uint* y;
    float factor;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        y[token * (STRIDE / 2) + output / 2] = packHalves(values * factor);
    }
}
