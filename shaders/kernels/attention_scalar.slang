// Flash attention in plain arithmetic: an online softmax over the keys, with no score ever in memory.
//
// A workgroup has a tile of SETS * QUERIES queries of one KV head. LANES threads share a head's dimensions, PIECES
// octets each, for a set of QUERIES queries: each key and value that they load serves all of those. The workgroup's
// other threads form STREAMS such teams for every set, which take turns at the keys, four at a time, and merge at the end.
//
// Each of a team's threads has part of every score. Rather than all add up all scores, each ends up with one query's,
// and does the softmax for that one. To that end a thread keeps query `slot ^ lane % QUERIES` in each *slot* of its
// registers: its own query is in slot 0, and what it has in slot s, thread `lane ^ s` has in slot 0.
//
// Decode needs no `attention_prepare`: each workgroup prepares its own queries, and takes the new key and value from
// registers. There are too few tiles to fill a GPU, so several workgroups divide a row's keys, and `attention_merge`
// follows. That is flash-decoding (https://crfm.stanford.edu/2023/10/12/flashdecoding.html).
//
// The f16 variant weighs the values as halves, two to an instruction, and shuffles halves. Whatever it narrows is first
// scaled to fit, and it adds only a few halves before they go back into floats, so a long context loses no more.
import common.attention;
import common.counters;

extern struct Dependency : IDependency = Barriers;
extern struct Kv : IKvFormat;
/// 1, 2, 4 or 8, and at most LANES.
extern static const uint QUERIES;
extern static const uint SETS;
/// Threads whose streams merge by shuffles. These merge with the rest of the workgroup through shared memory.
extern static const uint NEAR;
/// Whether keys and values are loaded a turn ahead, which takes registers.
extern static const bool AHEAD;
/// Whether a turn's keys, and then its values, are taken one by one in a loop, which saves registers. It needs a
/// turn that is within a page, and is not for the f16 variant.
extern static const bool ROLLED;
/// Whether a turn's keys are loaded from one address plus constants, even those past the end. It needs a turn that is
/// within a page. On AMD's and Intel's GPUs, an address for each key costs up to as much as the arithmetic.
extern static const bool STRIDED;
/// Whether this is the f16 variant.
extern static const bool HALF_VALUES;
/// Whether a workgroup has queries of one row, and a `Split` of its keys. Otherwise it has a tile of a prompt's queries.
extern static const bool BY_ROW;
/// Whether those rows are each the next token of a sequence, and whether the batch is just one such row.
extern static const bool DECODE;
extern static const bool LONE;

struct Arguments
{
    Dependency dependency;
    Attention<Kv> attention;
};
[vk::push_constant] Arguments pushed;
property Attention<Kv> arguments { get { return pushed.attention; } }

static const bool APPENDS = DECODE && KEYS_AT > 0;
/// Whether a row goes through its `selectedKeys` alone. Its positions then count those, and it is not STRIDED.
static const bool GATHERS = SPARSE && BY_ROW;
static const uint TILE = SETS * QUERIES;
static const uint STREAMS = THREADS / (LANES * SETS);
static const uint QUADS = (LATENT ? VALUE_HEAD : DIMS) / 4;
/// Keys that the streams take in one turn.
static const uint TURN = 4 * STREAMS;

groupshared float1 scalars[THREADS];
groupshared float4 vectors[THREADS];
groupshared half4 halfVectors[THREADS];
/// [NEAR threads][query][the sums, then the largest score and the weight]
groupshared float4 parts[NEAR == THREADS ? 1 : THREADS / NEAR * TILE * (QUADS + 1)];

/// A thread's place in its workgroup.
struct Place
{
    uint thread;

    property uint set { get { return thread / LANES % SETS; } }
    property uint stream { get { return thread / (LANES * SETS); } }
    /// Which query of the tile is in a slot.
    uint query(uint slot) { return set * QUERIES + (slot ^ thread % QUERIES); }
    bool has(uint piece) { return hasPiece(piece, thread); }
    uint octet(uint piece) { return octetOf(piece, thread); }

