// Copies the batch's last row: after the last attention, nothing else leads to the next token.
import common.batch;
import common.subgroup;

struct Arguments
{
    Batch* batch;
    float* rows;
    float* last;
    uint stride;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x < arguments.stride)
        arguments.last[id.x] = arguments.rows[(arguments.batch->count - 1) * arguments.stride + id.x];
}
