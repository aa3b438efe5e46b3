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

/// The rows of one chunk of a prompt.
struct Piece
{
    Chunk prompt;
    uint number;

    uint row(uint t) { return prompt.firstRow + number * LANES + t; }
    bool has(uint t) { return number * LANES + t < prompt.rows; }

    [ForceInline]
    void convolve(uint channel, out float outputs[LANES])
    {
        let layer = arguments.layer;
        let ring = layer.sequences.states[prompt.sequence] + layer.ringAt;
        convolveTile<LANES>(outputs, number, prompt, channel, layer.projections, layer.weights, ring);
        [ForceUnroll]
        for (uint t = 0; t < LANES; t++)
            outputs[t] = silu(outputs[t]);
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
            piece.convolve(groupChannel(group, value), outputs);
        [ForceUnroll]
        for (uint t = 0; t < LANES; t++)
        {
            tile[thread / SPAN][thread % SPAN][t] = outputs[t];
            if (within < PADDED && piece.has(t))
                arguments.prepared.group(piece.row(t), group)[value] = outputs[t];
        }
        GroupMemoryBarrierWithGroupSync();
        for (uint i = 0; i < min(SPAN, STATE); i++)
            overlap = fma(tile[0][i][thread / LANES], tile[1][i][thread % LANES], overlap);
        GroupMemoryBarrierWithGroupSync();
    }
    if (piece.has(thread / LANES))
        arguments.prepared.overlaps(piece.row(thread / LANES), group)[thread % LANES] = overlap;
}

void prepareInput(Piece piece, uint channel)
{
    float outputs[LANES];
    piece.convolve(channel, outputs);
    [ForceUnroll]
    for (uint t = 0; t < LANES; t++)
    {
        if (piece.has(t))
            arguments.prepared.inputs(piece.row(t))[channel] = outputs[t];
    }
}

void prepareSteps(Piece piece, uint head)
{
    let own = arguments.layer.head(head);
    float steps[LANES];
    [ForceUnroll]
    for (uint t = 0; t < LANES; t++)
        steps[t] = own.step(arguments.layer.projections.step(piece.row(piece.has(t) ? t : 0), head));
    float decay = 0;
    [ForceUnroll]
    for (uint t = 0; t < LANES; t++)
    {
        decay = fma(own.rate, steps[t], decay);
        if (piece.has(t))
            store2(arguments.prepared.step(piece.row(t), head), float2(steps[t], decay));
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    var number = workgroup.y;
    let prompt = arguments.layer.sequences.promptOf(number, LANES);
    if (prompt.rows == 0)
        return;
    let piece = Piece(prompt, number);
    let column = (workgroup.x - GROUPS) * THREADS + thread;
    if (workgroup.x < GROUPS)
        prepareGroup(piece, workgroup.x, thread);
    else if (column < INNER)
        prepareInput(piece, column);
    else if (column < INNER + HEADS)
        prepareSteps(piece, column - INNER);
}
