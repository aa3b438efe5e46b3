// Decides where a layer's matmuls will find each expert that the batch needs, and lists those to copy. One workgroup.
//
// A missing expert takes the slot of the coldest one that the batch doesn't need. An expert's heat counts the steps that
// have used it, and fades, so recent ones count for most (LRFU, https://doi.org/10.1109/TC.2001.970573). When the slots
// run out, the experts with the fewest tokens go to a staging area, and when that runs out they are read from the host.
//
// Nothing is sorted: a thread counts how many slots are colder than its own, or how many misses come before its own.
import common.batch;
import common.routing;
import common.slots;
import common.subgroup;
import common.words;

extern static const uint EXPERTS;
extern static const uint USED;
/// An expert's matrices, and the words from the start of a slot to the second and to the third.
extern static const uint MATRICES;
extern static const uint SECOND;
extern static const uint THIRD;
/// Whether every expert is needed, whatever the router will choose.
extern static const bool STREAMS;
/// Whether this is the last layer, which shows the host the counts of all.
extern static const bool REPORTS;
/// What a step leaves of an expert's heat.
extern static const float FADING;

struct Arguments
{
    Batch* batch;
    /// Its choices have been made, unless this kernel is given the constants to route a lone token with.
    Router router;
    Slot* slots;
    float* heat;
    /// For each matrix, each expert's address on the host, and the address that this step will read it at.
    uint** homes;
    uint** table;
    /// The number of moves, in place of a first one, and then the moves.
    Move* moves;
    /// For each layer, its hits and its misses, of 64 bits each. `report` is a copy in host memory.
    uint* counts;
    uint* report;
    uint** staging;
    uint stagingCount;
    uint slotCount;
    uint layer;
};
[vk::push_constant] Arguments arguments;

static const float TAKEN = 1e30;

groupshared Atomic<uint> tallies[EXPERTS];
groupshared Atomic<uint> hits, misses, available;
groupshared uint slotOf[EXPERTS];
/// For each expert, its tokens if it is missing, and otherwise 0.
groupshared uint demands[EXPERTS];
groupshared float slotHeat[EXPERTS];
groupshared uint coldest[EXPERTS];

void tallyChoices(uint thread)
{
    if (STREAMS)
        return;
    if (ROUTED_AMONG > 0)
    {
        arguments.router.choose(thread);
        arguments.router.weigh(true, thread);
    }
    let choices = ROUTED_AMONG > 0 ? USED : arguments.batch->count * USED;
    for (uint choice = thread; choice < choices; choice += THREADS)
        tallies[chosenExpert(arguments.router.chosen, choice)].add(1);
}

void rankSlots(uint thread)
{
    for (uint slot = thread; slot < arguments.slotCount; slot += THREADS)
    {
        let own = slotHeat[slot];
        if (own == TAKEN)
            continue;
        uint rank = 0;
        for (uint other = 0; other < arguments.slotCount; other++)
            rank += uint(other < slot ? slotHeat[other] <= own : slotHeat[other] < own);
        coldest[rank] = slot;
        available.add(1);
    }
}

/// Finds room for a missing expert. Returns false if there is none.
bool place(uint expert, out uint* memory)
{
    let own = demands[expert];
    uint rank = 0;
    for (uint other = 0; other < EXPERTS; other++)
        rank += uint(other < expert ? demands[other] >= own : demands[other] > own);
    memory = arguments.homes[expert];
    let slots = available.load();
    if (rank >= slots + arguments.stagingCount)
        return false;
    let slot = rank < slots ? coldest[rank] : NO_SLOT;
    arguments.moves[1 + rank] = Move(expert, slot);
    if (slot == NO_SLOT)
        memory = arguments.staging[rank - slots];
    else
    {
        memory = arguments.slots[slot].memory;
        arguments.slots[slot].expert = EMPTY;  // until it has been filled, since a step may be given up before that
    }
    return true;
}

uint2 add64(uint2 total, uint more) { return { total.x + more, total.y + uint(total.x + more < more) }; }

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let before = load4(arguments.counts + 4 * arguments.layer);
    for (uint expert = thread; expert < EXPERTS; expert += THREADS)
    {
        tallies[expert].store(uint(STREAMS));
        slotOf[expert] = NO_SLOT;
    }
    if (thread == 0)
    {
        hits.store(0);
        misses.store(0);
        available.store(0);
    }
    GroupMemoryBarrierWithGroupSync();
    for (uint slot = thread; slot < arguments.slotCount; slot += THREADS)
    {
        let expert = arguments.slots[slot].expert;
        slotHeat[slot] = expert == LENT ? TAKEN : expert == EMPTY ? -1 : arguments.heat[min(expert, EXPERTS - 1)];
        if (expert < EXPERTS)
            slotOf[expert] = slot;
    }
    tallyChoices(thread);
    AllMemoryBarrierWithGroupSync();  // `heat` and `slots` have been read, and are written from here on

    for (uint expert = thread; expert < EXPERTS; expert += THREADS)
    {
        let tokens = tallies[expert].load();
        let slot = slotOf[expert];
        demands[expert] = slot == NO_SLOT ? tokens : 0;
        if (tokens > 0 && slot == NO_SLOT)
            misses.add(1);
        else if (tokens > 0)
        {
            hits.add(1);
            slotHeat[slot] = TAKEN;
        }
        if (!STREAMS)
            arguments.heat[expert] = arguments.heat[expert] * FADING + float(tokens > 0);
    }
    GroupMemoryBarrierWithGroupSync();
    if (misses.load() > 0)
        rankSlots(thread);
    GroupMemoryBarrierWithGroupSync();

    for (uint expert = thread; expert < EXPERTS; expert += THREADS)
    {
        uint* memory = arguments.homes[expert];
        var onDevice = slotOf[expert] != NO_SLOT && tallies[expert].load() > 0;
        if (onDevice)
            memory = arguments.slots[slotOf[expert]].memory;
        else if (demands[expert] > 0)
            onDevice = place(expert, memory);
        [ForceUnroll]
        for (uint matrix = 0; matrix < MATRICES; matrix++)
        {
            let entry = matrix * EXPERTS + expert;
            if (onDevice)
                arguments.table[entry] = memory + (matrix == 0 ? 0 : matrix == 1 ? SECOND : THIRD);
            else
                arguments.table[entry] = arguments.homes[entry];
        }
    }

    let after = uint4(add64(before.xy, hits.load()), add64(before.zw, misses.load()));
    if (thread == 0)
    {
        arguments.moves[0].expert = min(misses.load(), available.load() + arguments.stagingCount);
        store4(arguments.counts + 4 * arguments.layer, after);
    }
    for (uint layer = thread; REPORTS && layer <= arguments.layer; layer += THREADS)
    {
        if (layer < arguments.layer)
            store4(arguments.report + 4 * layer, load4(arguments.counts + 4 * layer));
        else
            store4(arguments.report + 4 * layer, after);
    }
}
