// One token through a linear layer: norm, multiplication and epilogue in one dispatch. This is most of decoding,
// and its speed is the speed at which weights arrive from memory.
//
// A few large workgroups stay for the whole matrix. Each stages the input in shared memory once. Then each *team* of
// TEAM threads takes a set of 2 * PAIRS rows at a time: a thread multiplies every TEAM-th group of each row, and the
// team adds up. A thread always has its next DEPTH groups of each row on their way, during the staging too, so that
// memory is never idle.
//
// It can also take a few tokens, in *tiles* of TOKENS that share the weights they load. The workgroups are dealt out
// among the tiles. Tokens with experts of their own are each a tile.
import common.activations;
import common.batch;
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
extern static const uint TOKENS;
/// The most tiles of a batch.
extern static const uint TILES;
/// Pieces of shared memory for a token's staged input, or 0 if it is too long for that and `stage_operands` has run.
extern static const uint SHARED_PIECES;
/// Pieces that it takes at the least if it has a counter. Its workgroups then start as cores come free, and this keeps
/// them from crowding onto the first that do.
extern static const uint RESERVED_PIECES;

struct Arguments
{
    Dependency dependency;
    Batch* batch;
    Input input;
    uint* staged;
    float* factors;
    Selection matrix;
    Epilogue epilogue;
};
[vk::push_constant] Arguments arguments;

static const uint SETS = (ROWS + 2 * PAIRS - 1) / (2 * PAIRS);
/// Whether a team has at most one set, even with the most tiles.
static const bool ONE_ROUND = SETS <= THREADS / TEAM * (WORKGROUPS / TILES);
static const uint SWEEP = TEAM * DEPTH;

static const uint LEAST_PIECES = Dependency.COUNTED ? RESERVED_PIECES : 1;

groupshared uint4 sharedPieces[TOKENS * SHARED_PIECES > LEAST_PIECES ? TOKENS * SHARED_PIECES : LEAST_PIECES];
groupshared float2 partialSums[THREADS];

/// A workgroup's tokens, and its place among the workgroups that have them.
struct Tile
{
    uint first;
    uint count;
    uint workgroup;
    uint workgroups;

    __init(uint number)
    {
        let tokens = TOKENS * TILES == 1 ? 1 : arguments.batch->count;
        let tiles = TILES == 1 ? 1 : divideUp(tokens, TOKENS);
        first = number % tiles * TOKENS;
        count = TOKENS == 1 ? 1 : min(tokens - first, TOKENS);
        workgroup = number / tiles;
        workgroups = WORKGROUPS / tiles;
    }

    /// Past the last token, it is that one.
    uint token(uint t) { return first + min(t, count - 1); }
}

struct SharedPieces : IPieces
{
    uint first;

    __init(uint t, uint group) { first = t * SHARED_PIECES + group; }

    uint4 get(uint piece) { return sharedPieces[piece * GROUPS + first]; }
    void set(uint piece, uint4 value) { sharedPieces[piece * GROUPS + first] = value; }

    void setPair(uint piece, uint pair, uint2 value)
    {
        sharedPieces[piece * GROUPS + first][2 * pair] = value.x;
        sharedPieces[piece * GROUPS + first][2 * pair + 1] = value.y;
    }
}

/// A thread's share of the input, on its way to shared memory.
struct Share
{
    static const uint SIZE = SHARED_PIECES == 0 ? 1 : (OCTETS + THREADS - 1) / THREADS;

    Loaded octets[TOKENS * SIZE];

    /// With the norm's weights alone.
    __init(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < TOKENS * SIZE; i++)
            octets[i] = i < SIZE ? arguments.input.loadNorm(i * THREADS + thread) : octets[i % SIZE];
    }

    [mutating]
    void load(Tile tile, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < TOKENS * SIZE; i++)
            octets[i].raw = arguments.input.loadValues(tile.token(i / SIZE), i % SIZE * THREADS + thread);
    }

    /// Returns the norm's factor of the tile's token number `mine`.
    float stage(Tile tile, uint mine, uint thread)
    {
        if (SHARED_PIECES == 0)
            return arguments.factors[tile.token(mine)];
        float squares[TOKENS] = {};
        [ForceUnroll]
        for (uint i = 0; i < TOKENS * SIZE; i++)
        {
            let octet = i % SIZE * THREADS + thread;
            Operand.stage(SharedPieces(i / SIZE, octet / 4), octets[i].weighted(squares[i / SIZE]), octet < OCTETS, thread);
        }
        GroupMemoryBarrierWithGroupSync();
        float factor = 0;
        [ForceUnroll]
        for (uint t = 0; t < TOKENS; t++)
            factor = select(t == mine, Input.factor(squares[t], thread), factor);
        return factor;
    }
}

