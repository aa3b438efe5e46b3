// Flash attention (https://arxiv.org/abs/2307.08691) for prefill, on cooperative matrices of any shape and any order
// of elements. `attention_registers` takes its place where the order is NVIDIA's.
//
// Each subgroup has MATRIX_M queries of one KV head. The workgroup brings KEYS keys and values at a time into shared
// memory as halves. It fills the values' tile while it multiplies by the keys', and the other way round.
//
// No thread knows which elements of a matrix it holds, so a subgroup's scores go through its part of `cells`. There
// each thread has a run of cells in one query's row. It reads its scores from them, and puts in their place what the
// subgroup is to load next: factors for the sums, and then the softmax's weights.
//
// A large head's results don't fit in registers. Several workgroups then compute the same scores, and each weighs
// VALUE_DIMS of the values' dimensions.
import common.attention;
import common.matrix;

extern struct Kv : IKvFormat;
extern static const uint KEYS;
extern static const uint VALUE_DIMS;
/// Whether the queries stay in registers. Otherwise they are loaded again for each tile of keys.
extern static const bool HOLDS_QUERIES;

[vk::push_constant] Attention<Kv> arguments;

typealias Left = LeftMatrix<HalfElement>;
typealias Right = RightMatrix<HalfElement>;

static const uint TILE = THREADS / SUBGROUP_SIZE * MATRIX_M;
/// Threads that share a query, and the keys that each has: a multiple of MATRIX_K.
static const uint TEAM = SUBGROUP_SIZE / MATRIX_M;
static const uint RUN = KEYS / TEAM;
// Each is 16 bytes more than a row has, which spreads the rows over the banks.
static const uint KEY_PITCH = DIMS / 8 + 1;
static const uint VALUE_PITCH = KEYS / 2 + 4;
static const uint CELL_PITCH = KEYS / 4 + 1;
/// Scores may exceed the one that they are measured from by this much, so the sums are seldom scaled. Halves hold 2^8.
static const float HEADROOM = 8;

/// [key][dimension]
groupshared uint4 keyTile[KEYS * KEY_PITCH];
/// [dimension][key], because AMD's and Intel's threads each load a whole column of a right matrix.
groupshared uint valueTile[VALUE_DIMS * VALUE_PITCH];
/// [query][key], as floats.
groupshared uint4 cells[TILE * CELL_PITCH];
groupshared float1 neighbours[THREADS];

/// The keys from `first` of one KV head, which lie in one page.
struct Span
{
    uint* page;
    uint kvHead;
    uint first;
    uint last;

    __init(PageTable table, uint kvHead, uint first, uint end)
    {
        this.page = table.page(min(first, end - 1));
        this.kvHead = kvHead;
        this.first = first;
        this.last = end - 1;
    }

    /// Positions past the end may hold anything, and NaN times a weight of zero is NaN: they are never read.
    Kv load(Cached which, uint key, uint octet) { return Kv.load(arguments.cached(page, which, kvHead, min(first + key, last)), DIMS, octet); }
}

/// A thread's share of the keys, on their way from the cache to their tile.
struct Keys
{
    static const uint OCTETS = DIMS / 8;
    static const uint SIZE = (KEYS * OCTETS + THREADS - 1) / THREADS;

    Kv octets[SIZE];

    __init(Span span, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
            octets[i] = span.load(Cached.Keys, (i * THREADS + thread) / OCTETS, (i * THREADS + thread) % OCTETS);
    }

    void store(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let item = i * THREADS + thread;
            if (KEYS * OCTETS % THREADS == 0 || item < KEYS * OCTETS)
                keyTile[item / OCTETS * KEY_PITCH + item % OCTETS] = octets[i].halves();
        }
    }
}

/// The same for the values. An item is an octet of two neighbouring positions, which is a word in eight rows of the tile.
struct Values
{
    static const uint ITEMS = KEYS / 2 * (VALUE_DIMS / 8);
    static const uint SIZE = (ITEMS + THREADS - 1) / THREADS;

    Kv octets[SIZE][2];

    static uint pair(uint item) { return item / 2 % (KEYS / 2); }
    static uint octet(uint item) { return item / KEYS * 2 + item % 2; }

    __init(Span span, uint firstDim, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * SIZE; i++)
        {
            let item = i / 2 * THREADS + thread;
            octets[i / 2][i % 2] = span.load(Cached.Values, 2 * pair(item) + i % 2, min(firstDim / 8 + octet(item), DIMS / 8 - 1));
        }
    }

    void store(uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let item = i * THREADS + thread;
            if (ITEMS % THREADS != 0 && item >= ITEMS)
                continue;
            let even = octets[i][0].halves();
            let odd = octets[i][1].halves();
            [ForceUnroll]
            for (uint d = 0; d < 8; d++)
            {
                let word = d % 2 == 0 ? even[d / 2] & 0xffff | odd[d / 2] << 16 : even[d / 2] >> 16 | odd[d / 2] & 0xffff0000;
                valueTile[(8 * octet(item) + d) * VALUE_PITCH + pair(item)] = word;
            }
        }
    }
}