    /// From the thread that has, in slot 0, the query that this one has in `slot`.
    [ForceInline]
    float4 fromOwner(float4 value, uint slot) { return slot == 0 ? value : exchange<QUERIES>(value, slot, thread, vectors); }

    [ForceInline]
    half4 fromOwner(half4 value, uint slot) { return slot == 0 ? value : exchange<QUERIES>(value, slot, thread, halfVectors); }

    [ForceInline]
    float fromOwner(float value, uint slot) { return slot == 0 ? value : exchange<QUERIES>(float1(value), slot, thread, scalars).x; }
}

/// What a workgroup has to do: a tile of a chunk's queries, over a split of their keys.
struct Work
{
    uint kvHead;
    uint tile;
    Chunk chunk;
    Split split;
    /// The chunk's only one, where there is BY_ROW.
    Row row;

    /// With nothing to do, the chunk has no rows.
    __init(uint3 workgroup)
    {
        kvHead = workgroup.x % KV_HEADS;
        if (BY_ROW)
        {
            tile = workgroup.x / KV_HEADS;
            split = arguments.split(LONE ? 0 : workgroup.y, workgroup.z);
            row = loadRow(arguments.rows, split.row);
            let inUse = LONE || (SPLITS == 0 ? split.count > 0 : row.sequence != NO_SEQUENCE);
            // Row i of the decodes is sequence i. Knowing that, the first page's lookup need not wait for the row.
            chunk = { DECODE ? split.row : row.sequence, split.row, inUse ? 1 : 0, row.place };
        }
        else
        {
            tile = workgroup.y;
            chunk = arguments.prompt(tile, TILE);
            split = { 0, 0, 1, 0 };
            row = { 0, 0, 0, 0 };
        }
    }

    Query query(uint number) { return Query(chunk, kvHead, tile * TILE + number); }

    /// Whether the row sees its own key. In sparse attention, one that ends a block may not.
    bool seesItself() { return !GATHERS || arguments.keeps(query(0), row.place).x; }
}

/// A thread's share of its stream's next four keys and values.
struct Turn
{
    Kv keys[4][PIECES];
    Kv values[4][PIECES];

    static uint4 positions(uint first, Place place) { return first + place.stream + uint4(0, 1, 2, 3) * STREAMS; }

    /// Positions past the end may hold anything, and NaN times a weight of zero is NaN. So the last one is read in their
    /// place, or else `valuesBefore` clears them.
    __init(PageTable table, Work work, uint first, uint end, Place place)
    {
        let kvHead = work.kvHead;
        let last = max(end, 1) - 1;
        var inside = min(positions(first, place), last);
        [ForceUnroll]
        for (uint i = 0; GATHERS && i < 4; i++)
            inside[i] = arguments.selected.place(arguments.batch, work.chunk.firstRow, inside[i]);
        let onlyPage = table.page(min(first, last));
        [ForceUnroll]
        for (uint i = 0; i < 4 * PIECES; i++)
        {
            if (STRIDED)
            {
                let key = arguments.cached(onlyPage, Cached.Keys, kvHead, first + place.stream) + i % 4 * STREAMS * Kv.rowWords(DIMS);
                keys[i % 4][i / 4] = Kv.load(key, DIMS, place.octet(i / 4));
                values[i % 4][i / 4] = LATENT ? keys[i % 4][i / 4] : Kv.load(key + KV_HEADS * PAGE * Kv.rowWords(DIMS), DIMS, place.octet(i / 4));
                continue;
            }
            let page = TURN <= PAGE && !GATHERS ? onlyPage : table.page(inside[i % 4]);
            keys[i % 4][i / 4] = Kv.load(arguments.cached(page, Cached.Keys, kvHead, inside[i % 4]), DIMS, place.octet(i / 4));
            let value = arguments.cached(page, Cached.Values, kvHead, inside[i % 4]);
            values[i % 4][i / 4] = LATENT ? keys[i % 4][i / 4] : Kv.load(value, DIMS, place.octet(i / 4));
        }
    }

