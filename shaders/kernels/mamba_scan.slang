// Mamba-2 for prompts, in its chunked form (SSD, section 6 of https://arxiv.org/abs/2405.21060). A workgroup has a strip
// of one head of one prompt. With decay(s, t) for all that happens after token s up to token t, a chunk does
//     output[t] = decay(start, t) S c[t] + the sum over s <= t of (c[t] . b[s]) decay(s, t) dt[s] x[s] + skip * x[t]
//     S = decay(start, end) S + the sum over s of decay(s, end) dt[s] x[s] b[s]^T.
// These are three products of matrices, in which no token waits for another. Only S passes from chunk to chunk.
//
// A thread has two roles. To move data it is at a `token` and a `column` of the workgroup's square, which coalesces its
// accesses. To multiply it is a `lane` of a `pair` of rows of S: it sums over its own part of them for every token, and the
// lanes then trade sums until each has the whole of one token's.
import common.mamba;
import common.reduce;
import common.subgroup;

/// Whether b and c take turns in one tile, since shared memory has no room for both.
extern static const bool ONE_TILE;

struct Arguments
{
    Mamba layer;
    Prepared prepared;
    float* output;
};
[vk::push_constant] Arguments arguments;

/// Whether the next chunk is loaded during the work on this one. Intel's GPUs, with small subgroups, lack the registers.
static const bool AHEAD = SUBGROUP_SIZE >= 32 || SUBGROUP_SIZE == 1;
static const uint TILE = LANES * QUADS * LANES;
static const uint B_AT = ONE_TILE ? 0 : TILE;
/// Two more than a token has, which spreads the lanes over the banks.
static const uint PITCH = LANES + 2;

/// [c, b][token][quad][lane]
groupshared float4 tiles[B_AT + TILE];
/// [token][pair]: x, and what the token adds to S at the chunk's end for each unit of b.
groupshared float4 inputs[THREADS];
/// [s][t]: what output[t] gets of x[s].
groupshared float mixing[THREADS];
/// [t]: decay(start, t).
groupshared float fading[LANES];
groupshared float2 results[LANES * PITCH];
groupshared float2 traded[THREADS];

/// A thread's share of a chunk, on its way from memory.
struct Share
{
    float4 b[QUADS];
    float4 c[QUADS];
    float2 x;
    float overlap;
    /// dt, and log decay(start, ...) of the thread's token, its column and the end.
    float step;
    float3 decays;

    __init(uint chunk, uint head, uint input, uint token, uint column)
    {
        let prepared = arguments.prepared;
        let row = chunk * LANES + token;
        let group = head / (HEADS / GROUPS);
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
        {
            b[quad] = load4(prepared.group(row, group) + 4 * (quad * LANES + column));
            c[quad] = load4(prepared.group(row, group) + PADDED + 4 * (quad * LANES + column));
        }
        x = load2(prepared.inputs(row) + input);
        overlap = prepared.overlaps(row, group)[column];
        let own = load2(prepared.step(row, head));
        step = own.x;
        decays = float3(own.y, prepared.step(chunk * LANES + column, head)[1], prepared.step(chunk * LANES + LANES - 1, head)[1]);
    }

    void publish(float skip, uint token, uint column)
    {
        inputs[token * LANES + column] = float4(x, x * (step * exp(decays.z - decays.x)));
        mixing[token * LANES + column] = column < token ? 0 : overlap * exp(decays.y - decays.x) * step + (column == token ? skip : 0);
        if (token == 0)
            fading[column] = exp(decays.y);
    }
}

void fill(uint at, float4 quads[QUADS], uint token, uint column)
{
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
        tiles[at + (token * QUADS + quad) * LANES + column] = quads[quad];
}

/// Of two threads that are SPAN / 2 apart, the first gets the total of their `low` sums, and the second that of their `high`.
[ForceInline]
float2 trade<let SPAN : uint>(float2 low, float2 high, uint thread)
{
    let upper = (thread & SPAN / 2) != 0;
    return (upper ? high : low) + exchange<SPAN>(upper ? low : high, SPAN / 2, thread, traded);
}

