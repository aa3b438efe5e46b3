// Flash attention over the compressed cache of latent attention (MLA, https://arxiv.org/abs/2405.04434), on cooperative
// matrices of any shape and order. All heads share each key, so even one row's queries make matrices: this kernel serves
// both prompts and decoding. A key begins with its value, and is loaded once for both.
//
// A query has 576 dimensions and a result 512, which is too much for one subgroup's registers. So the subgroups divide
// the dimensions rather than the queries. Each has a *slice* of the value's dimensions, and at most one matrix of the
// others, for all of the workgroup's queries. Each turn takes KEYS keys:
//  1. A subgroup brings its own dimensions of them into shared memory, and puts its part of every score into `cells`.
//  2. TEAM threads for each query add up the parts, and turn the scores into the softmax's weights.
//  3. Each subgroup weighs its slice of the values.
import common.attention;
import common.matrix;

extern struct Kv : IKvFormat;
/// Matrices of queries in a workgroup.
extern static const uint HEIGHT;
/// Whether a workgroup has queries of one row, and a `Split` of its keys. Otherwise it has a tile of a prompt's queries.
extern static const bool BY_ROW;

[vk::push_constant] Attention<Kv> arguments;

typealias Left = LeftMatrix<HalfElement>;
typealias Right = RightMatrix<HalfElement>;

static const uint TILE = HEIGHT * MATRIX_M;
static const uint KEYS = MATRIX_K;
static const uint TEAM = KEYS / 4;
static const uint PARTS = THREADS / SUBGROUP_SIZE;
static const uint SLICE = (VALUE_HEAD + PARTS * MATRIX_K - 1) / (PARTS * MATRIX_K) * MATRIX_K;
/// Whether keys have dimensions beyond all the slices.
static const bool HAS_REST = DIMS > PARTS * SLICE;
/// Matrices that a subgroup has of each query, and of each result.
static const uint DEPTH = SLICE / MATRIX_K + (HAS_REST ? 1 : 0);
static const uint WIDTH = SLICE / MATRIX_N;
// Each is a little more than a row has, which spreads the rows over the banks.
static const uint KEY_PITCH = (HAS_REST ? DIMS : PARTS * SLICE) / 8 + 1;
static const uint CELL_PITCH = PARTS * TEAM + 2;
static const uint WEIGHT_PITCH = KEYS / 2 + 4;
/// Scores may exceed the one that they are measured from by this much, so the sums are seldom scaled. Halves hold 2^8.
static const float HEADROOM = 8;

/// [key][dimension], as halves.
groupshared uint4 keyTile[KEYS * KEY_PITCH];
/// [query][subgroup][key], as floats. A subgroup's own cells also carry its factors and its results.
groupshared uint4 cells[TILE * CELL_PITCH];
/// [query][key], as halves.
groupshared uint weightTile[TILE * WEIGHT_PITCH];
/// For each query: what its sums must be multiplied by in this turn, and at the end its reference and its weight.
groupshared float factors[TILE];
groupshared float2 totals[TILE];
groupshared float1 neighbours[THREADS];

/// Where the dimensions of one of a subgroup's DEPTH matrices begin. That may be past the end of a key.
uint firstDim(uint matrix)
{
    return matrix < SLICE / MATRIX_K ? subgroupId() * SLICE + matrix * MATRIX_K : PARTS * SLICE + subgroupId() * MATRIX_K;
}

/// The same in the keys' tile. A subgroup that has none of the rest takes its first matrix again, and multiplies it by zeros.
uint firstOctet(uint matrix) { return (firstDim(matrix) < DIMS || matrix < SLICE / MATRIX_K ? firstDim(matrix) : firstDim(0)) / 8; }

uint ownCell(uint query) { return query * CELL_PITCH + subgroupId() * TEAM; }

/// A thread's share of OCTETS octets of each key, on their way from the cache to the tile.
struct Share<let OCTETS : uint>
{
    static const uint SIZE = (KEYS * OCTETS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;

    Kv octets[SIZE];

    static uint item(uint i, uint lane) { return (i * SUBGROUP_SIZE + lane) % (KEYS * OCTETS); }

    /// Positions past the `last` may hold anything, and NaN times a weight of zero is NaN: they are never read.
    __init(uint* page, uint firstKey, uint last, uint first, uint lane)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let key = arguments.cached(page, Cached.Keys, 0, min(firstKey + item(i, lane) / OCTETS, last));
            octets[i] = Kv.load(key, DIMS, min(first + item(i, lane) % OCTETS, DIMS / 8 - 1));
        }
    }

    void store(uint first, uint lane)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
            keyTile[item(i, lane) / OCTETS * KEY_PITCH + first + item(i, lane) % OCTETS] = octets[i].halves();
    }
}

/// A thread's share of its subgroup's dimensions of one turn's keys.
struct Keys
{
    Share<SLICE / 8> slice;
    Share<MATRIX_K / 8> rest;