    Array<Array<Kv, PIECES>, 4> valuesBefore(uint end, uint first, Place place)
    {
        var kept = values;
        [branch]
        if (first + TURN > end)
        {
            [ForceUnroll]
            for (uint i = 0; i < 4 * PIECES; i++)
                kept[i % 4][i / 4] = values[i % 4][i / 4].orZeros(positions(first, place)[i % 4] < end);
        }
        return kept;
    }
}

/// The f16 variant's sum over the streams that are near each other. It shuffles halves, scaled so that they can't overflow.
[ForceInline]
Octet sumHalves(Octet mine, uint thread)
{
    let peak = reduce<Max, LANES * SETS, NEAR>(max(mine.largestMagnitude(), 1e-30), thread, scalars);
    let scaled = mine.times(1 / peak);
    let low = reduce<Sum, LANES * SETS, NEAR>(half4(scaled.low), thread, halfVectors);
    let high = reduce<Sum, LANES * SETS, NEAR>(half4(scaled.high), thread, halfVectors);
    return Octet(float4(low), float4(high)).times(peak);
}

/// A `Partial` for each slot, with all of a thread's dimensions. `largest` and `weight` are those of slot 0.
struct Softmax
{
    float largest;
    float weight;
    Octet sums[QUERIES][PIECES];

    __init()
    {
        largest = NO_SCORE;
        weight = 0;
        [ForceUnroll]
        for (uint i = 0; i < QUERIES * PIECES; i++)
            sums[i / PIECES][i % PIECES] = { float4(0), float4(0) };
    }

    [ForceInline, mutating]
    void raiseTo(float score, Place place)
    {
        let raised = max(largest, score);
        let factor = exp2(largest - raised);
        largest = raised;
        weight *= factor;

        float factors[QUERIES];
        float least = 1;
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
        {
            factors[slot] = place.fromOwner(factor, slot);
            least = min(least, factors[slot]);
        }
        [branch]
        if (least < 1)  // rare after the first keys
        {
            [ForceUnroll]
            for (uint i = 0; i < QUERIES * PIECES; i++)
                sums[i / PIECES][i % PIECES] = sums[i / PIECES][i % PIECES].times(factors[i / PIECES]);
        }
    }

    /// `scores` are those of slot 0.
    [ForceInline, mutating]
    void add(float4 scores, Kv values[4][PIECES], Place place)
    {
        raiseTo(::largest(scores), place);
        if (HALF_VALUES)
            addHalves(scores, values, place);
        else
            addFloats(scores, values, place);
    }

    [ForceInline, mutating]
    void addFloats(float4 scores, Kv values[4][PIECES], Place place)
    {
        let mine = exp2(scores - largest);
        weight += total(mine);
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
        {
            let weights = place.fromOwner(mine, slot);
            [ForceUnroll]
            for (uint i = 0; i < 4 * PIECES; i++)
                sums[slot][i / 4].add(values[i % 4][i / 4].unscaled(), weights[i % 4] * values[i % 4][i / 4].scale());
        }
    }

    /// The weights are measured from the largest of these four scores, so they don't vanish beside an earlier one.
    /// None exceeds a quarter, so the weighted values can't overflow.
    [ForceInline, mutating]
    void addHalves(float4 scores, Kv values[4][PIECES], Place place)
    {
        let peak = ::largest(scores);
        let mine = half4(exp2(scores - peak) / 4);
        let gain = 4 * exp2(peak - largest);
        weight = fma(total(float4(mine)), gain, weight);
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
        {
            let weights = place.fromOwner(mine, slot);
            let factor = place.fromOwner(gain, slot);
            [ForceUnroll]
            for (uint piece = 0; piece < PIECES; piece++)
            {
                half2 pairs[4];
                [ForceUnroll]
                for (uint i = 0; i < 16; i++)
                {
                    let pair = bit_cast<half2>(values[i / 4][piece].halves()[i % 4]);
                    pairs[i % 4] = i < 4 ? pair * weights[0] : fma(pair, weights[i / 4], pairs[i % 4]);
                }
                sums[slot][piece].add({ float4(pairs[0], pairs[1]), float4(pairs[2], pairs[3]) }, factor);
            }
        }
    }