/// S c[lane], for the thread's pair. Sums are traded as soon as they are there, so that few are in registers.
[ForceInline]
float2 recall(Matrix matrix, uint lane, uint thread)
{
    float2 sums[LANES];
    [ForceUnroll]
    for (int t = LANES - 1; t >= 0; t--)
    {
        sums[t] = 0;
        [ForceUnroll]
        for (uint quad = 0; quad < QUADS; quad++)
            sums[t] = matrix.recall(quad, tiles[(t * QUADS + quad) * LANES + lane], sums[t]);
        if (t % 2 == 0)
            sums[t] = trade<4>(sums[t], sums[t | 1], thread);
        if (t % 4 == 0)
            sums[t] = trade<8>(sums[t], sums[t | 2], thread);
        if (t % 8 == 0)
            sums[t] = trade<16>(sums[t], sums[t | 4], thread);
    }
    return trade<32>(sums[0], sums[8], thread);
}

/// Puts the prompt's last inputs in its ring, which `mamba_prepare` no longer reads. All its workgroups share the work.
void keepInputs(Inputs<Projections> prompt, uint workgroup, uint thread)
{
    for (uint item = workgroup * THREADS + thread; item < min(prompt.chunk.rows, SLOTS) * CHANNELS; item += HEADS * STRIPS * THREADS)
    {
        let place = prompt.chunk.end() - 1 - item / CHANNELS;
        slot(prompt.ring, place)[item % CHANNELS] = prompt.at(place, item % CHANNELS);
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let strip = workgroup.x;
    let head = workgroup.y;
    let token = thread / LANES;
    let column = thread % LANES;
    let moved = pairInput(head, strip, column);
    // Neighbouring threads are one lane of two pairs, since NVIDIA's GPUs serve their equal loads of a quad as one.
    let lane = thread / 2 % LANES;
    let pair = thread / (2 * LANES) * 2 + thread % 2;
    let skip = layer.skip(head);
    let prompt = layer.sequences.prompt(workgroup.z);
    if (prompt.rows == 0)
        return;
    let state = layer.sequences.states[prompt.sequence];
    let kept = layer.matrix(state, pairInput(head, strip, pair), lane);
    let firstChunk = layer.sequences.tilesBefore(workgroup.z, chunking());
    let lastChunk = firstChunk + chunking().count(prompt) - 1;
    var share = Share(firstChunk, head, moved, token, column);
    var matrix = Matrix(kept, prompt.start == 0);

    [loop]
    for (uint chunk = firstChunk; chunk <= lastChunk; chunk++)
    {
        let current = AHEAD ? share : Share(chunk, head, moved, token, column);
        current.publish(skip, token, column);
        fill(0, current.c, token, column);
        if (!ONE_TILE)
            fill(B_AT, current.b, token, column);
        if (AHEAD)
            share = Share(min(chunk + 1, lastChunk), head, moved, token, column);
        GroupMemoryBarrierWithGroupSync();

        var result = recall(matrix, lane, thread) * fading[lane];
        if (ONE_TILE)
        {
            GroupMemoryBarrierWithGroupSync();
            fill(B_AT, current.b, token, column);
            GroupMemoryBarrierWithGroupSync();
        }
        let first = chunking().place(prompt, chunk - firstChunk);
        let place = clamp(first + token, prompt.start, prompt.end() - 1);
        let gates = layer.projections.gates(prompt.rowOf(place), moved);
        if (first + LANES > prompt.end() && pairExists(strip, pair))
            matrix.store(kept);  // before it takes in an unfinished chunk
        matrix.decay(fading[LANES - 1]);
        [ForceUnroll]
        for (uint s = 0; s < LANES; s++)
        {
            let input = inputs[s * LANES + pair];
            result = fma(input.xy, mixing[s * LANES + lane], result);
            [ForceUnroll]
            for (uint quad = 0; quad < QUADS; quad++)
                matrix.add(quad, input.zw, tiles[B_AT + (s * QUADS + quad) * LANES + lane]);
        }
        results[lane * PITCH + pair] = result;
        GroupMemoryBarrierWithGroupSync();
        if (place == first + token && pairExists(strip, column))
            writeGated(arguments.output, prompt.rowOf(place), moved, results[token * PITCH + column], gates);
    }
    if (prompt.end() % LANES == 0 && pairExists(strip, pair))
        matrix.store(kept);
    if (thread == 0)
        *layer.takenAt(state, head, strip) = max(layer.taken(prompt, state, head, strip), prompt.end() / LANES * LANES);
    keepInputs(layer.inputs(prompt, state), head * STRIPS + strip, thread);
}
