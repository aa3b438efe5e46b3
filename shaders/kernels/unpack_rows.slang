// Decodes each row of the batch from a weight format into floats. A thread for each group.
import common.batch;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern static const uint WIDTH;

struct Arguments
{
    Batch* batch;
    uint* packed;
    float* output;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let groups = divideUp(WIDTH, GROUP);
    if (id.x >= groups || id.y >= arguments.batch->count)
        return;
    let weights = Weights.load(arguments.packed + id.y * Weights.rowWords(WIDTH), WIDTH, id.x).unpack();
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        store4(arguments.output + (id.y * groups + id.x) * GROUP + quad * 4, weights.floats(quad));
}
