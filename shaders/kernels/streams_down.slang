// The first half of mixing a few rows' residual streams: each stream's norm, and its part of the first matrix's results.
//
// The matrix has few rows, and long ones. So a workgroup has one stream's columns of some of them, a row for each team
// of TEAM threads, and `streams_up` adds the streams' parts up. The weights are on their way while the stream is staged.
import common.batch;
import common.reduce;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern static const uint STREAMS;
extern static const uint WIDTH;
extern static const float EPSILON;
/// Rows of the whole matrix.
extern static const uint OUTPUTS;
extern static const uint TEAM;

struct Arguments
{
    Batch* batch;
    float* streams;
    float* normWeights;
    uint* weights;
    /// [row of the batch][stream][OUTPUTS, then the norm's factor]
    float* parts;
    /// The rows that `weights` has: a matrix whose tensors differ in format is several dispatches.
    uint firstOutput;
    uint outputs;
};
[vk::push_constant] Arguments arguments;

static const uint GROUPS = WIDTH / GROUP;
static const uint DEPTH = (GROUPS + TEAM - 1) / TEAM;
static const uint SHARE = (WIDTH / 4 + THREADS - 1) / THREADS;
/// One more than there are groups, which spreads a group's quads over the banks.
static const uint PITCH = GROUPS + 1;

groupshared float4 staged[QUADS * PITCH];
groupshared float1 sums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let stream = workgroup.z * STREAMS + workgroup.y;
    let output = workgroup.x * (THREADS / TEAM) + thread / TEAM;
    if (workgroup.z > 0 && workgroup.z >= arguments.batch->count)
        return;

    float4 values[SHARE], gains[SHARE];
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let column = 4 * min(i * THREADS + thread, WIDTH / 4 - 1);
        values[i] = load4(arguments.streams + stream * WIDTH + column);
        gains[i] = load4(arguments.normWeights + workgroup.y * WIDTH + column);
    }
    let row = arguments.weights + min(output, arguments.outputs - 1) * Weights.rowWords(STREAMS * WIDTH);
    Weights weights[DEPTH];
    [ForceUnroll]
    for (uint i = 0; i < DEPTH; i++)
        weights[i] = Weights.load(row, STREAMS * WIDTH, workgroup.y * GROUPS + min(i * TEAM + thread % TEAM, GROUPS - 1));

    float squares = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let quad = i * THREADS + thread;
        if (quad >= WIDTH / 4)
            continue;
        squares += dot(values[i], values[i]);
        staged[quad % QUADS * PITCH + quad / QUADS] = values[i] * gains[i];
    }
    GroupMemoryBarrierWithGroupSync();
    let factor = rsqrt(reduce<Sum, 1, THREADS>(squares, thread, sums) / WIDTH + EPSILON);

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
            products = fma(unpacked.floats(quad), staged[quad * PITCH + group], products);
    }
    let result = reduce<Sum, 1, TEAM>(total(products), thread, sums) * factor;
    let parts = arguments.parts + stream * (OUTPUTS + 1);
    if (thread % TEAM == 0 && output < arguments.outputs)
        parts[arguments.firstOutput + output] = result;
    if (thread == 0 && arguments.firstOutput + output == 0)
        parts[OUTPUTS] = factor;
}
