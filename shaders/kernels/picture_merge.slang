// Makes one row of each run of MERGED patches: their values side by side, or their mean. A thread for each result.
import common.batch;
import common.subgroup;
import common.words;

extern static const uint WIDTH;
extern static const uint MERGED;
extern static const bool MEAN;
/// Whether each column of the mean is then multiplied by a factor, and has a term added.
extern static const bool AFFINE;

struct Arguments
{
    /// It counts the merged rows.
    Batch* batch;
    float* patches;
    float* factors;
    float* terms;
    float* merged;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let columns = MEAN ? WIDTH : MERGED * WIDTH;
    if (id.x >= columns || id.y >= arguments.batch->count)
        return;
    let stride = roundUp(WIDTH, 32);
    let first = arguments.patches + ((id.y * MERGED + id.x / WIDTH) * stride + id.x % WIDTH);
    var value = first[0];
    for (uint i = 1; MEAN && i < MERGED; i++)
        value += first[i * stride];
    value *= MEAN ? 1.0 / MERGED : 1;
    arguments.merged[id.y * roundUp(columns, 32) + id.x] = AFFINE ? value * arguments.factors[id.x] + arguments.terms[id.x] : value;
}
