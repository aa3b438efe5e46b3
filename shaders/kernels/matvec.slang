// One token through a linear layer: norm, multiplication and epilogue in one dispatch. This is most of decoding,
// and its speed is the speed at which weights arrive from memory.
//
// A few large workgroups stay for the whole matrix. Each stages the input in shared memory once. Then each *team* of
// TEAM threads takes a set of 2 * PAIRS rows at a time: a thread multiplies every TEAM-th group of each row, and the
// team adds up. A thread always has its next DEPTH groups of each row on their way, during the staging too, so that
// memory is never idle.
import common.activations;
import common.counters;
import common.epilogues;
import common.operands;
import common.reduce;
import common.selection;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Dependency : IDependency = Barriers;
extern struct Weights : IFormat;
extern struct Selection : ISelection;
extern struct Operand : IOperand;
extern struct Epilogue : IEpilogue;
extern static const uint ROWS;
extern static const uint WORKGROUPS;
extern static const uint TEAM;
extern static const uint PAIRS;
extern static const uint DEPTH;
/// Pieces of shared memory for the staged input, or 0 if it is too long for that and `stage_operands` has run.
extern static const uint SHARED_PIECES;
/// Pieces that it takes at the least if it has a counter. Its workgroups then start as cores come free, and this keeps
/// them from crowding onto the first that do.
extern static const uint RESERVED_PIECES;

struct Arguments
{
    Dependency dependency;
    Input input;
    uint* staged;
    float* factors;
    Selection matrix;
    Epilogue epilogue;
};
[vk::push_constant] Arguments arguments;

static const uint SETS = (ROWS + 2 * PAIRS - 1) / (2 * PAIRS);
static const uint TEAMS = THREADS / TEAM * WORKGROUPS;
static const uint SWEEP = TEAM * DEPTH;

static const uint LEAST_PIECES = Dependency.COUNTED ? RESERVED_PIECES : 1;

groupshared uint4 sharedPieces[SHARED_PIECES > LEAST_PIECES ? SHARED_PIECES : LEAST_PIECES];
groupshared float2 partialSums[THREADS];

struct SharedPieces : IPieces
{
    uint group;

    uint4 get(uint piece) { return sharedPieces[piece * GROUPS + group]; }
    void set(uint piece, uint4 value) { sharedPieces[piece * GROUPS + group] = value; }

    void setPair(uint piece, uint pair, uint2 value)
    {
        sharedPieces[piece * GROUPS + group][2 * pair] = value.x;
        sharedPieces[piece * GROUPS + group][2 * pair + 1] = value.y;
    }
}

/// A thread's share of the input, on its way to shared memory.
struct Share
{
    static const uint SIZE = SHARED_PIECES == 0 ? 1 : (OCTETS + THREADS - 1) / THREADS;

    Loaded octets[SIZE];

    /// With the norm's weights alone.
    __init(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
            octets[i] = arguments.input.loadNorm(i * THREADS + thread);
    }

    [mutating]
    void load(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
            octets[i].raw = arguments.input.loadValues(0, i * THREADS + thread);
    }

    /// Returns the norm's factor.
    float stage(uint thread)
    {
        if (SHARED_PIECES == 0)
            return arguments.factors[0];
        float squares = 0;
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let octet = i * THREADS + thread;
            Operand.stage(SharedPieces(octet / 4), octets[i].weighted(squares), octet < OCTETS, thread);
        }
        GroupMemoryBarrierWithGroupSync();
        return Input.factor(squares, thread);
    }
}

Operand stagedInput(uint group, uint part)
{
    if (SHARED_PIECES == 0)
        return Operand.load(DevicePieces(arguments.staged, Operand.PIECES, 0, group), part);
    return Operand.load(SharedPieces(group), part);
}

bool exists(uint group) { return GROUPS % SWEEP == 0 || group < GROUPS; }

/// Past the last row, they are that one.
uint2 rowsOf(uint set, uint pair) { return min(2 * (set * PAIRS + pair) + uint2(0, 1), ROWS - 1); }

/// One group of each row of a set.
struct Slice
{
    Weights weights[2 * PAIRS];

