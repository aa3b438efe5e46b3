// What the attention kernels have in common: their arguments, and which keys a query sees.
module attention;

__exported import common.batch;
__exported import common.heads;
__exported import common.reduce;
__exported import common.softmax;
__exported import common.subgroup;
__exported import common.words;
__exported import formats.kv;
import common.nonlinear;

/// A query sees this many positions, ending with its own; 0 for all.
public extern static const uint WINDOW;
/// With a window, the cache is a ring of this many positions.
public extern static const uint RING;
/// Whether each head has a score that takes its share of the softmax, and has no value.
public extern static const bool SINKS;
/// Multiplies scores. It includes log2(e), so that softmax can use exp2.
public extern static const float SCALE;
/// Workgroups that divide the keys of a query among them.
public extern static const uint SPLITS;

public static const uint SHARING = HEADS / KV_HEADS;

/// The queries of one KV head are numbered token by token, so a tile of them has every head that shares those keys.
public struct Query
{
    public uint token;
    public uint head;
    public uint position;
    /// Numbers past the batch stand for its last token again, and their results are dropped.
    public bool exists;

    public __init(Batch batch, uint kvHead, uint number)
    {
        exists = number < batch.count * SHARING;
        token = min(number / SHARING, batch.count - 1);
        head = kvHead * SHARING + number % SHARING;
        position = batch.start + token;
    }

    public uint firstKey() { return WINDOW == 0 ? 0 : max(position + 1, WINDOW) - WINDOW; }
    public bool4 sees(uint4 keys) { return keys <= position & keys >= firstKey(); }
}

public struct Attention<Kv : IKvFormat>
{
    public Batch* batch;
    public Projections projections;
    /// Times log2(e).
    public float* sinks;
    /// [token][head][DIMS], from `attention_prepare`: floats, or halves at the start of the same places.
    public float* queries;
    public uint* keys;
    public uint* values;
    /// [token][head][HEAD], a token's row padded to a multiple of 32.
    public float* output;
    /// [token][head][split][DIMS sums, then the largest score and the weight, padded to four]
    public float* partials;
    /// Positions that the cache has room for.
    public uint capacity;

    public float* query(Query query) { return queries + (query.token * HEADS + query.head) * DIMS; }
    /// From `keys` or from `values`.
    public Kv cached(uint* cache, uint kvHead, uint position, uint octet) { return Kv.load(cache + row(kvHead, position), DIMS, octet); }

    /// Makes a token's key and value as the cache holds them, and stores them if this thread is `active`.
    [ForceInline]
    public void append(uint token, uint position, uint kvHead, bool active, uint thread, out Kv key[PIECES], out Kv value[PIECES])
    {
        Head heads[2] = { projections.key(token, position, kvHead, thread), projections.value(token, kvHead, thread) };
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
        {
            key[i] = Kv.pack(heads[0].pieces[i], thread);
            value[i] = Kv.pack(heads[1].pieces[i], thread);
            if (!active || !hasPiece(i, thread))
                continue;
            key[i].store(keys + row(kvHead, position), DIMS, octetOf(i, thread));
            value[i].store(values + row(kvHead, position), DIMS, octetOf(i, thread));
        }
    }

    public void write(Query query, uint dim, float2 pair)
    {
        if (!query.exists || dim >= HEAD)
            return;
        let gates = GATED ? projections.gates(query.token, query.head, dim) : 0;
        let gated = GATED ? pair * float2(sigmoid(gates.x), sigmoid(gates.y)) : pair;
        store2(output + query.token * roundUp(HEADS * HEAD, 32) + query.head * HEAD + dim, gated);
    }

    public void write(Query query, uint quad, Partial whole)
    {
        let result = (SINKS ? whole.plus({ sinks[query.head], 1, float4(0) }) : whole).result();
        write(query, 4 * quad, result.xy);
        write(query, 4 * quad + 2, result.zw);
    }

    public void storePartial(Query query, uint split, uint quad, Partial part)
    {
        if (!query.exists)
            return;
        store4(partial(query.token, query.head, split) + 4 * quad, part.sums);
        if (quad == 0)
            store2(partial(query.token, query.head, split) + DIMS, float2(part.largest, part.weight));
    }

    public Partial loadPartial(uint token, uint head, uint split, uint quad)
    {
        let terms = load2(partial(token, head, split) + DIMS);
        return { terms.x, terms.y, load4(partial(token, head, split) + 4 * quad) };
    }

    float* partial(uint token, uint head, uint split) { return partials + ((token * HEADS + head) * SPLITS + split) * (DIMS + 4); }
    uint row(uint kvHead, uint position) { return (kvHead * capacity + (WINDOW == 0 ? position : position % RING)) * Kv.rowWords(DIMS); }
}
