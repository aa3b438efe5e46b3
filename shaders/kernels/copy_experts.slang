// Copies one matrix of each expert that `assign_slots` has listed, from host memory to the device.
//
// The workgroups take the pieces of the matrices in turn. Neighbouring threads read neighbouring 16 bytes, so the bus
// carries whole lines, and a thread asks for all of its share of a piece before it waits for any.
import common.slots;
import common.subgroup;
import common.words;

/// The size of a matrix, in 16 bytes.
extern static const uint QUADS;
/// The loads that a thread has on their way at once.
extern static const uint DEPTH;
/// The work can be divided among several dispatches, in units of this fraction of it.
extern static const uint SHARES;

struct Arguments
{
    Move* moves;
    uint** homes;
    uint** table;
    Slot* slots;
    uint firstShare;
    uint endShare;
    uint workgroups;
    /// Whether the experts are whole after this dispatch, so that later steps may find them in their slots.
    uint completes;
};
[vk::push_constant] Arguments arguments;

static const uint PIECES = (QUADS + THREADS * DEPTH - 1) / (THREADS * DEPTH);

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint thread: SV_GroupIndex)
{
    let count = arguments.moves[0].expert;
    let share = divideUp(count * PIECES, SHARES);
    let end = min(share * arguments.endShare, count * PIECES);
    [loop]
    for (uint piece = share * arguments.firstShare + workgroup.x; piece < end; piece += arguments.workgroups)
    {
        let expert = arguments.moves[1 + piece / PIECES].expert;
        let source = arguments.homes[expert];
        let target = arguments.table[expert];
        let first = piece % PIECES * THREADS * DEPTH + thread;
        uint4 quads[DEPTH];
        [ForceUnroll]
        for (uint i = 0; i < DEPTH; i++)
            quads[i] = load4(source + 4 * min(first + i * THREADS, QUADS - 1));
        [ForceUnroll]
        for (uint i = 0; i < DEPTH; i++)
            if (first + i * THREADS < QUADS)
                store4(target + 4 * (first + i * THREADS), quads[i]);
    }

    if (arguments.completes == 0 || workgroup.x + 1 < arguments.workgroups)
        return;
    for (uint index = thread; index < count; index += THREADS)
    {
        let move = arguments.moves[1 + index];
        if (move.slot != NO_SLOT)
            arguments.slots[move.slot].expert = move.expert;
    }
}