    __init(PageTable table, uint firstKey, uint end, uint lane)
    {
        let page = table.page(min(firstKey, end - 1));
        slice = Share<SLICE / 8>(page, firstKey, end - 1, firstOctet(0), lane);
        rest = Share<MATRIX_K / 8>(page, firstKey, end - 1, firstOctet(DEPTH - 1), lane);
    }

    void store(uint lane)
    {
        slice.store(firstOctet(0), lane);
        if (HAS_REST)
            rest.store(firstOctet(DEPTH - 1), lane);
    }
}

/// What a workgroup has to do: a tile of a chunk's queries, over a split of their keys.
struct Work
{
    uint tile;
    Chunk chunk;
    Split split;

    /// With nothing to do, the chunk has no rows.
    __init(uint3 workgroup)
    {
        tile = BY_ROW ? workgroup.x : workgroup.y;
        split = { 0, 0, 1, 0 };
        if (BY_ROW)
        {
            split = arguments.split(workgroup.y, workgroup.z);
            let row = loadRow(arguments.rows, split.row);
            chunk = { row.sequence, split.row, split.count > 0 && row.sequence != NO_SEQUENCE ? 1 : 0, row.place };
        }
        else
            chunk = arguments.prompt(tile, TILE);
    }

    Query query(uint number) { return Query(chunk, 0, tile * TILE + number); }
}

/// The subgroup's dimensions of all the queries.
struct Queries
{
    Left held[HEIGHT * DEPTH];

    /// A matrix may reach past the chunk's queries. What it finds there stays in rows whose results are dropped.
    [ForceInline]
    __init(Work work)
    {
        let first = (uint*)arguments.queries + (work.chunk.firstRow * HEADS + work.tile * TILE) * (DIMS / 2);
        [ForceUnroll]
        for (uint i = 0; i < HEIGHT * DEPTH; i++)
        {
            held[i] = Left(0.0h);
            if (firstDim(i % DEPTH) < DIMS)
                held[i] = Left.Load<BY_ROWS>((half*)first, i / DEPTH * MATRIX_M * DIMS + firstDim(i % DEPTH), DIMS);
        }
    }

    /// Puts the subgroup's parts of the scores into its cells.
    [ForceInline]
    void score()
    {
        [ForceUnroll]
        for (uint key = 0; key < KEYS; key += MATRIX_N)
        {
            SumMatrix scores[HEIGHT];
            [ForceUnroll]
            for (uint d = 0; d < DEPTH; d++)
            {
                let keys = Right.Load<BY_COLUMNS>(keyTile, key * KEY_PITCH + firstOctet(d), KEY_PITCH);
                [ForceUnroll]
                for (uint h = 0; h < HEIGHT; h++)
                {
                    if (d == 0)
                        scores[h] = SumMatrix(0.0);
                    scores[h] = multiplyAdd<HalfElement>(held[h * DEPTH + d], keys, scores[h]);
                }
            }
            [ForceUnroll]
            for (uint h = 0; h < HEIGHT; h++)
                scores[h].Store<BY_ROWS>(cells, ownCell(h * MATRIX_M) + key / 4, CELL_PITCH);
        }
    }
}

/// A thread's share of one query's online softmax: four keys of each turn. Threads past the last query's team idle.
struct Softmax
{
    uint query;
    /// How many keys the query sees.
    uint seen;
    /// What weights are measured from: at most HEADROOM below the largest score so far.
    float reference;
    float weight;

    __init(Work work, uint thread)
    {
        let team = thread / TEAM;
        query = team & ~3u | team % 2 * 2 | team / 2 % 2;  // so that neighbouring teams' cells are in different banks
        seen = query < TILE && work.query(query).exists ? work.query(query).lastKey + 1 : 0;
        reference = NO_SCORE;
        weight = 0;
    }

    [ForceInline, mutating]
    void weigh(uint firstKey, uint thread)
    {
        var scores = float4(0);
        if (query < TILE)
        {
            [ForceUnroll]
            for (uint part = 0; part < PARTS; part++)
                scores += asfloat(cells[query * CELL_PITCH + part * TEAM + thread % TEAM]);
        }
        scores = select(firstKey + thread % TEAM * 4 + uint4(0, 1, 2, 3) < seen, scores, 2 * NO_SCORE);
        let peak = reduce<Max, 1, TEAM>(largest(scores), thread, neighbours);
        let raised = peak > reference + HEADROOM ? peak : reference;
        let factor = raised > reference ? exp2(reference - raised) : 1;
        reference = raised;

        let weights = exp2(scores - reference);
        let words = uint2(packHalves(weights.xy), packHalves(weights.zw));
        let rounded = float4(unpackHalves(words.x), unpackHalves(words.y));  // on AMD always down
        weight = roundedProduct(weight, factor).x + total(rounded);
        if (query >= TILE)
            return;
        weightTile[query * WEIGHT_PITCH + thread % TEAM * 2] = words.x;
        weightTile[query * WEIGHT_PITCH + thread % TEAM * 2 + 1] = words.y;
        if (thread % TEAM == 0)
            factors[query] = factor;
    }

