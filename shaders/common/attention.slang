// What the attention kernels have in common: their arguments, which keys a query sees, and where those are.
//
// The KV cache is paged (https://arxiv.org/abs/2309.06180). A layer's part of a page is [keys, values][KV head][PAGE]
// rows, or in latent attention just the keys. Kernels go through the keys in aligned tiles, so that a tile costs one
// lookup in the page table.
module attention;

__exported import common.batch;
__exported import common.heads;
__exported import common.reduce;
__exported import common.softmax;
__exported import common.sparse;
__exported import common.subgroup;
__exported import common.words;
__exported import formats.kv;
import common.nonlinear;

/// The size of a value and of a result. Only in latent attention is it less than HEAD: there a key begins with its value.
public extern static const uint VALUE_HEAD;
/// A query sees this many places, ending with its own; 0 for all.
public extern static const uint WINDOW;
/// Whether it sees none after its own. Otherwise it sees to the end of its chunk, or as far ahead as its WINDOW reaches back.
public extern static const bool CAUSAL;
/// Whether each head has a score that takes its share of the softmax, and has no value.
public extern static const bool SINKS;
/// Multiplies scores. It includes log2(e), so that softmax can use exp2.
public extern static const float SCALE;
/// What `capped` keeps scores below, in the same unit; 0 for no cap.
public extern static const float SOFTCAP;
/// Workgroups that divide the keys of each row among them, or 0 where the batch lists its own `Split`s.
public extern static const uint SPLITS;

/// Query heads that share a KV head, in grouped-query attention (GQA).
public static const uint SHARING = HEADS / KV_HEADS;
public static const bool LATENT = VALUE_HEAD < HEAD;

/// SOFTCAP * tanh(scores / SOFTCAP). It comes before the mask, which it would undo.
public float4 capped(float4 scores)
{
    if (SOFTCAP == 0)
        return scores;
    let x = scores * (2 / SOFTCAP);
    return 2 * SOFTCAP * float4(sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)) - SOFTCAP;
}

public enum Cached { Keys, Values }

/// The queries of one KV head are numbered row by row, so a tile of them has every head that shares those keys.
public struct Query
{
    public uint row;
    public uint head;
    public uint place;
    public uint lastKey;
    /// Numbers past the chunk stand for its last row again, and their results are dropped.
    public bool exists;

    public __init(Chunk chunk, uint kvHead, uint number)
    {
        let inChunk = min(number / SHARING, chunk.rows - 1);
        exists = number < chunk.rows * SHARING;
        row = chunk.firstRow + inChunk;
        head = kvHead * SHARING + number % SHARING;
        place = chunk.start + inChunk;
        lastKey = CAUSAL ? place : min(chunk.start + chunk.rows, WINDOW == 0 ? ~0u : place + WINDOW) - 1;
        if (BOTH_WAYS && inChunk + chunk.pictureRows >= chunk.rows)
            lastKey = chunk.start + chunk.rows - 1;
    }

    public uint firstKey() { return WINDOW == 0 ? 0 : max(place + 1, WINDOW) - WINDOW; }
    public bool4 sees(uint4 keys) { return keys <= lastKey & keys >= firstKey(); }
}

/// One of `count` equal parts of a row's keys, as in flash-decoding. Their partial results follow each other from `first`.
public struct Split
{
    public uint row;
    public uint index;
    /// 0 in an entry of the list that is not in use.
    public uint count;
    public uint first;
}

public struct Attention<Kv : IKvFormat>
{
    public Batch* batch;
    public uint* rows;
    uint* chunks;
    /// The list of `Split`s, or for `attention_merge` of each divided row's first. `attention_prepare` has no use
    /// for either, and gets the `PictureRow`s.
    uint* splits;
    public PageTables tables;
    public Projections projections;
    /// Times log2(e).
    public float* sinks;
    /// [row][head][DIMS], from `attention_prepare`: floats, or halves at the start of the same places, or as in
    /// `groupedQuery`.
    public float* queries;
    /// [row][head][VALUE_HEAD]. A row is padded to a multiple of 32, or in latent attention each head is.
    public float* output;
    /// [split][head][DIMS sums, then the largest score and the weight, padded to four]
    public float* partials;
    public SelectedBlocks selected;

    /// Which of the keys that a query `sees` sparse attention leaves to it.
    public bool4 keeps(Query query, uint4 keys)
    {
        var kept = bool4(true);
        if (selects(query.place))
        {
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
                kept[i] = selected.has(batch, query.row, min(keys[i], query.place));
        }
        return kept;
    }

