// Adds each row of a block's result to all its residual streams, times each one's injection. A thread for four columns.
import common.batch;
import common.subgroup;
import common.words;

extern static const uint STREAMS;
extern static const uint WIDTH;
/// Whether the streams begin here, as plain copies.
extern static const bool FIRST;

struct Arguments
{
    Batch* batch;
    float* branch;
    float* injections;
    float* streams;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (4 * id.x >= WIDTH || id.y >= arguments.batch->count)
        return;
    let values = load4(arguments.branch + id.y * WIDTH + 4 * id.x);
    let first = arguments.streams + id.y * STREAMS * WIDTH + 4 * id.x;
    float4 sums[STREAMS];
    [ForceUnroll]
    for (uint i = 0; i < STREAMS; i++)
        sums[i] = FIRST ? values : fma(arguments.injections[id.y * STREAMS + i], values, load4(first + i * WIDTH));
    [ForceUnroll]
    for (uint i = 0; i < STREAMS; i++)
        store4(first + i * WIDTH, sums[i]);
}
