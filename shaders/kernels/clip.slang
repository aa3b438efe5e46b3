// Copies rows, with each value kept within two bounds. A thread for four columns.
import common.batch;
import common.clipping;
import common.subgroup;
import common.words;

struct Arguments
{
    Batch* batch;
    float* input;
    float* bounds;
    float* output;
    uint stride;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (4 * id.x >= arguments.stride || id.y >= arguments.batch->count)
        return;
    let at = id.y * arguments.stride + 4 * id.x;
    store4(arguments.output + at, clipped(load4(arguments.input + at), load2(arguments.bounds)));
}
