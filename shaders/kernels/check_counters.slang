// Tells the host if a wait for a counter ran out, which leaves one of them negative. A thread for each counter.
import common.subgroup;

struct Arguments
{
    int* counters;
    uint* ranOut;
    uint count;
    /// In words.
    uint spacing;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x < arguments.count && arguments.counters[id.x * arguments.spacing] != 0)
        *arguments.ranOut = 1;
}
