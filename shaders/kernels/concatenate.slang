// Puts each row of two matrices side by side. A thread for each column of one.
import common.batch;
import common.subgroup;

extern static const uint WIDTH;
extern static const uint RIGHT_STRIDE;

struct Arguments
{
    Batch* batch;
    float* left;
    float* right;
    float* joined;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x >= WIDTH || id.y >= arguments.batch->count)
        return;
    arguments.joined[2 * id.y * WIDTH + id.x] = arguments.left[id.y * WIDTH + id.x];
    arguments.joined[(2 * id.y + 1) * WIDTH + id.x] = arguments.right[id.y * RIGHT_STRIDE + id.x];
}
