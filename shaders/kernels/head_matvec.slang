// Each head of a few tokens through a small matrix of its own, in floats. There is so little to do that the time is
// that of one trip to memory, so there are many workgroups, and each asks for all its weights before anything else.
//
// A workgroup has some rows of one head's matrix, for one token. Each *team* of TEAM threads takes a pair of rows: a
// thread multiplies every TEAM-th group of both, and the team adds up.
import common.activations;
import common.batch;
import common.epilogues;
import common.reduce;
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern struct Epilogue : IEpilogue;
extern static const uint HEADS;
/// Of each matrix; an even number.
extern static const uint ROWS;
extern static const uint TEAM;

struct Arguments
{
    Batch* batch;
    /// A row for each head of each token.
    Input input;
    /// The heads' matrices, one after the other.
    uint* weights;
    Epilogue epilogue;
};
[vk::push_constant] Arguments arguments;

/// The input, as [quad][group].
groupshared float4 quads[QUADS * GROUPS];
groupshared float2 partialSums[THREADS];

/// One group of both rows.
struct Slice
{
    Weights even;
    Weights odd;

    __init(uint* rows, uint group)
    {
        even = Weights.load(rows, COLUMNS, min(group, GROUPS - 1));
        odd = Weights.load(rows + Weights.rowWords(COLUMNS), COLUMNS, min(group, GROUPS - 1));
    }

    float2 multiply(uint group)
    {
        Weights.Unpacked unpacked[2] = { even.unpack(), odd.unpack() };
        var sums = float2(0);
        [ForceUnroll]
        for (uint i = 0; i < 2 * QUADS; i++)
            sums[i % 2] += dot(unpacked[i % 2].floats(i / 2), quads[i / 2 * GROUPS + group]);
        return sums;
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let head = workgroup.y % HEADS;
    let token = workgroup.y / HEADS;
    let row = 2 * (workgroup.x * (THREADS / TEAM) + thread / TEAM);
    let rows = arguments.weights + (head * ROWS + min(row, ROWS - 2)) * Weights.rowWords(COLUMNS);
    let tokens = arguments.batch->count;
    var slice = Slice(rows, thread % TEAM);

    float squares = 0;
    for (uint octet = thread; octet < OCTETS; octet += THREADS)
    {
        let values = arguments.input.load(workgroup.y, octet).weighted(squares);
        quads[octet % 4 * 2 * GROUPS + octet / 4] = values.low;
        quads[(octet % 4 * 2 + 1) * GROUPS + octet / 4] = values.high;
    }
    GroupMemoryBarrierWithGroupSync();

    var sums = float2(0);
    [loop]
    for (uint group = thread % TEAM; group < GROUPS; group += TEAM)
    {
        sums += slice.multiply(group);
        if (GROUPS <= TEAM)
            break;
        slice = Slice(rows, group + TEAM);
    }
    sums = reduce<Sum, 1, TEAM>(sums, thread, partialSums);
    let output = head * ROWS + row;
    if (thread % TEAM == 0 && row < ROWS && token < tokens)
        arguments.epilogue.finish(token, output, sums, arguments.epilogue.fetch(token, output));
}