    /// Finds the prompt that has this one of all the prompts' tiles, each of `size` queries, and makes `tile` count
    /// within that prompt. Its last tiles have the most keys, so they come first. Past the end, the chunk has no rows.
    public Chunk prompt(inout uint tile, uint size)
    {
        let header = *batch;
        for (uint i = 0; i < header.prompts; i++)
        {
            let chunk = loadChunk(chunks, header.decodes + i);
            let tiles = divideUp(chunk.rows * SHARING, size);
            if (tile < tiles)
            {
                tile = tiles - 1 - tile;
                return chunk;
            }
            tile -= tiles;
        }
        return { 0, 0, 0, 0 };
    }

    /// Entry `number` of the list, or else part `index` of row `number`.
    public Split split(uint number, uint index)
    {
        if (SPLITS > 0)
            return { number, SPLITS == 1 ? 0 : index, SPLITS, number * SPLITS };
        let words = load4(splits + 4 * number);
        return { words.x, words.y, words.z, words.w };
    }

    /// A row's cell in its picture. Only `attention_prepare` can tell.
    public uint2 cell(uint number) { return HAS_AXES ? ((PictureRow*)splits)[number].cell : 0; }

    public float* query(Query query) { return queries + (query.row * HEADS + query.head) * DIMS; }

    /// A query's halves, laid out as [KV head][row][head that shares it], so that a tile's queries are a matrix.
    public uint* groupedQuery(uint row, uint head)
    {
        return (uint*)queries + ((head / SHARING * batch.count + row) * SHARING + head % SHARING) * (DIMS / 2);
    }

    /// Where a key or a value is, in the page that has this place.
    public uint* cached(uint* page, Cached which, uint kvHead, uint place)
    {
        return page + (tables.offset + (((LATENT ? 0 : uint(which)) * KV_HEADS + kvHead) * PAGE + place % PAGE) * Kv.rowWords(DIMS));
    }

    /// Makes a row's key and value as the cache holds them, and stores them if this thread is `active`.
    [ForceInline]
    public void append(uint number, Row row, uint kvHead, bool active, uint thread, out Kv key[PIECES], out Kv value[PIECES], uint2 cell = 0)
    {
        let page = tables.of(row.sequence).page(row.place);
        Head heads[2] = { projections.key(number, row.position, kvHead, thread, cell), projections.value(number, kvHead, thread) };
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
        {
            key[i] = Kv.pack(heads[0].pieces[i], thread);
            value[i] = Kv.pack(heads[1].pieces[i], thread);
            if (!active || !hasPiece(i, thread))
                continue;
            key[i].store(cached(page, Cached.Keys, kvHead, row.place), DIMS, octetOf(i, thread));
            value[i].store(cached(page, Cached.Values, kvHead, row.place), DIMS, octetOf(i, thread));
        }
    }

    public void write(Query query, uint dim, float2 pair)
    {
        if (!query.exists || dim >= VALUE_HEAD)
            return;
        let gates = GATED ? projections.gates(query.row, query.head, dim) : 0;
        let gated = GATED ? pair * float2(sigmoid(gates.x), sigmoid(gates.y)) : pair;
        let pitch = LATENT ? roundUp(VALUE_HEAD, 32) : HEAD;
        store2(output + query.row * roundUp(HEADS * pitch, 32) + query.head * pitch + dim, gated);
    }

    public void write(Query query, uint quad, Partial whole)
    {
        let result = (SINKS ? whole.plus({ sinks[query.head], 1, float4(0) }) : whole).result();
        write(query, 4 * quad, result.xy);
        write(query, 4 * quad + 2, result.zw);
    }

    /// Writes a split's result: for good if it is the row's only one, and otherwise for `attention_merge`.
    public void finish(Query query, Split split, uint quad, Partial part)
    {
        if (split.count == 1)
            write(query, quad, part);
        else
            storePartial(query, split.first + split.index, quad, part);
    }

    void storePartial(Query query, uint split, uint quad, Partial part)
    {
        if (!query.exists)
            return;
        store4(partial(split, query.head) + 4 * quad, part.sums);
        if (quad == 0)
            store2(partial(split, query.head) + DIMS, float2(part.largest, part.weight));
    }

    public Partial loadPartial(uint split, uint head, uint quad)
    {
        let terms = load2(partial(split, head) + DIMS);
        return { terms.x, terms.y, load4(partial(split, head) + 4 * quad) };
    }

    float* partial(uint split, uint head) { return partials + (split * HEADS + head) * (DIMS + 4); }
}