    /// Past the edges this loads what is in the cache anyway. A branch around it would make compilers copy the
    /// registers, and so wait for them.
    __init(uint set, uint group)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * PAIRS; i++)
        {
            let first = set < SETS ? set * 2 * PAIRS : 0;
            let row = ROWS % (2 * PAIRS) == 0 ? first + i : min(first + i, ROWS - 1);
            weights[i] = arguments.matrix.load<Weights>(row, exists(group) ? group : GROUPS - 1);
        }
    }

    void multiply(uint group, inout float2 sums[PAIRS])
    {
        if (!exists(group))
            return;
        Weights.Unpacked unpacked[2 * PAIRS];
        [ForceUnroll]
        for (uint i = 0; i < 2 * PAIRS; i++)
            unpacked[i] = weights[i].unpack();
        [ForceUnroll]
        for (uint part = 0; part < Operand.PARTS; part++)
        {
            let x = stagedInput(group, part);
            [ForceUnroll]
            for (uint i = 0; i < 2 * PAIRS; i++)
                sums[i / 2][i % 2] = Operand.decode(unpacked[i], part).multiplyAdd(x, sums[i / 2][i % 2]);
        }
    }
}

Slice[DEPTH] firstSlices(uint team, uint lane)
{
    Slice slices[DEPTH];
    [ForceUnroll]
    for (uint i = 0; i < DEPTH; i++)
        slices[i] = Slice(team, i * TEAM + lane);
    return slices;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % TEAM;
    let team = thread / TEAM * WORKGROUPS + workgroup.x;  // so that a last, partial round is spread over all cores

    // Loads come back in order, so the input must not queue behind the weights, unless it has to be waited for anyway.
    let early = Dependency.OVERLAPS && Selection.FIXED;
    Slice slices[DEPTH];
    var share = Share(thread);
    if (early)
        slices = firstSlices(team, lane);
    arguments.dependency.wait(thread);
    share.load(thread);
    arguments.matrix.choose(thread);
    if (!early)
        slices = firstSlices(team, lane);
    arguments.matrix.weigh(workgroup.x, thread);
    let factor = share.stage(thread);

    let end = TEAM > SUBGROUP_SIZE ? roundUp(SETS, TEAMS) : SETS;  // teams that add up through barriers stay together
    [loop]
    for (uint set = team; set < end || SETS <= TEAMS; set += TEAMS)
    {
        float2 sums[PAIRS];
        uint2 fetched[PAIRS];
        uint4 updates[PAIRS];
        [ForceUnroll]
        for (uint pair = 0; pair < PAIRS; pair++)
        {
            sums[pair] = 0;
            let result = arguments.matrix.result(2 * min(set * PAIRS + pair, (ROWS - 1) / 2));
            fetched[pair] = arguments.epilogue.fetch(result.x, result.y);
            updates[pair] = arguments.matrix.fetchUpdate(rowsOf(set, pair), lane);
        }

        [loop]
        for (uint first = 0; first < GROUPS; first += SWEEP)
        {
            let more = first + SWEEP < GROUPS;
            [ForceUnroll]
            for (uint i = 0; i < DEPTH; i++)
            {
                slices[i].multiply(first + i * TEAM + lane, sums);
                if (GROUPS > SWEEP || SETS > TEAMS)
                    slices[i] = Slice(more ? set : set + TEAMS, (more ? first + SWEEP : 0) + i * TEAM + lane);
            }
        }

        [ForceUnroll]
        for (uint pair = 0; pair < PAIRS; pair++)
        {
            arguments.matrix.addUpdate(rowsOf(set, pair), lane, TEAM, updates[pair], sums[pair]);
            let values = reduce<Sum, 1, TEAM>(sums[pair], thread, partialSums) * factor;
            let row = 2 * (set * PAIRS + pair);
            let result = arguments.matrix.result(row);
            if (lane == 0 && row < ROWS)
                arguments.epilogue.finish(result.x, result.y, values, fetched[pair]);
        }
        if (SETS <= TEAMS)
            break;
    }
    arguments.dependency.signal(thread);
}
