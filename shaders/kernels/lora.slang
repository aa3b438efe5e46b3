// The work of LoRAs between two linear layers, for one token. It has two halves, and either may be absent:
//  1. The layer before added its results to x. Its update is added too: x += up(...).
//  2. The layer after reads x. This takes the partial sums of its down(x), with the norm's weights but not its factor.
// A workgroup has one span of x, with a column for each thread.
import common.activations;
import common.counters;
import common.low_rank;
import common.reduce;
import common.subgroup;
import common.words;

extern struct Dependency : IDependency = Barriers;
extern static const uint DOWN_RANK;

struct Arguments
{
    Dependency dependency;
    Input input;
    Up up;
    uint* down;
    /// [DOWN_RANK][SPANS]
    float* partialSums;
};
[vk::push_constant] Arguments arguments;

static const uint SPANS = (COLUMNS + 4 * THREADS - 1) / (4 * THREADS) * 4;
/// A team has a thread for each octet of the span, and there are eight teams. Each takes every eighth row of `down`.
static const uint TEAM = THREADS / 8;
static const uint TURNS = (DOWN_RANK + 7) / 8;

groupshared float4 span[THREADS / 4];
groupshared float1 neighbours[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let exists = workgroup.x * THREADS + thread < COLUMNS;
    let column = min(workgroup.x * THREADS + thread, COLUMNS - 1);
    let lane = thread % TEAM;

    // All loads come first, so that they wait for memory together.
    let gain = NORMALIZE ? arguments.input.normWeights[column] : 1;
    uint4 ups[UP_OCTETS + 1];
    uint4 downs[TURNS + 1];
    [ForceUnroll]
    for (uint i = 0; i < UP_OCTETS; i++)
        ups[i] = arguments.up.load(column, i);
    [ForceUnroll]
    for (uint i = 0; i < TURNS; i++)
        downs[i] = loadOctet(arguments.down, COLUMNS, min(8 * i + thread / TEAM, DOWN_RANK - 1), min(workgroup.x * TEAM + lane, OCTETS - 1));
    arguments.dependency.wait(thread);
    var value = arguments.input.rows[column];

    if (UP_RANK > 0)
    {
        arguments.up.gather(thread, THREADS);
        GroupMemoryBarrierWithGroupSync();
        [ForceUnroll]
        for (uint i = 0; i < UP_OCTETS; i++)
            value += Up.times(ups[i], i);
        if (exists)
            arguments.input.rows[column] = value;
    }
    if (DOWN_RANK > 0)
    {
        span[thread / 4][thread % 4] = exists ? value * gain : 0;
        GroupMemoryBarrierWithGroupSync();
    }
    [ForceUnroll]
    for (uint i = 0; i < TURNS; i++)
    {
        let sum = reduce<Sum, 1, TEAM>(dotOctet(downs[i], span[2 * lane], span[2 * lane + 1]), thread, neighbours);
        let rank = 8 * i + thread / TEAM;
        if (lane == 0 && rank < DOWN_RANK)
            arguments.partialSums[rank * SPANS + workgroup.x] = sum;
    }
    arguments.dependency.signal(thread);
}
