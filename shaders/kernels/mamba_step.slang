// Mamba-2 for decoding sequences, a token at a time: the convolution, the recurrence and the gate in one dispatch.
// A workgroup has a strip of one head of one sequence, and convolves its group's b and c for itself.
import common.counters;
import common.mamba;
import common.reduce;
import common.subgroup;

extern struct Dependency : IDependency = Barriers;

struct Arguments
{
    Dependency dependency;
    Mamba layer;
    float* output;
};
[vk::push_constant] Arguments arguments;

static const uint X_AT = 2 * PADDED;
static const uint STEP_AT = X_AT + STRIP;
static const uint SHARE = (STEP_AT + THREADS) / THREADS;

/// b, c, the strip's x, and dt.
groupshared float values[STEP_AT + 1];
groupshared uint takenTokens;
groupshared float2 partialSums[THREADS];

float4 quadAt(uint at) { return { values[at], values[at + 1], values[at + 2], values[at + 3] }; }
float2 pairAt(uint at) { return { values[at], values[at + 1] }; }

/// The convolutions of a thread's share of the `values`.
struct Share
{
    uint head;
    uint strip;
    uint thread;
    Window windows[SHARE];

    __init(uint place, Inputs<Projections> inputs, uint head, uint strip, uint thread)
    {
        this.head = head;
        this.strip = strip;
        this.thread = thread;
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
        {
            let value = i * THREADS + thread;
            let channel = value < X_AT ? groupChannel(head / (HEADS / GROUPS), value)
                : value < STEP_AT ? pairInput(head, strip, (value - X_AT) / 2) + value % 2 : stepChannel(head);
            windows[i] = Window.before(place, channel, inputs, arguments.layer.weights);
        }
    }

    /// Fills the `values` with those of the next token, which is at `place`.
    [mutating]
    void convolve(uint place, Inputs<Projections> inputs)
    {
        float projected[SHARE];
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            projected[i] = inputs.at(place, windows[i].channel);
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
        {
            let value = i * THREADS + thread;
            let convolved = windows[i].push(projected[i]);
            if (value <= STEP_AT)
                values[value] = value == STEP_AT ? softplus(convolved) : value < X_AT && isPadding(value) ? 0 : silu(convolved);
        }
    }

    /// Of the workgroups that share a channel, the first keeps its inputs.
    void keep(float* ring, uint place, bool whole)
    {
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
        {
            let value = i * THREADS + thread;
            let owns = value < X_AT ? strip == 0 && head % (HEADS / GROUPS) == 0 && !isPadding(value)
                : value < STEP_AT ? pairExists(strip, (value - X_AT) / 2) : strip == 0 && value == STEP_AT;
            if (owns)
                windows[i].keep(ring, place, whole);
        }
    }
}

/// Has S take in the token whose `values` are there.
void takeIn(inout Matrix matrix, float rate, uint pair, uint lane)
{
    matrix.decay(exp(rate * values[STEP_AT]));
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        matrix.add(quad, pairAt(X_AT + 2 * pair) * values[STEP_AT], quadAt(4 * (quad * LANES + lane)));
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let strip = workgroup.x;
    let head = workgroup.y;
    let lane = thread % LANES;
    let pair = thread / LANES;
    let input = pairInput(head, strip, pair);
    let rate = layer.rate(head);
    let skip = layer.skip(head);
    float* state;
    let chunk = layer.sequences.decoding(workgroup.z, state);
    if (chunk.rows == 0)
        return arguments.dependency.signal(thread);

    // The first token's values are found at once, on the guess that no earlier one waits.
    let inputs = layer.inputs(chunk, state);
    let kept = layer.taken(chunk, state, head, strip);
    var matrix = Matrix(layer.matrix(state, input, lane), chunk.start == 0);
    arguments.dependency.wait(thread);
    var gates = layer.projections.gates(chunk.firstRow, input);
    var share = Share(chunk.start, inputs, head, strip, thread);
    share.convolve(chunk.start, inputs);
    if (thread == 0)  // which alone overwrites it later
        takenTokens = kept;
    GroupMemoryBarrierWithGroupSync();
    let taken = takenTokens;
    [branch]
    if (taken < chunk.start)
    {
        share = Share(taken, inputs, head, strip, thread);
        [loop]
        for (uint place = taken; place <= chunk.start; place++)
        {
            GroupMemoryBarrierWithGroupSync();
            share.convolve(place, inputs);
            GroupMemoryBarrierWithGroupSync();
            if (place < chunk.start)
                takeIn(matrix, rate, pair, lane);
        }
    }

    for (uint t = 0; t < (DRAFTS ? chunk.rows : 1); t++)
    {
        let row = chunk.firstRow + t;
        let target = t == 0 ? state : layer.sequences.states[row];
        if (t > 0)
        {
            gates = layer.projections.gates(row, input);
            GroupMemoryBarrierWithGroupSync();
            share.convolve(chunk.start + t, inputs);
            GroupMemoryBarrierWithGroupSync();
        }
        takeIn(matrix, rate, pair, lane);
        var sums = float2(0);
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
            sums = matrix.recall(quad, quadAt(PADDED + 4 * (quad * LANES + lane)), sums);
        sums = reduce<Sum, 1, LANES>(sums, thread, partialSums);
        if (lane == 0 && pairExists(strip, pair))
            writeGated(arguments.output, row, input, sums + skip * pairAt(X_AT + 2 * pair), gates);

        if (pairExists(strip, pair))
            matrix.store(layer.matrix(target, input, lane));
        share.keep(layer.ring(target), chunk.start + t, t > 0);
        if (thread == 0)
            *layer.takenAt(target, head, strip) = chunk.start + t + 1;
    }
    arguments.dependency.signal(thread);
}