    /// Afterwards each stream has the result of all those near it.
    [ForceInline, mutating]
    void mergeNear(Place place)
    {
        raiseTo(reduce<Max, LANES * SETS, NEAR>(largest, place.thread, scalars), place);
        weight = reduce<Sum, LANES * SETS, NEAR>(weight, place.thread, scalars);
        [ForceUnroll]
        for (uint i = 0; i < QUERIES * PIECES; i++)
        {
            let octet = sums[i / PIECES][i % PIECES];
            if (HALF_VALUES && NEAR > LANES * SETS)
                sums[i / PIECES][i % PIECES] = sumHalves(octet, place.thread);
            else
            {
                sums[i / PIECES][i % PIECES].low = reduce<Sum, LANES * SETS, NEAR>(octet.low, place.thread, vectors);
                sums[i / PIECES][i % PIECES].high = reduce<Sum, LANES * SETS, NEAR>(octet.high, place.thread, vectors);
            }
        }
    }
}

/// From each thread's parts of the scores for all slots to the whole scores of the query in slot 0.
[ForceInline]
float4 gather(inout float4 scores[QUERIES], Place place)
{
    // Each round hands the upper half of the slots to the threads that have those queries in their lower half.
    [ForceUnroll]
    for (uint slot = QUERIES - 1; slot > 0; slot--)
    {
        let half = slot >= 4 ? 4 : slot >= 2 ? 2 : 1;
        scores[slot - half] += exchange<QUERIES>(scores[slot], half, place.thread, vectors);
    }
    return capped(reduce<Sum, QUERIES, LANES>(scores[0], place.thread, vectors));
}

/// The whole scores of the query in slot 0.
[ForceInline]
float4 score(Octet queries[QUERIES][PIECES], Kv keys[4][PIECES], Place place)
{
    float4 scores[QUERIES] = {};
    [ForceUnroll]
    for (uint i = 0; i < 4 * PIECES; i++)
    {
        let key = keys[i % 4][i / 4];
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
        {
            let product = queries[slot][i / 4].dot(key.unscaled()) * key.scale();
            scores[slot][i % 4] = i < 4 ? product : scores[slot][i % 4] + product;
        }
    }
    return gather(scores, place);
}

bool4 sees(Query query, uint4 positions, uint end)
{
    let seen = query.sees(positions) & positions < end;
    return SPARSE && !GATHERS ? seen & arguments.keeps(query, positions) : seen;
}

/// Where the key or value at one of a row's positions is, where it GATHERS.
uint* gathered(PageTable table, Cached which, uint kvHead, Query query, uint position)
{
    let place = arguments.selected.place(arguments.batch, query.row, position);
    return arguments.cached(table.page(place), which, kvHead, place);
}

