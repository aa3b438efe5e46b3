// Activation functions. None of them overflows: drivers' own tanh gives NaN for large arguments.
module nonlinear;

public float sigmoid(float x) { return 1 / (1 + exp(x < -80 ? 80 : -x)); }
public float silu(float x) { return x * sigmoid(x); }

/// Below -4 the logarithm would be of nearly 1, where GPUs compute it coarsely.
public float softplus(float x)
{
    let small = exp(-abs(x));
    return max(x, 0) + (abs(x) > 4 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}

public interface IActivation
{
    static float gated(float gate, float value);
}

public struct Silu : IActivation
{
    public static float gated(float gate, float value) { return silu(gate) * value; }
}

/// The tanh approximation.
public struct Gelu : IActivation
{
    public static float gated(float gate, float value)
    {
        return gate * sigmoid(1.5957691216 * gate * (1 + 0.044715 * gate * gate)) * value;
    }
}

/// x times the normal distribution's CDF, which is within 1e-7 by formula 26.2.17 of Abramowitz and Stegun.
public struct ExactGelu : IActivation
{
    public static float gated(float gate, float value)
    {
        let t = 1 / (1 + 0.2316419 * abs(gate));
        let series = t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
        let tail = 0.3989422804 * exp(-0.5 * min(gate * gate, 160)) * series;
        return gate * (gate < 0 ? tail : 1 - tail) * value;
    }
}

public struct SquaredRelu : IActivation
{
    public static float gated(float gate, float value) { return (gate < 0 ? 0 : gate * gate) * value; }
}

/// gpt-oss's. Comparisons keep a NaN, which `min` need not.
public struct ClampedSilu : IActivation
{
    public static float gated(float gate, float value)
    {
        let limited = gate > 7 ? 7 : gate;
        return limited * sigmoid(1.702 * limited) * ((abs(value) > 7 ? 7 * sign(value) : value) + 1);
    }
}
