// Flash attention in plain arithmetic: an online softmax over the keys, with no score ever in memory.
//
// A workgroup has a tile of SETS * QUERIES queries of one KV head. LANES threads share a head's dimensions, PIECES
// octets each, for a set of QUERIES queries: each key and value that they load serves all of those. The workgroup's
// other threads form STREAMS such teams for every set, which take turns at the keys, four at a time, and merge at the end.
//
// In decode there are too few tiles to fill a GPU, so up to SPLITS workgroups divide the keys. Each leaves its partial
// result in memory, and whichever finishes last merges them. None waits for another.
import common.attention;

extern struct Kv : IKvFormat;
extern static const uint LANES;
extern static const uint QUERIES;
extern static const uint SETS;
extern static const uint SPLITS;
/// Keys below which another split costs more than it saves.
extern static const uint LEAST_SPAN;

struct Arguments
{
    /// [KV head][tile][split][query][DIMS, then the largest score and the sum of weights, padded]
    float* partials;
    /// [KV head][tile]: splits that have finished. Zero between dispatches.
    uint* finished;
    Attention<Kv> attention;
};
[vk::push_constant] Arguments arguments;

static const uint PIECES = (DIMS / 8 + LANES - 1) / LANES;
static const uint TILE = SETS * QUERIES;
static const uint STREAMS = THREADS / (LANES * SETS);
static const uint PARTIAL = DIMS + 4;

groupshared float4 vectors[THREADS];
groupshared bool isLast;

/// A thread's place in its workgroup.
struct Place
{
    uint thread;

    property uint set { get { return thread / LANES % SETS; } }
    property uint stream { get { return thread / (LANES * SETS); } }
    bool has(uint piece) { return PIECES * LANES * 8 == DIMS || piece * LANES + thread % LANES < DIMS / 8; }
    uint octet(uint piece) { return has(piece) ? piece * LANES + thread % LANES : 0; }
}

/// A softmax-weighted sum so far: `sums / weight`, with every term weighted by exp2(score - largest).
struct Softmax
{
    float largest;
    float weight;
    Octet sums[PIECES];

    static Softmax empty()
    {
        Softmax state;
        state.largest = NO_SCORE;
        state.weight = 0;
        [ForceUnroll]
        for (uint piece = 0; piece < PIECES; piece++)
            state.sums[piece] = { float4(0), float4(0) };
        return state;
    }

    [mutating]
    void raiseTo(float score)
    {
        let raised = max(largest, score);
        let factor = exp2(largest - raised);
        largest = raised;
        weight *= factor;
        [ForceUnroll]
        for (uint piece = 0; piece < PIECES; piece++)
            sums[piece] = sums[piece].times(factor);
    }

    [mutating]
    void add(uint piece, Octet values, float factor)
    {
        sums[piece] = { fma(values.low, factor, sums[piece].low), fma(values.high, factor, sums[piece].high) };
    }

    /// Afterwards every stream has the result of all.
    [ForceInline, mutating]
    void mergeStreams(uint thread)
    {
        raiseTo(reduce<Max, LANES * SETS, THREADS>(float4(largest), thread, vectors).x);
        weight = reduce<Sum, LANES * SETS, THREADS>(float4(weight), thread, vectors).x;
        [ForceUnroll]
        for (uint piece = 0; piece < PIECES; piece++)
        {
            sums[piece].low = reduce<Sum, LANES * SETS, THREADS>(sums[piece].low, thread, vectors);
            sums[piece].high = reduce<Sum, LANES * SETS, THREADS>(sums[piece].high, thread, vectors);
        }
    }

    void storePartial(float* partial, Place place)
    {
        [ForceUnroll]
        for (uint piece = 0; piece < PIECES; piece++)
        {
            if (!place.has(piece))
                continue;
            storeShared4(partial + 8 * place.octet(piece), sums[piece].low);
            storeShared4(partial + 8 * place.octet(piece) + 4, sums[piece].high);
        }
        if (place.thread % LANES == 0)
            storeShared4(partial + DIMS, float4(largest, weight, 0, 0));
    }

    [mutating]
    void addPartial(float* partial, Place place)
    {
        let other = loadShared4(partial + DIMS);
        raiseTo(other.x);
        let factor = exp2(other.x - largest);
        weight += other.y * factor;
        [ForceUnroll]
        for (uint piece = 0; piece < PIECES; piece++)
        {
            let at = partial + 8 * place.octet(piece);
            add(piece, Octet(loadShared4(at), loadShared4(at + 4)), factor);
        }
    }
}

