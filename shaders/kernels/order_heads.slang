// Writes the places that sort a batch's heads for staging: all tokens' first heads, then from `spacing` on their second.
import common.subgroup;

extern static const uint HEADS;

struct Arguments
{
    uint* places;
    uint tokens;
    uint spacing;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let item = workgroup.x * THREADS + localIndex;
    if (item < arguments.tokens * HEADS)
        arguments.places[item] = item % HEADS * arguments.spacing + item / HEADS;
}