/// Where the subgroup's cells begin, and where a thread's run does.
uint subgroupCells() { return subgroupId() * MATRIX_M * CELL_PITCH; }
uint ownCells(uint thread) { return thread / TEAM * CELL_PITCH + thread % TEAM * (RUN / 4); }

/// The online softmax of a subgroup's queries. `reference` and `weight` are those of the thread's own query and keys.
struct Softmax
{
    /// What weights are measured from: at most HEADROOM below the largest score so far.
    float reference;
    float weight;
    SumMatrix sums[VALUE_DIMS / MATRIX_N];

    __init(Query query)
    {
        reference = SINKS ? arguments.sinks[query.head] : NO_SCORE;
        weight = SINKS ? 1.0 / TEAM : 0;
        [ForceUnroll]
        for (uint d = 0; d < VALUE_DIMS / MATRIX_N; d++)
            sums[d] = SumMatrix(0.0);
    }

    /// Two matrices of one type have their elements in the same order, whichever that is. The barriers are outside the
    /// branches, because lavapipe takes each for the whole workgroup's.
    [ForceInline, mutating]
    void raiseTo(float score, uint thread)
    {
        let raised = score > reference + HEADROOM ? score : reference;
        let needed = inAnyLane(raised > reference);
        [branch]
        if (needed)
        {
            let factor = exp2(reference - raised);
            weight = roundedProduct(weight, factor).x;
            [ForceUnroll]
            for (uint i = 0; i < RUN / 4; i++)
                cells[ownCells(thread) + i] = asuint(factor);
        }
        reference = raised;
        subgroupBarrier();
        [branch]
        if (needed)
        {
            let factors = SumMatrix.Load<BY_ROWS>(cells, subgroupCells(), CELL_PITCH);
            [ForceUnroll]
            for (uint d = 0; d < VALUE_DIMS / MATRIX_N; d++)
                sums[d] = sums[d] * factors;
        }
        subgroupBarrier();
    }

    /// Turns the scores in the thread's cells into weights, as halves in the first half of those cells.
    [ForceInline, mutating]
    void weigh(Query query, uint firstKey, bool masked, uint thread)
    {
        float4 scores[RUN / 4];
        [ForceUnroll]
        for (uint i = 0; i < RUN / 4; i++)
            scores[i] = capped(asfloat(cells[ownCells(thread) + i]));
        [branch]
        if (masked)
        {
            let seen = int2(query.firstKey(), query.lastKey) - int(firstKey + thread % TEAM * RUN);
            [ForceUnroll]
            for (int i = 0; i < RUN / 4; i++)
            {
                let places = 4 * i + int4(0, 1, 2, 3);
                scores[i] = select(places <= seen.y & (bool4(WINDOW == 0) | places >= seen.x), scores[i], 2 * NO_SCORE);
            }
        }
        [ForceUnroll]
        for (uint i = 0; SPARSE && i < RUN / 4; i++)
            scores[i] = select(arguments.keeps(query, firstKey + thread % TEAM * RUN + 4 * i + uint4(0, 1, 2, 3)), scores[i], 2 * NO_SCORE);
        var peak = largest(scores[0]);
        [ForceUnroll]
        for (uint i = 1; i < RUN / 4; i++)
            peak = max(peak, largest(scores[i]));
        raiseTo(reduce<Max, 1, TEAM>(peak, thread, neighbours), thread);

        [ForceUnroll]
        for (uint i = 0; i < RUN / 8; i++)
        {
            let weights = Octet(exp2(scores[2 * i] - reference), exp2(scores[2 * i + 1] - reference)).halves();
            cells[ownCells(thread) + i] = weights;
            [ForceUnroll]
            for (uint pair = 0; pair < 4; pair++)  // as they were rounded, which on AMD is always down
                weight = weight + unpackHalves(weights[pair]).x + unpackHalves(weights[pair]).y;
        }
    }

    [ForceInline, mutating]
    void addValues()
    {
        [ForceUnroll]
        for (uint key = 0; key < KEYS; key += MATRIX_K)
        {
            let weights = Left.Load<BY_ROWS>(cells, subgroupCells() + key / RUN * (RUN / 4) + key % RUN / 8, CELL_PITCH);
            [ForceUnroll]
            for (uint d = 0; d < VALUE_DIMS / MATRIX_N; d++)
            {
                let values = Right.Load<BY_COLUMNS>(valueTile, d * MATRIX_N * VALUE_PITCH + key / 2, VALUE_PITCH);
                sums[d] = multiplyAdd<HalfElement>(weights, values, sums[d]);
            }
        }
    }