/// A whole turn where there is ROLLED. Its loops can't index registers, so scores and weights shift through theirs.
[ForceInline]
void takeRolled(inout Softmax state, Octet queries[QUERIES][PIECES], Query query, PageTable table, uint kvHead, uint first, uint end, Place place)
{
    let page = table.page(first);
    let stride = STREAMS * Kv.rowWords(DIMS);
    float4 parts[QUERIES] = {};
    var row = arguments.cached(page, Cached.Keys, kvHead, first + place.stream);
    [loop]
    for (uint k = 0; k < 4; k++)
    {
        if (GATHERS)
            row = gathered(table, Cached.Keys, kvHead, query, min(first + place.stream + k * STREAMS, end - 1));
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
            parts[slot] = float4(parts[slot].yzw, 0);
        [ForceUnroll]
        for (uint i = 0; i < PIECES * QUERIES; i++)
        {
            let key = Kv.load(row, DIMS, place.octet(i / QUERIES));
            parts[i % QUERIES].w += queries[i % QUERIES][i / QUERIES].dot(key.unscaled()) * key.scale();
        }
        row = row + stride;
    }

    let positions = Turn.positions(first, place);
    let scores = select(sees(query, positions, end), gather(parts, place), 2 * NO_SCORE);
    state.raiseTo(largest(scores), place);
    var weights = exp2(scores - state.largest);
    state.weight += total(weights);

    row = arguments.cached(page, Cached.Values, kvHead, min(positions.x, end - 1));
    [loop]
    for (uint k = 1; k <= 4; k++)
    {
        if (GATHERS)
            row = gathered(table, Cached.Values, kvHead, query, min(positions.x + (k - 1) * STREAMS, end - 1));
        [ForceUnroll]
        for (uint i = 0; i < PIECES * QUERIES; i++)
        {
            let value = Kv.load(row, DIMS, place.octet(i / QUERIES));
            state.sums[i % QUERIES][i / QUERIES].add(value.unscaled(), place.fromOwner(weights.x, i % QUERIES) * value.scale());
        }
        weights = weights.yzwx;
        row = row + (positions.x + k * STREAMS < end ? stride : 0);
    }
}

/// The queries from number `first`, by slot. A norm needs a whole team on one head, so they start in order.
[ForceInline]
Head[QUERIES] prepare(Work work, uint first, uint thread)
{
    Head heads[QUERIES];
    [ForceUnroll]
    for (uint i = 0; i < QUERIES; i++)
        heads[i] = arguments.projections.query(work.chunk.firstRow, work.row.position, work.kvHead * SHARING + (first + i) % SHARING, thread);
    [ForceUnroll]
    for (uint bit = 1; bit < QUERIES; bit *= 2)
    {
        let before = heads;
        [ForceUnroll]
        for (uint i = 0; i < QUERIES * PIECES; i++)
        {
            let kept = before[i / PIECES].pieces[i % PIECES];
            let other = before[i / PIECES ^ bit].pieces[i % PIECES];
            let swaps = bool4((thread & bit) != 0);
            heads[i / PIECES].pieces[i % PIECES] = { select(swaps, other.low, kept.low), select(swaps, other.high, kept.high) };
        }
    }
    return heads;
}

