// Takes from the expert cache the slots whose memory this step needs, and gives back the rest. A thread for each slot.
import common.slots;
import common.subgroup;

struct Arguments
{
    Slot* slots;
    uint count;
    /// The position up to which the step uses the scratch memory.
    uint extent;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x >= arguments.count)
        return;
    if (arguments.slots[id.x].position < arguments.extent)
        arguments.slots[id.x].expert = LENT;
    else if (arguments.slots[id.x].expert == LENT)
        arguments.slots[id.x].expert = EMPTY;
}
