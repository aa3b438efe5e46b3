// Before the indexer of sparse attention scores blocks of keys: prepares each row's queries, and keeps its key.
//
// A block's key is the mean of its tokens' keys, with a norm, and turned to the position of the first. The row that ends a
// block makes it. A row has a workgroup for each query and one for its key, and a thread has pairs of dimensions.
import common.batch;
import common.index;
import common.pictures;
import common.reduce;
import common.subgroup;
import common.words;

/// A row of projections has this stride. It has the indexer's queries from QUERIES_AT, and then its key.
extern static const uint STRIDE;
extern static const uint QUERIES_AT;
extern static const float EPSILON;
/// Dimensions that turn, i with i + ROTARY / 2, and a factor on them.
extern static const uint ROTARY;
extern static const float ROTARY_GAIN;

struct Arguments
{
    uint* rows;
    PictureRow* pictures;
    PageTables tables;
    float* projections;
    /// As in `heads.slang`.
    uint* frequencies;
    float* queryNorm;
    float* keyNorm;
    /// [row][head][DIMS]
    float* queries;
};
[vk::push_constant] Arguments arguments;

static const uint SHARE = (DIMS / 2 + THREADS - 1) / THREADS;

groupshared float1 sums[THREADS];

/// Dimensions that turn together are made neighbours, and the padding is zeros.
float2 loadPair(float* head, uint pair)
{
    let inside = min(pair, HEAD / 2 - 1);
    let dims = 2 * inside < ROTARY ? uint2(inside, inside + ROTARY / 2) : uint2(2 * inside, 2 * inside + 1);
    let values = float2(head[dims.x], head[dims.y]);
    return pair < HEAD / 2 ? values : 0;
}

float* projected(uint number, uint head) { return arguments.projections + (number * STRIDE + QUERIES_AT + head * HEAD); }

/// A pair of the mean key of the block that this row ends. Keys of this batch are not yet in their pages, but are
/// rounded as if they were, so that the result doesn't depend on where a prompt was cut.
float2 pooled(uint number, Row row, uint pair)
{
    var sum = float2(0);
    for (uint back = 0; back < BLOCK; back++)
    {
        let other = number - min(back, number);
        let inBatch = back <= number && loadRow(arguments.rows, other).sequence == row.sequence;
        let kept = tokenKey(arguments.tables, row.sequence, row.place - back)[min(pair, DIMS / 2 - 1)];
        sum += unpackHalves(inBatch ? packHalves(loadPair(projected(other, HEADS), pair)) : kept);
    }
    return pair < HEAD / 2 ? sum / BLOCK : 0;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let head = workgroup.x;
    let number = workgroup.y;
    let isKey = head == HEADS;
    let row = loadRow(arguments.rows, number);
    if (row.sequence == NO_SEQUENCE || (!isKey && !selects(row.place)))
        return;

    float2 pairs[SHARE];
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let pair = i * THREADS + thread;
        pairs[i] = loadPair(projected(number, head), pair);
        if (isKey && pair < DIMS / 2)
            tokenKey(arguments.tables, row.sequence, row.place)[pair] = packHalves(pairs[i]);
    }
    if (isKey && (row.place + 1) % BLOCK != 0)
        return;

    float squares = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        if (isKey)
            pairs[i] = pooled(number, row, i * THREADS + thread);
        squares += dot(pairs[i], pairs[i]);
    }
    let factor = rsqrt(reduce<Sum, 1, THREADS>(squares, thread, sums) / HEAD + EPSILON);
    var position = isKey ? row.position + 1 - BLOCK : row.position;
    var cell = uint2(0);
    if (HAS_AXES)
    {
        position += isKey ? arguments.pictures[number].blockShift : 0;
        cell = isKey ? arguments.pictures[number].blockCell : arguments.pictures[number].cell;
    }

    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let pair = i * THREADS + thread;
        if (pair >= DIMS / 2)
            continue;
        let x = pairs[i] * factor * (isKey ? loadPair(arguments.keyNorm, pair) : loadPair(arguments.queryNorm, pair));
        let angle = int((position + along(cell, pair)) * arguments.frequencies[min(pair, ROTARY / 2 - 1)]) * (float.getPi() / 2147483648.0);
        let result = 2 * pair < ROTARY ? ROTARY_GAIN * (cos(angle) * x + sin(angle) * float2(-x.y, x.x)) : x;
        if (isKey)
            blockKey(arguments.tables, row.sequence, row.place / BLOCK)[pair / 4 * OCTET_STRIDE + pair % 4] = packHalves(result);
        else
            store2(arguments.queries + (number * HEADS + head) * DIMS + 2 * pair, result);
    }
}