/// Over the keys from `start` to `end`, and the new one if this is the first split.
[ForceInline]
Softmax attend(Query queries[QUERIES], Work work, uint start, uint end, Place place)
{
    let kvHead = work.kvHead;
    let table = arguments.tables.of(work.chunk.sequence);
    if (!APPENDS)  // otherwise the cache is the layer's own, and earlier steps wrote it
        pushed.dependency.wait(place.thread);
    var next = Turn(table, work, start, end, place);
    if (APPENDS)
        pushed.dependency.wait(place.thread);
    Head heads[QUERIES];
    if (DECODE)
        heads = prepare(work, work.tile * TILE + place.set * QUERIES, place.thread);
    Octet scaled[QUERIES][PIECES];
    [ForceUnroll]
    for (uint i = 0; i < QUERIES * PIECES; i++)
    {
        let octet = DECODE ? heads[i / PIECES].pieces[i % PIECES] : Octet.load(arguments.query(queries[i / PIECES]) + 8 * place.octet(i % PIECES));
        scaled[i / PIECES][i % PIECES] = octet.times(place.has(i % PIECES) ? SCALE : 0);
    }

    var state = Softmax();
    if (APPENDS && work.split.index == 0)
    {
        Kv key[PIECES], value[PIECES];
        arguments.append(work.chunk.firstRow, work.row, kvHead, work.tile == 0 && place.thread < LANES, place.thread, key, value);
        let scores = score(scaled, { key, key, key, key }, place);
        state.add(float4(place.stream == 0 && work.seesItself() ? scores.x : 2 * NO_SCORE, float3(2 * NO_SCORE)), { value, value, value, value }, place);
    }
    [loop]
    for (uint first = start; first < end; first += TURN)
    {
        if (ROLLED)
            takeRolled(state, scaled, queries[0], table, kvHead, first, end, place);
        else
        {
            let turn = AHEAD ? next : Turn(table, work, first, end, place);
            if (AHEAD)
                next = Turn(table, work, first + TURN, end, place);
            let positions = Turn.positions(first, place);
            let seen = sees(queries[0], positions, end);
            let scores = select(seen, score(scaled, turn.keys, place), 2 * NO_SCORE);
            state.add(scores, STRIDED ? turn.valuesBefore(end, first, place) : turn.values, place);
        }
    }
    state.mergeNear(place);
    return state;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let place = Place(threadIndex(localIndex));
    var work = Work(workgroup);
    if (work.chunk.rows == 0)
        return pushed.dependency.signal(place.thread);
    let aligned = work.query(0).firstKey() & ~(min(TURN, PAGE) - 1);
    let keys = GATHERS ? selectedKeys(work.row.place) : work.query(TILE - 1).lastKey + 1;
    let end = keys - (APPENDS && work.seesItself() ? 1 : 0);
    let span = roundUp(divideUp(end - aligned, work.split.count), TURN);
    let start = aligned + work.split.index * span;

    Query queries[QUERIES];
    [ForceUnroll]
    for (uint slot = 0; slot < QUERIES; slot++)
        queries[slot] = work.query(place.query(slot));
    let state = attend(queries, work, start, min(start + span, end), place);
    if (ROLLED && BY_ROW)  // loading these again saves the registers that would have kept them
    {
        work = Work(workgroup);
        [ForceUnroll]
        for (uint slot = 0; slot < QUERIES; slot++)
            queries[slot] = work.query(place.query(slot));
    }

    [ForceUnroll]
    for (uint slot = 0; slot < QUERIES; slot++)
    {
        let terms = float2(place.fromOwner(state.largest, slot), place.fromOwner(state.weight, slot));
        let mine = (place.thread / NEAR * TILE + place.query(slot)) * (QUADS + 1);
        [ForceUnroll]
        for (uint i = 0; i < 2 * PIECES; i++)
        {
            if (place.thread % NEAR >= LANES * SETS || !place.has(i / 2) || LATENT && 8 * (i / 2 * LANES + place.thread % LANES) >= VALUE_HEAD)
                continue;
            let quad = 2 * place.octet(i / 2) + i % 2;
            let sums = i % 2 == 0 ? state.sums[slot][i / 2].low : state.sums[slot][i / 2].high;
            if (NEAR == THREADS)
                arguments.finish(queries[slot], work.split, quad, { terms.x, terms.y, sums });
            else
                parts[mine + quad] = sums;
        }
        if (NEAR < THREADS && place.thread % NEAR == place.set * LANES)
            parts[mine + QUADS] = float4(terms, 0, 0);
    }

    if (NEAR < THREADS)
        GroupMemoryBarrierWithGroupSync();
    for (uint item = place.thread; NEAR < THREADS && item < TILE * QUADS; item += THREADS)
    {
        var whole = Partial.empty();
        [ForceUnroll]
        for (uint part = 0; part < THREADS / NEAR; part++)
        {
            let at = (part * TILE + item / QUADS) * (QUADS + 1);
            whole = whole.plus({ parts[at + QUADS].x, parts[at + QUADS].y, parts[at + item % QUADS] });
        }
        arguments.finish(work.query(item / QUADS), work.split, item % QUADS, whole);
    }
    pushed.dependency.signal(place.thread);
}
