// Chooses the BUDGET blocks with the highest scores for each row of sparse attention. A workgroup for each row.
//
// Scores aren't negative, so their bits are in the same order as they are. A radix select finds the lowest score that is
// chosen, a digit at a time, with a thread for each value of a digit. Of equal scores, the earliest blocks win.
import common.batch;
import common.sparse;
import common.subgroup;
import common.words;

/// The bits of a digit: THREADS is 2 to this power.
extern static const uint BITS;
/// Whether the batch's prompts are read in tiles, and so need no lists.
extern static const bool PROMPTS;

struct Arguments
{
    Batch* batch;
    uint* rows;
    /// [row][block]
    uint* scores;
    SelectedBlocks selected;
    /// A multiple of 32.
    uint stride;
};
[vk::push_constant] Arguments arguments;

static const uint RUN = 16;

groupshared uint histogram[THREADS];
groupshared uint terms[THREADS];
groupshared uint runs[THREADS / RUN];
groupshared uint2 found;

/// The sum of the values of all threads before this one, and the sum of all.
uint2 scan(uint value, uint thread)
{
    terms[thread] = value;
    GroupMemoryBarrierWithGroupSync();
    var sums = uint2(0);
    [ForceUnroll]
    for (uint i = 0; i < RUN; i++)
        sums.x += i < thread % RUN ? terms[thread / RUN * RUN + i] : 0;
    if (thread % RUN == RUN - 1)
        runs[thread / RUN] = sums.x + value;
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll]
    for (uint i = 0; i < THREADS / RUN; i++)
        sums += uint2(i < thread / RUN ? runs[i] : 0, runs[i]);
    return sums;
}

/// The lowest score that is chosen, and how many of the blocks with just that score are.
uint2 threshold(uint* scores, uint blocks, uint thread)
{
    var known = uint2(0, BUDGET);
    [loop]
    for (uint digit = 0; digit < divideUp(31, BITS); digit++)
    {
        let unknown = 31 - digit * BITS;
        let shift = max(unknown, BITS) - BITS;
        histogram[thread] = 0;
        GroupMemoryBarrierWithGroupSync();
        for (uint first = 4 * thread; first < blocks; first += 4 * THREADS)
        {
            let loaded = load4(scores + first);
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
            {
                if (first + i < blocks && (loaded[i] ^ known.x) >> unknown == 0)
                    InterlockedAdd(histogram[~(loaded[i] >> shift) % THREADS], 1);  // the highest come first
            }
        }
        GroupMemoryBarrierWithGroupSync();
        let mine = histogram[thread];
        let higher = scan(mine, thread).x;
        if (higher < known.y && known.y <= higher + mine)
            found = uint2(known.x | ~thread % THREADS << shift, known.y - higher);
        GroupMemoryBarrierWithGroupSync();
        known = found;
    }
    return known;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let number = workgroup.x;
    let batch = arguments.batch;
    let selected = arguments.selected;
    let row = loadRow(arguments.rows, number);
    if (row.sequence == NO_SEQUENCE)
        return;
    let blocks = wholeBlocks(row.place);
    let lists = !PROMPTS || number < batch.decodes;
    if (lists && thread == 0)
        *selected.entry(batch, number, min(blocks, BUDGET)) = blocks;
    if (!selects(row.place))
    {
        for (uint word = thread; word <= blocks / 32; word += THREADS)
            *selected.maskWord(batch, number, word) = ~0u;
        for (uint block = thread; lists && block < blocks; block += THREADS)
            *selected.entry(batch, number, block) = block;
        return;
    }

    let scores = arguments.scores + number * arguments.stride;
    let least = threshold(scores, blocks, thread);
    var passed = uint2(0);  // blocks above the threshold, and at it
    for (uint firstWord = 0; firstWord <= blocks / 32; firstWord += THREADS)
    {
        let word = firstWord + thread;
        var bits = uint2(0);
        [ForceUnroll]
        for (uint quad = 0; quad < 8; quad++)
        {
            let loaded = load4(scores + 32 * min(word, blocks / 32) + 4 * quad);
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
                bits |= uint2(bool2(loaded[i] > least.x, loaded[i] == least.x)) << 4 * quad + i;
        }
        bits &= word < blocks / 32 ? ~0u : word == blocks / 32 ? (1u << blocks % 32) - 1 : 0;
        let counts = scan(countbits(bits.x) | countbits(bits.y) << 16, thread);
        let before = passed + uint2(counts.x & 0xffff, counts.x >> 16);
        passed += uint2(counts.y & 0xffff, counts.y >> 16);

        var chosen = bits.x;
        for (uint tie = before.y; tie < least.y && bits.y != 0; tie++)
        {
            chosen |= 1u << firstbitlow(bits.y);
            bits.y &= bits.y - 1;
        }
        if (word <= blocks / 32)
            *selected.maskWord(batch, number, word) = chosen | (word == blocks / 32 ? 1u << blocks % 32 : 0);
        for (uint entry = before.x + min(before.y, least.y); lists && chosen != 0; entry++)
        {
            *selected.entry(batch, number, entry) = 32 * word + firstbitlow(chosen);
            chosen &= chosen - 1;
        }
    }
}