Operand stagedInput(Tile tile, uint t, uint group, uint part)
{
    if (SHARED_PIECES == 0)
        return Operand.load(DevicePieces(arguments.staged, Operand.PIECES, tile.token(t), group), part);
    return Operand.load(SharedPieces(t, group), part);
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
    __init(Tile tile, uint set, uint group)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * PAIRS; i++)
        {
            let first = set < SETS ? set * 2 * PAIRS : 0;
            let row = ROWS % (2 * PAIRS) == 0 ? first + i : min(first + i, ROWS - 1);
            weights[i] = arguments.matrix.load<Weights>(tile.first, row, exists(group) ? group : GROUPS - 1);
        }
    }

    void multiply(Tile tile, uint group, inout float2 sums[PAIRS][TOKENS])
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
            Operand x[TOKENS];
            [ForceUnroll]
            for (uint t = 0; t < TOKENS; t++)
                x[t] = stagedInput(tile, t, group, part);
            [ForceUnroll]
            for (uint i = 0; i < 2 * PAIRS; i++)
            {
                let decoded = Operand.decode(unpacked[i], part);
                [ForceUnroll]
                for (uint t = 0; t < TOKENS; t++)
                    sums[i / 2][t][i % 2] = decoded.multiplyAdd(x[t], sums[i / 2][t][i % 2]);
            }
        }
    }
}

Slice[DEPTH] firstSlices(Tile tile, uint team, uint lane)
{
    Slice slices[DEPTH];
    [ForceUnroll]
    for (uint i = 0; i < DEPTH; i++)
        slices[i] = Slice(tile, team, i * TEAM + lane);
    return slices;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % TEAM;
    let mine = lane % TOKENS;  // the token whose results this thread finishes
    let tile = Tile(workgroup.x);
    if (TILES > 1 && tile.workgroup >= tile.workgroups)
        return arguments.dependency.signal(thread);
    let teams = THREADS / TEAM * tile.workgroups;
    let team = thread / TEAM * tile.workgroups + tile.workgroup;  // so that a last, partial round is spread over all cores

    // Loads come back in order, so the input must not queue behind the weights, unless it has to be waited for anyway.
    let early = Dependency.OVERLAPS && Selection.FIXED;
    Slice slices[DEPTH];
    var share = Share(thread);
    if (early)
        slices = firstSlices(tile, team, lane);
    arguments.dependency.wait(thread);
    share.load(tile, thread);
    arguments.matrix.choose(tile.first, thread);
    if (!early)
        slices = firstSlices(tile, team, lane);
    arguments.matrix.weigh(tile.first, tile.workgroup == 0, thread);
    let factor = share.stage(tile, mine, thread);

    let end = TEAM > SUBGROUP_SIZE ? roundUp(SETS, teams) : SETS;  // teams that add up through barriers stay together
    [loop]
    for (uint set = team; set < end || ONE_ROUND; set += teams)
    {
        float2 sums[PAIRS][TOKENS] = {};
        uint2 fetched[PAIRS];
        uint4 updates[PAIRS];
        [ForceUnroll]
        for (uint pair = 0; pair < PAIRS; pair++)
        {
            let result = arguments.matrix.result(tile.token(mine), 2 * min(set * PAIRS + pair, (ROWS - 1) / 2));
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
                slices[i].multiply(tile, first + i * TEAM + lane, sums);
                if (GROUPS > SWEEP || !ONE_ROUND)
                    slices[i] = Slice(tile, more ? set : set + teams, (more ? first + SWEEP : 0) + i * TEAM + lane);
            }
        }

        [ForceUnroll]
        for (uint pair = 0; pair < PAIRS; pair++)
        {
            arguments.matrix.addUpdate(rowsOf(set, pair), lane, TEAM, updates[pair], sums[pair][0]);
            let values = reduceEach<TEAM>(sums[pair], thread, partialSums) * factor;
            let row = 2 * (set * PAIRS + pair);
            let result = arguments.matrix.result(tile.token(mine), row);
            if (lane < tile.count && row < ROWS)
                arguments.epilogue.finish(result.x, result.y, values, fetched[pair]);
        }
        if (ONE_ROUND)
            break;
    }
    arguments.dependency.signal(thread);
}