/// Takes the keys from `start` to `end` into the states.
[ForceInline]
void attend(Query queries[QUERIES], inout Softmax states[QUERIES], uint kvHead, uint start, uint end, Place place)
{
    let attention = arguments.attention;
    Octet scaled[QUERIES][PIECES];
    [ForceUnroll]
    for (uint i = 0; i < QUERIES * PIECES; i++)
    {
        let octet = Octet.load(attention.query(queries[i / PIECES]) + 8 * place.octet(i % PIECES));
        scaled[i / PIECES][i % PIECES] = octet.times(place.has(i % PIECES) ? SCALE : 0);
    }

    [loop]
    for (uint first = start; first < end; first += 4 * STREAMS)
    {
        // Positions past the end may hold anything, and NaN times a weight of zero is NaN: they are never read.
        let positions = first + place.stream + uint4(0, 1, 2, 3) * STREAMS;
        Kv keys[4][PIECES];
        Kv values[4][PIECES];
        [ForceUnroll]
        for (uint i = 0; i < 4 * PIECES; i++)
        {
            keys[i % 4][i / 4] = attention.key(kvHead, min(positions[i % 4], end - 1), place.octet(i / 4));
            values[i % 4][i / 4] = attention.value(kvHead, min(positions[i % 4], end - 1), place.octet(i / 4));
        }

        float4 scores[QUERIES] = {};
        [ForceUnroll]
        for (uint i = 0; i < 4 * PIECES; i++)
        {
            let key = keys[i % 4][i / 4].unscaled();
            [ForceUnroll]
            for (uint q = 0; q < QUERIES; q++)
            {
                let product = scaled[q][i / 4].dot(key) * keys[i % 4][i / 4].scale();
                scores[q][i % 4] = i < 4 ? product : scores[q][i % 4] + product;
            }
        }

        float4 weights[QUERIES];
        [ForceUnroll]
        for (uint q = 0; q < QUERIES; q++)
        {
            let seen = queries[q].sees(positions) & positions < end;
            let whole = select(seen, reduce<Sum, 1, LANES>(scores[q], place.thread, vectors), 2 * NO_SCORE);
            states[q].raiseTo(largest(whole));
            weights[q] = exp2(whole - states[q].largest);
            states[q].weight += total(weights[q]);
        }

        [ForceUnroll]
        for (uint i = 0; i < 4 * PIECES; i++)
        {
            let value = values[i % 4][i / 4].unscaled();
            [ForceUnroll]
            for (uint q = 0; q < QUERIES; q++)
                states[q].add(i / 4, value, weights[q][i % 4] * values[i % 4][i / 4].scale());
        }
    }
    [ForceUnroll]
    for (uint q = 0; q < QUERIES; q++)
        states[q].mergeStreams(place.thread);
}

/// Hands in this split's states. Returns true in the workgroup that does so last, with the states of all the splits.
[ForceInline]
bool mergeSplits(inout Softmax states[QUERIES], uint tile, uint split, uint splits, Place place)
{
    let partials = arguments.partials + (tile * SPLITS * TILE + place.set * QUERIES) * PARTIAL;
    [ForceUnroll]
    for (uint q = 0; q < QUERIES; q++)
        if (place.stream == q % STREAMS)
            states[q].storePartial(partials + (split * TILE + q) * PARTIAL, place);

    AllMemoryBarrierWithGroupSync();
    if (place.thread == 0)
    {
        uint earlier;
        InterlockedAdd(arguments.finished[tile], 1, earlier);
        isLast = earlier == splits - 1;
        if (isLast)
            arguments.finished[tile] = 0;
    }
    AllMemoryBarrierWithGroupSync();
    if (!isLast)
        return false;

    [ForceUnroll]
    for (uint q = 0; q < QUERIES; q++)
        states[q] = Softmax.empty();
    for (uint other = place.stream; other < splits; other += STREAMS)
    {
        [ForceUnroll]
        for (uint q = 0; q < QUERIES; q++)
            states[q].addPartial(partials + (other * TILE + q) * PARTIAL, place);
    }
    [ForceUnroll]
    for (uint q = 0; q < QUERIES; q++)
        states[q].mergeStreams(place.thread);
    return true;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let place = Place(threadIndex(localIndex));
    let kvHead = workgroup.x;
    let tile = workgroup.y;
    let split = workgroup.z;
    let batch = *arguments.attention.batch;

    let first = Query(batch, kvHead, tile * TILE);
    let start = first.firstKey();
    let end = Query(batch, kvHead, (tile + 1) * TILE - 1).position + 1;
    let span = roundUp(max(divideUp(end - start, SPLITS), LEAST_SPAN), 4 * STREAMS);
    let splits = SPLITS == 1 ? 1 : divideUp(end - start, span);
    if (!first.exists || split >= splits)
        return;

    Query queries[QUERIES];
    Softmax states[QUERIES];
    [ForceUnroll]
    for (uint q = 0; q < QUERIES; q++)
    {
        queries[q] = Query(batch, kvHead, tile * TILE + place.set * QUERIES + q);
        states[q] = Softmax.empty();
    }
    attend(queries, states, kvHead, start + split * span, min(start + (split + 1) * span, end), place);
    if (splits > 1 && !mergeSplits(states, tile * KV_HEADS + kvHead, split, splits, place))
        return;

    [ForceUnroll]
    for (uint i = 0; i < QUERIES * PIECES; i++)
    {
        let q = i / PIECES;
        if (place.stream != q % STREAMS || !place.has(i % PIECES))
            continue;
        let result = states[q].sums[i % PIECES].times(1 / states[q].weight);
        let dim = 8 * place.octet(i % PIECES);
        arguments.attention.write(queries[q], dim, result.low.xy);
        arguments.attention.write(queries[q], dim + 2, result.low.zw);
        arguments.attention.write(queries[q], dim + 4, result.high.xy);
        arguments.attention.write(queries[q], dim + 6, result.high.zw);
    }
}