    /// The results leave through the cells, KEYS dimensions at a time.
    [ForceInline]
    void write(Query query, uint firstDim, uint thread)
    {
        let inverse = 1 / reduce<Sum, 1, TEAM>(weight, thread, neighbours);
        [ForceUnroll]
        for (uint first = 0; first < VALUE_DIMS; first += KEYS)
        {
            subgroupBarrier();
            [ForceUnroll]
            for (uint dim = 0; dim < KEYS; dim += MATRIX_N)
            {
                if (first + dim < VALUE_DIMS)
                    sums[(first + dim) / MATRIX_N].Store<BY_ROWS>(cells, subgroupCells() + dim / 4, CELL_PITCH);
            }
            subgroupBarrier();
            [loop]
            for (uint quad = thread % TEAM; quad < min(KEYS, VALUE_DIMS - first) / 4; quad += TEAM)
            {
                let results = asfloat(cells[thread / TEAM * CELL_PITCH + quad]) * inverse;
                arguments.write(query, firstDim + first + 4 * quad, results.xy);
                arguments.write(query, firstDim + first + 4 * quad + 2, results.zw);
            }
        }
    }
}

[ForceInline]
Left loadQueries(uint* first, uint d) { return Left.Load<BY_ROWS>((half*)first, d * MATRIX_K, DIMS); }

/// Puts the subgroup's scores for the keys' tile into its cells.
[ForceInline]
void score(uint* queries, Left held[DIMS / MATRIX_K])
{
    SumMatrix scores[KEYS / MATRIX_N];
    [ForceUnroll]
    for (uint k = 0; k < KEYS / MATRIX_N; k++)
        scores[k] = SumMatrix(0.0);
    [ForceUnroll]
    for (uint d = 0; d < DIMS / MATRIX_K; d++)
    {
        let left = HOLDS_QUERIES ? held[d] : loadQueries(queries, d);
        [ForceUnroll]
        for (uint k = 0; k < KEYS / MATRIX_N; k++)
        {
            let keys = Right.Load<BY_COLUMNS>(keyTile, k * MATRIX_N * KEY_PITCH + d * MATRIX_K / 8, KEY_PITCH);
            scores[k] = multiplyAdd<HalfElement>(left, keys, scores[k]);
        }
    }
    [ForceUnroll]
    for (uint k = 0; k < KEYS / MATRIX_N; k++)
        scores[k].Store<BY_ROWS>(cells, subgroupCells() + k * MATRIX_N / 4, CELL_PITCH);
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let kvHead = workgroup.x % KV_HEADS;
    var tile = workgroup.y;
    let chunk = arguments.prompt(tile, TILE);
    if (chunk.rows == 0)
        return;
    let table = arguments.tables.of(chunk.sequence);
    let first = Query(chunk, kvHead, tile * TILE);
    let last = Query(chunk, kvHead, (tile + 1) * TILE - 1);
    let start = first.firstKey() / KEYS * KEYS;
    let end = last.lastKey + 1;
    let firstDim = VALUE_DIMS == DIMS ? 0 : workgroup.x / KV_HEADS * VALUE_DIMS;
    let query = Query(chunk, kvHead, tile * TILE + thread / TEAM);

    // A matrix may reach past the chunk's queries. What it finds there stays in rows whose results are dropped.
    let leader = Query(chunk, kvHead, tile * TILE + subgroupId() * MATRIX_M);
    let queries = arguments.groupedQuery(leader.row, leader.head);
    Left held[DIMS / MATRIX_K];
    [ForceUnroll]
    for (uint d = 0; d < DIMS / MATRIX_K; d++)
        held[d] = HOLDS_QUERIES ? loadQueries(queries, d) : Left(0.0h);

    var softmax = Softmax(query);
    var span = Span(table, kvHead, start, end);
    Keys(span, thread).store(thread);
    [loop]
    for (uint firstKey = start; firstKey < end; firstKey += KEYS)
    {
        let values = Values(span, firstDim, thread);
        span = Span(table, kvHead, firstKey + KEYS, end);
        GroupMemoryBarrierWithGroupSync();
        score(queries, held);
        values.store(thread);

        let keys = Keys(span, thread);
        GroupMemoryBarrierWithGroupSync();
        softmax.weigh(query, firstKey, firstKey + KEYS - 1 > first.lastKey || firstKey < last.firstKey(), thread);
        subgroupBarrier();
        softmax.addValues();
        keys.store(thread);
    }
    softmax.write(query, firstDim, thread);
}
