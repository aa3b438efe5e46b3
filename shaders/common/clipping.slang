// Keeping activations within the bounds that a model was trained with.
module clipping;

import common.epilogues;
import common.words;

/// Comparisons keep a NaN, which `clamp` need not.
public vector<float, N> clipped<let N : int>(vector<float, N> values, float2 bounds)
{
    return select(values < bounds.x, vector<float, N>(bounds.x), select(values > bounds.y, vector<float, N>(bounds.y), values));
}

/// Clips a linear layer's results first.
public struct Clipped<Then : IEpilogue> : IEpilogue
{
    float* bounds;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token, output, clipped(values, load2(bounds)), fetched);
    }
}
