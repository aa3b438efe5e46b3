// Copies each token's row of the embedding matrix into the residual stream. A thread for each group.
import common.batch;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern static const uint WIDTH;

struct Arguments
{
    Batch* batch;
    /// The whole sequence, by position.
    uint* tokens;
    uint* weights;
    float* output;
    /// The tokens whose rows `weights` has: a large matrix is in several parts.
    uint firstRow;
    uint rows;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let groups = divideUp(WIDTH, GROUP);
    if (id.x >= groups || id.y >= arguments.batch->count)
        return;
    let row = arguments.tokens[arguments.batch->start + id.y] - arguments.firstRow;
    if (row >= arguments.rows)
        return;
    let weights = Weights.load(arguments.weights + row * Weights.rowWords(WIDTH), WIDTH, id.x);
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        store4(arguments.output + (id.y * groups + id.x) * GROUP + quad * 4, weights.floats(quad));
}
