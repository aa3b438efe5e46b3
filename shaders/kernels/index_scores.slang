// The indexer of sparse attention: a block's score for a row is the sum over the row's queries of max(query . key, 0).
//
// A workgroup has the queries of TILE rows of one sequence in shared memory, and each thread the keys of SHARE blocks at
// a time. The workgroups of a tile take turns along the sequence.
import common.batch;
import common.index;
import common.subgroup;
import common.words;

extern static const uint TILE;
extern static const uint SHARE;
/// Whether the tiles are those of the batch's prompts. Otherwise TILE is 1, and they are the other rows.
extern static const bool PROMPTS;

struct Arguments
{
    Batch* batch;
    uint* rows;
    uint* chunks;
    PageTables tables;
    /// [row][head][DIMS]
    float* queries;
    /// [row][block]
    uint* scores;
    uint stride;
    uint workgroups;
};
[vk::push_constant] Arguments arguments;

static const uint QUERIES = TILE * HEADS;
static const uint OCTETS = DIMS / 8;
/// Octets of a key that are loaded together. A few queries have too little arithmetic to hide them one by one.
static const uint AT_ONCE = QUERIES <= 4 && OCTETS % 8 == 0 ? 8 : OCTETS % 2 == 0 ? 2 : 1;

groupshared float4 queries[QUERIES * DIMS / 4];

/// The rows of a tile. Past the last tile there are none.
Chunk rowsOf(uint tile)
{
    let batch = *arguments.batch;
    if (!PROMPTS)
    {
        let row = loadRow(arguments.rows, tile);
        return { row.sequence, tile, tile < (batch.decodes > 0 ? batch.decodes : batch.count) ? 1 : 0, row.place };
    }
    var first = tile * TILE;
    for (uint i = 0; i < batch.prompts; i++)
    {
        let chunk = loadChunk(arguments.chunks, batch.decodes + i);
        if (first < chunk.rows)
            return { chunk.sequence, chunk.firstRow + first, min(chunk.rows - first, TILE), chunk.start + first };
        first -= roundUp(chunk.rows, TILE);
    }
    return { 0, 0, 0, 0 };
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let tile = rowsOf(workgroup.y);
    let last = tile.start + tile.rows - 1;
    let blocks = wholeBlocks(last);
    if (tile.rows == 0 || !selects(last) || workgroup.x * THREADS * SHARE >= blocks)
        return;
    for (uint quad = thread; quad < QUERIES * DIMS / 4; quad += THREADS)
        queries[quad] = load4(arguments.queries + tile.firstRow * HEADS * DIMS + 4 * min(quad, tile.rows * HEADS * DIMS / 4 - 1));
    GroupMemoryBarrierWithGroupSync();

    for (uint first = workgroup.x * THREADS * SHARE + thread; first < blocks; first += arguments.workgroups * THREADS * SHARE)
    {
        uint* keys[SHARE];
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            keys[i] = blockKey(arguments.tables, tile.sequence, min(first + i * THREADS, blocks - 1));
        float products[SHARE * QUERIES] = {};
        [loop]
        for (uint octet = 0; octet < OCTETS; octet += AT_ONCE)
        {
            uint4 loaded[AT_ONCE * SHARE];
            [ForceUnroll]
            for (uint i = 0; i < AT_ONCE * SHARE; i++)
                loaded[i] = load4(keys[i % SHARE] + (octet + i / SHARE) * OCTET_STRIDE);
            [ForceUnroll]
            for (uint i = 0; i < 2 * AT_ONCE * QUERIES; i++)
            {
                let quad = i / QUERIES;
                let query = queries[i % QUERIES * (DIMS / 4) + 2 * octet + quad];
                [ForceUnroll]
                for (uint j = 0; j < SHARE; j++)
                {
                    let words = quad % 2 == 0 ? loaded[quad / 2 * SHARE + j].xy : loaded[quad / 2 * SHARE + j].zw;
                    let key = float4(unpackHalves(words.x), unpackHalves(words.y));
                    let at = j * QUERIES + i % QUERIES;
                    products[at] = fma(key.w, query.w, fma(key.z, query.z, fma(key.y, query.y, fma(key.x, query.x, products[at]))));
                }
            }
        }
        [ForceUnroll]
        for (uint i = 0; i < SHARE * TILE; i++)
        {
            float score = 0;
            [ForceUnroll]
            for (uint head = 0; head < HEADS; head++)
                score += max(products[i * HEADS + head], 0);
            let block = first + i / TILE * THREADS;
            if (block < blocks && i % TILE < tile.rows)
                arguments.scores[(tile.firstRow + i % TILE) * arguments.stride + block] = asuint(score) & 0x7fffffff;  // not even -0 or a NaN has a sign
        }
    }
}
