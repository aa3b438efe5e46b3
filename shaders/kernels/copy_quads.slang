// Copies a buffer, which may be the host's. Each thread takes 16 bytes at a time, and the grid strides over the rest.
import common.subgroup;
import common.words;

struct Arguments
{
    uint* source;
    uint* target;
    uint quads;
    uint threads;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    for (uint quad = id.x; quad < arguments.quads; quad += arguments.threads)
        store4(arguments.target + 4 * quad, load4(arguments.source + 4 * quad));
}
