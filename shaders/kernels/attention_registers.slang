// Flash attention (https://arxiv.org/abs/2307.08691) for prefill on the matrix hardware, which NVIDIA calls tensor
// cores, with scores, weights and results all kept in registers.
//
// Each warp has 16 queries of one KV head. The workgroup brings KEYS keys and values at a time into shared memory as
// halves. It fills the values' tile while it multiplies by the keys', and the other way round, so no phase is only
// copying. Sums and left matrices have the same order of elements, so the scores that a thread gets from the first
// multiplication are the weights that it must give to the second.
//
// A large head's results don't fit in registers. Several workgroups then compute the same scores, and each weighs
// VALUE_DIMS of the values' dimensions.
import common.attention;
import common.fragments;

extern struct Kv : IKvFormat;
extern static const uint KEYS;
extern static const uint VALUE_DIMS;

[vk::push_constant] Attention<Kv> arguments;

typealias Halves = Left<HalfElement>;
typealias Tiled = Right<HalfElement>;

static const uint TILE = THREADS / WARP * 16;
// An octet more than a row has, which spreads the rows over the banks.
static const uint KEY_PITCH = DIMS / 8 + 1;
static const uint VALUE_PITCH = VALUE_DIMS / 8 + 1;

groupshared uint4 keyTile[KEYS * KEY_PITCH];
groupshared uint4 valueTile[KEYS * VALUE_PITCH];
groupshared float2 neighbours[THREADS];

/// A thread's share of the keys or of the values, on their way from the cache to a tile.
struct Share<let PITCH : uint>
{
    static const uint OCTETS = PITCH - 1;
    static const uint SIZE = (KEYS * OCTETS + THREADS - 1) / THREADS;

    Kv octets[SIZE];

    /// Positions past the end may hold anything, and NaN times a weight of zero is NaN: they are never read.
    __init(PageTable table, Cached which, uint kvHead, uint first, uint end, uint firstDim, uint thread)
    {
        let page = table.page(min(first, end - 1));
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let item = i * THREADS + thread;
            let octet = min(firstDim / 8 + item % OCTETS, DIMS / 8 - 1);
            octets[i] = Kv.load(arguments.cached(page, which, kvHead, min(first + item / OCTETS, end - 1)), DIMS, octet);
        }
    }

    [ForceInline]
    void store<let LENGTH : int>(__ref groupshared uint4 tile[LENGTH], uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let item = i * THREADS + thread;
            if (KEYS * OCTETS % THREADS == 0 || item < KEYS * OCTETS)
                tile[item / OCTETS * PITCH + item % OCTETS] = octets[i].halves();
        }
    }
}

