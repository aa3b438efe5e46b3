// Adds the value of each row's n-grams to its residual streams, as far as each stream agrees with their key for it.
// A workgroup for each stream of a row. It also leaves what it added, normalized, for `ngram_convolve`.
import common.batch;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

extern static const uint STREAMS;
extern static const uint WIDTH;
extern static const float EPSILON;

struct Arguments
{
    Batch* batch;
    /// For each row: a key for each stream, and then the value.
    float* projections;
    /// The weights of the three norms, each [stream][WIDTH].
    float* keyNorm;
    float* queryNorm;
    float* valueNorm;
    float* streams;
    float* normalized;
};
[vk::push_constant] Arguments arguments;

groupshared float4 vectors[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    if (workgroup.y >= arguments.batch->count)
        return;
    let inRow = workgroup.x * WIDTH;
    let inBatch = workgroup.y * STREAMS * WIDTH + inRow;
    let keys = arguments.projections + workgroup.y * (STREAMS + 1) * WIDTH + inRow;
    let values = arguments.projections + (workgroup.y * (STREAMS + 1) + STREAMS) * WIDTH;

    var sums = float4(0);
    for (uint column = 4 * thread; column < WIDTH; column += 4 * THREADS)
    {
        let key = load4(keys + column);
        let query = load4(arguments.streams + inBatch + column);
        let value = load4(values + column);
        let gains = load4(arguments.keyNorm + inRow + column) * load4(arguments.queryNorm + inRow + column);
        sums += float4(dot(key, key), dot(query, query), dot(value, value), dot(key * gains, query));
    }
    sums = reduce<Sum, 1, THREADS>(sums, thread, vectors);
    let means = sums.xyz / WIDTH;
    let agreement = sums.w * rsqrt(means.x + EPSILON) * rsqrt(means.y + EPSILON) * rsqrt(float(WIDTH));
    let gate = sigmoid(sign(agreement) * sqrt(max(abs(agreement), 1e-6)));
    let factor = rsqrt(gate * gate * means.z + EPSILON);

    for (uint column = 4 * thread; column < WIDTH; column += 4 * THREADS)
    {
        let gated = gate * load4(values + column);
        store4(arguments.streams + inBatch + column, load4(arguments.streams + inBatch + column) + gated);
        store4(arguments.normalized + inBatch + column, gated * factor * load4(arguments.valueNorm + inRow + column));
    }
}
