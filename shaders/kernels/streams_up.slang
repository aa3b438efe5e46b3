// The second half of mixing a few rows' residual streams: the second matrix gives a gate for each value of each stream,
// and the result is the mean of the gated, normalized streams.
//
// The matrix has many rows, and short ones. A team of TEAM threads has one, and SLOTS teams side by side have one column
// of every stream. Each workgroup first finishes what `streams_down` began, while its weights are on their way.
import common.batch;
import common.nonlinear;
import common.reduce;
import common.streams;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern static const uint STREAMS;
extern static const uint WIDTH;
extern static const uint RANK;
/// The first matrix's rows: RANK, and then any for the injections.
extern static const uint OUTPUTS;
extern static const uint TEAM;
/// STREAMS, rounded up to a power of two.
extern static const uint SLOTS;

struct Arguments
{
    Batch* batch;
    float* streams;
    float* normWeights;
    uint* weights;
    /// [row of the batch][stream][OUTPUTS, then the norm's factor]
    float* parts;
    float* mixed;
    float* injections;
};
[vk::push_constant] Arguments arguments;

static const uint GROUPS = (RANK + GROUP - 1) / GROUP;
static const uint DEPTH = (GROUPS + TEAM - 1) / TEAM;
static const uint SHARE = (GROUPS * GROUP + THREADS - 1) / THREADS;

/// [quad][group]
groupshared float4 staged[QUADS * GROUPS];
groupshared float1 sums[THREADS];

float firstResult(uint token, uint output)
{
    float sum = 0;
    [ForceUnroll]
    for (uint stream = 0; stream < STREAMS; stream++)
        sum += arguments.parts[(token * STREAMS + stream) * (OUTPUTS + 1) + min(output, OUTPUTS - 1)];
    return sum;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let token = workgroup.y;
    let slot = thread / TEAM % SLOTS;
    let stream = min(slot, STREAMS - 1);
    let column = (workgroup.x * THREADS + thread) / (TEAM * SLOTS);
    let output = stream * WIDTH + min(column, WIDTH - 1);
    if (token > 0 && token >= arguments.batch->count)
        return;

    float results[SHARE];
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
        results[i] = firstResult(token, i * THREADS + thread);
    let injected = firstResult(token, RANK + thread);
    let factor = arguments.parts[(token * STREAMS + stream) * (OUTPUTS + 1) + OUTPUTS];
    let normalized = arguments.streams[token * STREAMS * WIDTH + output] * arguments.normWeights[output] * factor;
    Weights weights[DEPTH];
    [ForceUnroll]
    for (uint i = 0; i < DEPTH; i++)
        weights[i] = Weights.load(arguments.weights + output * Weights.rowWords(RANK), RANK, min(i * TEAM + thread % TEAM, GROUPS - 1));

    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let at = i * THREADS + thread;
        if (at < GROUPS * GROUP)
            staged[at % GROUP / 4 * GROUPS + at / GROUP][at % 4] = at < RANK ? bottleneck(results[i], STREAMS) : 0;
    }
    GroupMemoryBarrierWithGroupSync();

    var products = float4(0);
    [ForceUnroll]
    for (uint i = 0; i < DEPTH; i++)
    {
        let group = i * TEAM + thread % TEAM;
        if (group >= GROUPS)
            continue;
        let unpacked = weights[i].unpack();
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
            products = fma(unpacked.floats(quad), staged[quad * GROUPS + group], products);
    }
    let gate = sigmoid(reduce<Sum, 1, TEAM>(total(products), thread, sums));
    let mixed = reduce<Sum, TEAM, TEAM * SLOTS>(slot < STREAMS ? gate * normalized : 0, thread, sums) / STREAMS;
    if (thread % (TEAM * SLOTS) == 0 && column < WIDTH)
        arguments.mixed[token * WIDTH + column] = mixed;
    if (workgroup.x == 0 && RANK + thread < OUTPUTS)
        arguments.injections[token * STREAMS + thread] = injection(injected, STREAMS);
}
