// target = FACTOR * source + addend, one word a thread.
extern static const uint FACTOR;

struct Arguments
{
    uint* source;
    uint count;
    uint* target;
    uint addend;
};
[vk::push_constant] Arguments arguments;

[numthreads(128, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x < arguments.count)
        arguments.target[id.x] = FACTOR * arguments.source[id.x] + arguments.addend;
}