uint2 lineHalves(float4 values) { return { packHalves(values.xy), packHalves(values.zw) }; }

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
    let number = tile * TILE + thread / WARP * 16 + thread % WARP / 4;
    Query queries[2] = { Query(chunk, kvHead, number), Query(chunk, kvHead, number + 8) };
    let places = thread % 4 * 2 + uint4(0, 1, 8, 9);

    let firstDim = VALUE_DIMS == DIMS ? 0 : workgroup.x / KV_HEADS * VALUE_DIMS;
    var keys = Share<KEY_PITCH>(table, Cached.Keys, kvHead, start, end, 0, thread);
    var values = Share<VALUE_PITCH>(table, Cached.Values, kvHead, start, end, firstDim, thread);

    Halves scaled[DIMS / 16];
    [ForceUnroll]
    for (uint d = 0; d < DIMS / 16; d++)
    {
        let near = (uint*)arguments.query(queries[0]) + 8 * d + thread % 4;
        let far = (uint*)arguments.query(queries[1]) + 8 * d + thread % 4;
        scaled[d] = Halves(uint4(near[0], near[4], far[0], far[4]));
    }
    Sums sums[VALUE_DIMS / 16];
    [ForceUnroll]
    for (uint d = 0; d < VALUE_DIMS / 16; d++)
        sums[d] = Sums.zero();
    var largestScores = float2(NO_SCORE);
    var weights = float2(0);
    if (SINKS)
    {
        largestScores = { arguments.sinks[queries[0].head], arguments.sinks[queries[1].head] };
        weights = 0.25;  // four threads add theirs up
    }

    // Long quantized keys are loaded half a round earlier: they take fewer registers, and longer to turn into halves.
    let early = DIMS > 64 && Kv.rowWords(DIMS) < DIMS / 2;
    keys.store(keyTile, thread);
    [loop]
    for (uint firstKey = start; firstKey < end; firstKey += KEYS)
    {
        GroupMemoryBarrierWithGroupSync();
        if (early)
            keys = Share<KEY_PITCH>(table, Cached.Keys, kvHead, firstKey + KEYS, end, 0, thread);
        Sums products[KEYS / 16];
        [ForceUnroll]
        for (uint k = 0; k < KEYS / 16; k++)
            products[k] = Sums.zero();
        [ForceUnroll]
        for (uint i = 0; i < DIMS / 16 * (KEYS / 16); i++)
        {
            let k = i % (KEYS / 16);
            let d = i / (KEYS / 16);
            products[k].multiplyAdd(scaled[d], Tiled.fromColumns(keyTile, 16 * k * KEY_PITCH + 2 * d, KEY_PITCH, thread), thread);
        }
        values.store(valueTile, thread);
        values = Share<VALUE_PITCH>(table, Cached.Values, kvHead, firstKey + KEYS, end, firstDim, thread);

        GroupMemoryBarrierWithGroupSync();
        if (early)
            keys.store(keyTile, thread);
        else
            keys = Share<KEY_PITCH>(table, Cached.Keys, kvHead, firstKey + KEYS, end, 0, thread);
        float4 scores[KEYS / 16][2];
        [ForceUnroll]
        for (uint i = 0; i < KEYS / 8; i++)
            scores[i / 2][i % 2] = capped(products[i / 2].line(i % 2));
        if (firstKey + KEYS - 1 > first.lastKey || firstKey < last.firstKey())  // most tiles need no mask
        {
            [ForceUnroll]
            for (uint i = 0; i < KEYS / 8; i++)
                scores[i / 2][i % 2] = select(queries[i % 2].sees(firstKey + i / 2 * 16 + places), scores[i / 2][i % 2], 2 * NO_SCORE);
        }
        if (selects(last.place))
        {
            [ForceUnroll]
            for (uint i = 0; i < KEYS / 8; i++)
                scores[i / 2][i % 2] = select(arguments.keeps(queries[i % 2], firstKey + i / 2 * 16 + places), scores[i / 2][i % 2], 2 * NO_SCORE);
        }

        var raised = largestScores;
        [ForceUnroll]
        for (uint i = 0; i < KEYS / 8; i++)
            raised[i % 2] = max(raised[i % 2], largest(scores[i / 2][i % 2]));
        raised = reduce<Max, 1, 4>(raised, thread, neighbours);
        let factors = exp2(largestScores - raised);
        largestScores = raised;
        weights = roundedProduct(weights, factors);
        [ForceUnroll]
        for (uint d = 0; d < VALUE_DIMS / 16; d++)
            sums[d].scaleLines(factors);

        [ForceUnroll]
        for (uint k = 0; k < KEYS / 16; k++)
        {
            let near = exp2(scores[k][0] - raised.x);
            let far = exp2(scores[k][1] - raised.y);
            weights += float2(total(near), total(far));
            let left = Halves(uint4(lineHalves(near), lineHalves(far)));
            [ForceUnroll]
            for (uint d = 0; d < VALUE_DIMS / 16; d++)
                sums[d].multiplyAdd(left, Tiled.fromRows(valueTile, 16 * k * VALUE_PITCH + 2 * d, VALUE_PITCH, thread), thread);
        }
        if (!early)
            keys.store(keyTile, thread);
    }

    let inverses = 1 / reduce<Sum, 1, 4>(weights, thread, neighbours);
    [ForceUnroll]
    for (uint i = 0; i < VALUE_DIMS / 8; i++)
    {
        let results = sums[i / 2].line(i % 2) * inverses[i % 2];
        arguments.write(queries[i % 2], firstDim + i / 2 * 16 + places.x, results.xy);
        arguments.write(queries[i % 2], firstDim + i / 2 * 16 + places.z, results.zw);
    }
}
