// The part of Mamba-2's work on prompts that needs no state, for all chunks at once. See `Prepared`.
//
// For each chunk, a workgroup for each group convolves its b and c, and multiplies them by each other. In the further
// workgroups, a thread convolves one channel of x, or adds up one head's decays.
import common.mamba;
import common.subgroup;

struct Arguments
{
    Mamba layer;
    Prepared prepared;
};
[vk::push_constant] Arguments arguments;

/// Values of b, and as many of c, that are in shared memory at a time.
static const uint SPAN = THREADS / 2;

/// [b, c][value][token]. The spare column spreads a thread's stores over the banks.
groupshared float tile[2][SPAN][LANES + 1];

/// One chunk of a prompt.
struct Piece
{
    Inputs<Projections> inputs;
    uint place;
    uint taken;
    uint firstRow;

    uint row(uint t) { return firstRow + t; }

    /// Gives dt for a head's channel, and otherwise a SiLU.
    [ForceInline]
    void convolve(uint channel, bool isStep, out float outputs[LANES])
    {
        convolveTile<LANES>(outputs, place, channel, inputs, arguments.layer.weights);
        [ForceUnroll]
        for (uint t = 0; t < LANES; t++)
            outputs[t] = place + t < taken || place + t >= inputs.chunk.end() ? 0 : isStep ? softplus(outputs[t]) : silu(outputs[t]);
    }
}

[ForceInline]
void prepareGroup(Piece piece, uint group, uint thread)
{
    float overlap = 0;
    for (uint first = 0; first < PADDED; first += SPAN)
    {
        let within = first + thread % SPAN;
        let value = thread / SPAN * PADDED + within;
        float outputs[LANES] = {};
        if (within < STATE)
            piece.convolve(groupChannel(group, value), false, outputs);
        [ForceUnroll]
        for (uint t = 0; t < LANES; t++)
        {
            tile[thread / SPAN][thread % SPAN][t] = outputs[t];
            if (within < PADDED)
                arguments.prepared.group(piece.row(t), group)[value] = outputs[t];
        }
        GroupMemoryBarrierWithGroupSync();
        for (uint i = 0; i < min(SPAN, STATE); i++)
            overlap = fma(tile[0][i][thread / LANES], tile[1][i][thread % LANES], overlap);
        GroupMemoryBarrierWithGroupSync();
    }
    arguments.prepared.overlaps(piece.row(thread / LANES), group)[thread % LANES] = overlap;
}

void prepareInput(Piece piece, uint channel)
{
    float outputs[LANES];
    piece.convolve(channel, false, outputs);
    [ForceUnroll]
    for (uint t = 0; t < LANES; t++)
        arguments.prepared.inputs(piece.row(t))[channel] = outputs[t];
}

void prepareSteps(Piece piece, uint head)
{
    let rate = arguments.layer.rate(head);
    float steps[LANES];
    piece.convolve(stepChannel(head), true, steps);
    float decay = 0;
    [ForceUnroll]
    for (uint t = 0; t < LANES; t++)
    {
        decay = fma(rate, steps[t], decay);
        store2(arguments.prepared.step(piece.row(t), head), float2(steps[t], decay));
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    var number = workgroup.y;
    let prompt = layer.sequences.promptOf(number, chunking());
    if (prompt.rows == 0)
        return;
    let state = layer.sequences.states[prompt.sequence];
    let piece = Piece(layer.inputs(prompt, state), chunking().place(prompt, number), layer.taken(prompt, state, 0, 0), workgroup.y * LANES);
    let column = (workgroup.x - GROUPS) * THREADS + thread;
    if (workgroup.x < GROUPS)
        prepareGroup(piece, workgroup.x, thread);
    else if (column < INNER)
        prepareInput(piece, column);
    else if (column < INNER + HEADS)
        prepareSteps(piece, column - INNER);
}
