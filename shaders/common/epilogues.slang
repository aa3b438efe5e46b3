// What a linear layer does with its results, before they ever reach memory.
//
// Results come in pairs of neighbouring outputs, and rows are arranged at load so that a gate and its value are a pair.
module epilogues;

import common.routing;
import common.words;
__exported import common.nonlinear;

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

/// y = activation(result). If WEIGHTED, each row of y has a factor too.
public struct Activate<Activation : IActivation, let STRIDE : uint, let WEIGHTED : bool> : IEpilogue
{
    float* y;
    float* weights;

    public override uint2 fetch(uint token, uint output) { return uint2(asuint(WEIGHTED ? choiceWeight(weights, token) : 1.0), 0); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        let activated = float2(Activation.gated(values.x, 1), Activation.gated(values.y, 1));
        store2(y + token * STRIDE + output, activated * asfloat(fetched.x));
    }
}

/// y = cap * tanh(result / cap)
public struct Softcap<let STRIDE : uint> : IEpilogue
{
    float* y;
    float cap;

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        store2(y + token * STRIDE + output, cap * (2 * float2(sigmoid(2 * values.x / cap), sigmoid(2 * values.y / cap)) - 1));
    }
}

/// y = activation(gate) * value, where gates and values alternate. If WEIGHTED, each row of y has a factor too.
public struct GatedPairs<Activation : IActivation, let STRIDE : uint, let WEIGHTED : bool> : IEpilogue
{
    float* y;
    float* weights;

    public override uint2 fetch(uint token, uint output) { return uint2(asuint(WEIGHTED ? choiceWeight(weights, token) : 1.0), 0); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        y[token * STRIDE + output / 2] = Activation.gated(values.x, values.y) * asfloat(fetched.x);
    }
}

/// The same where the results are all gates, and the values are in memory.
public struct Gates<Activation : IActivation, let STRIDE : uint, let WEIGHTED : bool, let VALUE_STRIDE : uint> : IEpilogue
{
    float* y;
    float* weights;
    float* values;

    public override uint2 fetch(uint token, uint output) { return asuint(load2(values + token * VALUE_STRIDE + output)); }

    public void finish(uint token, uint output, float2 gates, uint2 fetched)
    {
        let gated = float2(Activation.gated(gates.x, asfloat(fetched.x)), Activation.gated(gates.y, asfloat(fetched.y)));
        store2(y + token * STRIDE + output, gated * (WEIGHTED ? weights[token] : 1));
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

/// Adds another layer's results first. Unless GATE_STRIDE is 0, the sigmoid of a token's gate multiplies them.
public struct Plus<Then : IEpilogue, let STRIDE : uint, let GATE_STRIDE : uint> : IEpilogue
{
    float* others;
    float* gates;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        let factor = GATE_STRIDE == 0 ? 1 : sigmoid(gates[token * GATE_STRIDE]);
        then.finish(token, output, values + roundedProduct(load2(others + token * STRIDE + output), factor), fetched);
    }
}

/// Multiplies by a factor for each output first. NVFP4 files have one for each tensor.
public struct Scaled<Then : IEpilogue> : IEpilogue
{
    float* scales;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token, output, values * load2(scales + output), fetched);
    }
}

/// The same with a pair of factors for each expert. Here a `token` is one of a real token's choices.
public struct ExpertScaled<Then : IEpilogue> : IEpilogue
{
    float* scales;
    uint* chosen;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token, output, values * load2(scales + 2 * chosenExpert(chosen, token)), fetched);
    }
}

/// Adds an expert's bias first.
public struct ExpertBiased<Then : IEpilogue, let ROWS : uint> : IEpilogue
{
    float* biases;
    uint* chosen;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        then.finish(token, output, values + load2(biases + chosenExpert(chosen, token) * ROWS + output), fetched);
    }
}

/// Adds the biases of a token's USED experts first, each with its weight.
public struct MixtureBiased<Then : IEpilogue, let ROWS : uint, let USED : uint> : IEpilogue
{
    float* biases;
    uint* chosen;
    float* weights;
    Then then;

    public override uint2 fetch(uint token, uint output) { return then.fetch(token, output); }

    public void finish(uint token, uint output, float2 values, uint2 fetched)
    {
        var sums = values;
        [ForceUnroll]
        for (uint i = 0; i < USED; i++)
            sums += load2(biases + chosen[token * USED + i] * ROWS + output) * weights[token * USED + i];
        then.finish(token, output, sums, fetched);
    }
}
