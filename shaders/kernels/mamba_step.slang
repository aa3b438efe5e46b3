// Mamba-2 for decoding sequences, a token at a time: the convolution, the recurrence and the gate in one dispatch.
// A workgroup has a strip of one head of one sequence, and convolves its group's b and c for itself.
import common.mamba;
import common.reduce;
import common.subgroup;

struct Arguments
{
    Mamba layer;
    float* output;
};
[vk::push_constant] Arguments arguments;

static const uint VALUES = 2 * PADDED + STRIP;
static const uint SHARE = (VALUES + THREADS - 1) / THREADS;

/// b, c, and the strip's x.
groupshared float values[VALUES];
groupshared float2 partialSums[THREADS];

float4 quadAt(uint at) { return { values[at], values[at + 1], values[at + 2], values[at + 3] }; }

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let strip = workgroup.x;
    let head = workgroup.y;
    let group = head / (HEADS / GROUPS);
    let lane = thread % LANES;
    let pair = thread / LANES;
    let input = pairInput(head, strip, pair);
    let own = layer.head(head);
    float* state;
    let chunk = layer.sequences.decoding(workgroup.z, state);
    if (chunk.rows == 0)
        return;

    uint channels[SHARE];
    Window windows[SHARE];
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let value = min(i * THREADS + thread, VALUES - 1);
        channels[i] = value < 2 * PADDED ? groupChannel(group, value) : pairInput(head, strip, (value - 2 * PADDED) / 2) + value % 2;
        windows[i] = Window.before(0, chunk, channels[i], layer.projections, layer.weights, state + layer.ringAt);
    }
    var matrix = Matrix(layer.matrix(state, input, lane), chunk.start == 0);
    let keepsGroup = strip == 0 && head % (HEADS / GROUPS) == 0;

    for (uint t = 0; t < (DRAFTS ? chunk.rows : 1); t++)
    {
        let row = chunk.firstRow + t;
        let target = t == 0 ? state : layer.sequences.states[row];
        let gates = layer.projections.gates(row, input);
        let projectedStep = layer.projections.step(row, head);
        float projected[SHARE];
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            projected[i] = layer.projections.at(row, channels[i]);
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
        {
            let value = i * THREADS + thread;
            let convolved = silu(windows[i].push(projected[i]));
            let exists = value < 2 * PADDED ? !isPadding(value) : value < VALUES && pairExists(strip, (value - 2 * PADDED) / 2);
            if (value < VALUES)
                values[value] = exists ? convolved : 0;
            if (exists && (keepsGroup || value >= 2 * PADDED))
                windows[i].keep(target + layer.ringAt, chunk.start + t, t > 0);
        }
        GroupMemoryBarrierWithGroupSync();

        let x = float2(values[2 * PADDED + 2 * pair], values[2 * PADDED + 2 * pair + 1]);
        let step = own.step(projectedStep);
        var sums = float2(0);
        matrix.decay(exp(own.rate * step));
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
        {
            matrix.add(quad, x * step, quadAt(4 * (quad * LANES + lane)));
            sums = matrix.recall(quad, quadAt(PADDED + 4 * (quad * LANES + lane)), sums);
        }
        if (pairExists(strip, pair))
            matrix.store(layer.matrix(target, input, lane));
        sums = reduce<Sum, 1, LANES>(sums, thread, partialSums);
        if (lane == 0 && pairExists(strip, pair))
            writeGated(arguments.output, row, input, sums + own.skip * x, gates);
        if (DRAFTS)
            GroupMemoryBarrierWithGroupSync();
    }
}
