// Before latent attention: puts each row's key into the compressed cache, and completes the row's queries.
//
// A key is the row's latent, normalized, and then the part that RoPE turns. A query has the same order, and a linear
// layer writes the first part of it. A row's first workgroup has its key, with an octet for each thread, and the others
// have a pair of a query's turning dimensions for each thread.
import common.attention;

extern struct Kv : IKvFormat;
extern static const float EPSILON;
/// Whether queries are stored as the matrix hardware takes them: as halves, times SCALE.
extern static const bool HALVES;

struct Arguments
{
    uint* rows;
    PageTables tables;
    /// [row][HEAD] and [row][head][ROTARY], each padded to a multiple of 32.
    float* keys;
    float* turning;
    float* normWeights;
    uint* frequencies;
    /// [row][head][DIMS]
    float* queries;
};
[vk::push_constant] Arguments arguments;

static const uint SHARE = (DIMS / 8 + THREADS - 1) / THREADS;
/// Of each query, with those of its padding.
static const uint PAIRS = (DIMS - VALUE_HEAD) / 2;

groupshared float1 squares[THREADS];

/// One of the pairs that follow the latent, as RoPE leaves it. Past the last there are zeros.
float2 placed(float* pairs, uint pair, uint position)
{
    let inside = min(pair, ROTARY / 2 - 1);
    let result = ROTARY_GAIN * turned(load2(pairs + 2 * inside), angles(arguments.frequencies[inside], position).x);
    return pair == inside ? result : 0;
}

[ForceInline]
void storeKey(uint number, Row row, uint thread)
{
    let key = arguments.keys + number * roundUp(HEAD, 32);
    let cached = arguments.tables.of(row.sequence).page(row.place) + (arguments.tables.offset + row.place % PAGE * Kv.rowWords(DIMS));
    Octet octets[SHARE];
    float sum = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let dim = 8 * (i * THREADS + thread);
        if (dim < VALUE_HEAD)
        {
            let latent = Octet.load(key + dim);
            let weights = Octet.load(arguments.normWeights + dim);
            sum += latent.dot(latent);
            octets[i] = { latent.low * weights.low, latent.high * weights.high };
            continue;
        }
        float2 pairs[4];
        [ForceUnroll]
        for (uint j = 0; j < 4; j++)
            pairs[j] = placed(key + VALUE_HEAD, (dim - VALUE_HEAD) / 2 + j, row.position);
        octets[i] = { float4(pairs[0], pairs[1]), float4(pairs[2], pairs[3]) };
    }
    let factor = rsqrt(reduce<Sum, 1, THREADS>(sum, thread, squares) / VALUE_HEAD + EPSILON);
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let octet = i * THREADS + thread;
        let packed = Kv.pack(octets[i].times(8 * octet < VALUE_HEAD ? factor : 1), thread);
        if (octet < DIMS / 8)
            packed.store(cached, DIMS, octet);
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let number = workgroup.y;
    let row = loadRow(arguments.rows, number);
    if (row.sequence == NO_SEQUENCE)
        return;
    if (workgroup.x == 0)
    {
        storeKey(number, row, thread);
        return;
    }
    let item = (workgroup.x - 1) * THREADS + thread;
    if (item >= HEADS * PAIRS)
        return;
    let query = number * HEADS + item / PAIRS;
    let pair = placed(arguments.turning + query * roundUp(ROTARY, 32), item % PAIRS, row.position);
    let at = query * DIMS + VALUE_HEAD + 2 * (item % PAIRS);
    if (HALVES)
        ((uint*)arguments.queries)[at / 2] = packHalves(pair * SCALE);
    else
        store2(arguments.queries + at, pair);
}
