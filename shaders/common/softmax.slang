// A softmax-weighted sum that is taken in parts, in any order.
module softmax;

/// Below any score, but finite, so that the difference of two is not NaN.
public static const float NO_SCORE = -1e30;

/// Four dimensions of the sum over some of the keys. Each term is weighted by exp2(score - largest), and `weight` is
/// the sum of those weights.
public struct Partial
{
    public float largest;
    public float weight;
    public float4 sums;

    public static Partial empty() { return { NO_SCORE, 0, float4(0) }; }

    public Partial plus(Partial other)
    {
        let raised = max(largest, other.largest);
        let factors = exp2(float2(largest, other.largest) - raised);
        return { raised, dot(float2(weight, other.weight), factors), sums * factors.x + other.sums * factors.y };
    }

    public float4 result() { return sums / weight; }
}