    [ForceInline]
    void finish(uint thread)
    {
        let whole = reduce<Sum, 1, TEAM>(weight, thread, neighbours);
        if (query < TILE && thread % TEAM == 0)
            totals[query] = float2(reference, whole);
    }
}

/// The subgroup's slice of all the weighted sums.
struct Results
{
    /// A subgroup's cells for one matrix of each query's results, and how many of them a thread takes.
    static const uint QUADS = MATRIX_N / 4;
    static const uint SHARE = (TILE * QUADS + SUBGROUP_SIZE - 1) / SUBGROUP_SIZE;

    SumMatrix sums[HEIGHT * WIDTH];

    [ForceInline]
    __init()
    {
        [ForceUnroll]
        for (uint i = 0; i < HEIGHT * WIDTH; i++)
            sums[i] = SumMatrix(0.0);
    }

    /// Two matrices of one type have their elements in the same order, whichever that is. All subgroups read the same
    /// factors, so they all take the same branch.
    [ForceInline, mutating]
    void scale(uint lane)
    {
        var least = 1.0;
        [ForceUnroll]
        for (uint first = 0; first < TILE; first += SUBGROUP_SIZE)
            least = min(least, factors[min(first + lane, TILE - 1)]);
        [branch]
        if (!inAnyLane(least < 1))
            return;
        [loop]
        for (uint item = lane; item < TILE * QUADS; item += SUBGROUP_SIZE)
            cells[ownCell(item / QUADS) + item % QUADS] = asuint(factors[item / QUADS]);
        subgroupBarrier();
        [ForceUnroll]
        for (uint h = 0; h < HEIGHT; h++)
        {
            let each = SumMatrix.Load<BY_ROWS>(cells, ownCell(h * MATRIX_M), CELL_PITCH);
            [ForceUnroll]
            for (uint d = 0; d < WIDTH; d++)
                sums[h * WIDTH + d] = sums[h * WIDTH + d] * each;
        }
    }

    [ForceInline, mutating]
    void addValues()
    {
        Left weights[HEIGHT];
        [ForceUnroll]
        for (uint h = 0; h < HEIGHT; h++)
            weights[h] = Left.Load<BY_ROWS>(weightTile, h * MATRIX_M * WEIGHT_PITCH, WEIGHT_PITCH);
        [ForceUnroll]
        for (uint d = 0; d < WIDTH; d++)
        {
            let values = Right.Load<BY_ROWS>(keyTile, firstOctet(0) + d * MATRIX_N / 8, KEY_PITCH);
            [ForceUnroll]
            for (uint h = 0; h < HEIGHT; h++)
                sums[h * WIDTH + d] = multiplyAdd<HalfElement>(weights[h], values, sums[h * WIDTH + d]);
        }
    }

    [ForceInline]
    void write(Work work, uint lane)
    {
        [ForceUnroll]
        for (uint d = 0; d < WIDTH; d++)
        {
            subgroupBarrier();
            [ForceUnroll]
            for (uint h = 0; h < HEIGHT; h++)
                sums[h * WIDTH + d].Store<BY_ROWS>(cells, ownCell(h * MATRIX_M), CELL_PITCH);
            subgroupBarrier();
            [ForceUnroll]
            for (uint i = 0; i < SHARE; i++)
            {
                let query = (i * SUBGROUP_SIZE + lane) / QUADS;
                let quad = firstDim(0) / 4 + d * QUADS + lane % QUADS;
                if (query >= TILE || 4 * quad >= VALUE_HEAD)
                    continue;
                let part = Partial(totals[query].x, totals[query].y, asfloat(cells[ownCell(query) + lane % QUADS]));
                arguments.finish(work.query(query), work.split, quad, part);
            }
        }
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % SUBGROUP_SIZE;
    let work = Work(workgroup);
    if (work.chunk.rows == 0)
        return;
    let table = arguments.tables.of(work.chunk.sequence);
    let length = work.query(TILE - 1).lastKey + 1;
    let span = roundUp(divideUp(length, work.split.count), KEYS);
    let start = work.split.index * span;
    let end = min(start + span, length);

    let queries = Queries(work);
    var keys = Keys(table, start, end, lane);
    var softmax = Softmax(work, thread);
    var results = Results();
    [loop]
    for (uint firstKey = start; firstKey < end; firstKey += KEYS)
    {
        keys.store(lane);
        keys = Keys(table, firstKey + KEYS, end, lane);
        subgroupBarrier();
        queries.score();
        GroupMemoryBarrierWithGroupSync();
        softmax.weigh(firstKey, thread);
        GroupMemoryBarrierWithGroupSync();
        if (firstKey > start)
            results.scale(lane);
        results.addValues();
        subgroupBarrier();
    }
    softmax.finish(thread);
    GroupMemoryBarrierWithGroupSync();
    results.write(work, lane);
}
