// A gated delta net's causal convolution and recurrence (https://arxiv.org/abs/2412.06464). One dispatch serves all of a
// batch's decoding sequences, and another all of its prompts.
//
// A head's state S is a matrix of KEY x VALUE. With q and k of unit length, each token does
//     delta = beta (v - decay S^T k),   output = decay S^T q + (k . q) delta,   S = decay S + k delta^T.
// Tokens must come one after the other, but the columns of S never meet. So each workgroup has a *strip* of them, in
// registers throughout: LANES threads share two columns. Tokens pass through shared memory CHUNK at a time, so that all
// but the recurrence itself is done for them side by side.
import common.batch;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

extern static const uint KEY_HEADS;
extern static const uint VALUE_HEADS;
/// Whether the value heads that share a key head are neighbours.
extern static const bool GROUPED;
extern static const uint KEY;
extern static const uint VALUE;
/// The convolution sees this many tokens.
extern static const uint TAPS;
extern static const uint LANES;
extern static const uint CHUNK;
extern static const bool PROMPTS;
/// Whether sequences have draft tokens, which may be wrong. Each row then leaves a state of its own, and CHUNK is 1.
extern static const bool DRAFTS;

struct Arguments
{
    Batch* batch;
    uint* chunks;
    /// The address of each sequence's recurrent state, or with DRAFTS of each row's.
    float** states;
    /// For each token: queries, keys, values, output gates, then a beta and an alpha for each value head.
    float* projected;
    /// [channel][tap]
    float* taps;
    /// For each value head: the rate of decay, and the bias of alpha.
    float* decays;
    float* output;
    /// Where this layer's matrices are in a state, in words, as [strip][quad of registers][thread].
    uint matricesAt;
    /// The same for the convolution's last inputs, as [strip][tap][channel]. Strips that share keys keep a copy each.
    uint historyAt;
};
[vk::push_constant] Arguments arguments;

static const uint BETAS_AT = 2 * (KEY_HEADS * KEY + VALUE_HEADS * VALUE);
static const uint STRIDE = (BETAS_AT + 2 * VALUE_HEADS + 31) / 32 * 32;

/// Quads of a column that a thread has. Queries, keys and values are padded with zeros to what the threads hold.
static const uint QUADS = (KEY + 4 * LANES - 1) / (4 * LANES);
static const uint KEY_QUADS = QUADS * LANES;
static const uint STRIP = 2 * THREADS / LANES;
static const uint CHANNELS = 8 * KEY_QUADS + STRIP;
static const uint SHARE = (CHANNELS + THREADS - 1) / THREADS;
/// Threads that work on one token of a chunk.
static const uint TEAM = THREADS / CHUNK < 32 ? THREADS / CHUNK : 32;

/// [token][query, key, value]
groupshared float4 chunk[CHUNK * CHANNELS / 4];
/// [token]: decay, beta, and the factors that normalize q and k; then k . q.
groupshared float4 terms[CHUNK];
groupshared float overlaps[CHUNK];
groupshared float4 vectors[THREADS];

/// One of a strip's channels, with its convolution.
struct Channel
{
    uint number;
    /// Where it is in a token's projections; any valid place if it is padding.
    uint column;
    bool exists;
    float taps[TAPS];
    float inputs[TAPS];
    /// The inputs of the next chunk, on their way from memory.
    float coming[CHUNK];

    __init(uint head, uint firstColumn, uint number, float* history, bool fresh)
    {
        let kind = min(number / (4 * KEY_QUADS), 2);
        let dim = number - kind * 4 * KEY_QUADS + (kind < 2 ? 0 : firstColumn);
        this.number = number;
        exists = dim < (kind < 2 ? KEY : VALUE);
        let keyHead = GROUPED ? head / (VALUE_HEADS / KEY_HEADS) : head % KEY_HEADS;
        column = kind * KEY_HEADS * KEY + (kind < 2 ? keyHead * KEY : head * VALUE) + (exists ? dim : 0);
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            taps[i] = arguments.taps[column * TAPS + i];
            let kept = history[i * CHANNELS + min(number, CHANNELS - 1)];
            inputs[i] = fresh ? 0 : kept;
        }
    }

    [mutating]
    void load(uint first, uint last)
    {
        [ForceUnroll]
        for (uint t = 0; t < CHUNK; t++)
            coming[t] = arguments.projected[min(first + t, last) * STRIDE + column];
    }

    /// Fills its places in the chunk, for `count` tokens.
    [mutating]
    void convolve(uint count)
    {
        if (number >= CHANNELS)
            return;
        [ForceUnroll]
        for (uint t = 0; t < CHUNK; t++)
        {
            float sum = 0;
            [ForceUnroll]
            for (uint i = 0; i < TAPS; i++)
            {
                inputs[i] = t >= count ? inputs[i] : i + 1 < TAPS ? inputs[min(i + 1, TAPS - 1)] : coming[t];
                sum = fma(inputs[i], taps[i], sum);
            }
            chunk[t * CHANNELS / 4 + number / 4][number % 4] = exists ? silu(sum) : 0;
        }
    }
}

/// Finds a token's `terms`. Its team calls this, with its beta and alpha.
[ForceInline]
void measure(uint t, float2 projected, float2 decay, uint thread)
{
    var sums = float4(0);
    for (uint quad = thread % TEAM; quad < KEY_QUADS; quad += TEAM)
    {
        let q = chunk[t * CHANNELS / 4 + quad];
        let k = chunk[t * CHANNELS / 4 + KEY_QUADS + quad];
        sums.xyz += float3(dot(q, q), dot(k, k), dot(q, k));
    }
    sums = reduce<Sum, 1, TEAM>(sums, thread, vectors);
    let factors = rsqrt(sums.xy + 1e-6) * float2(rsqrt(float(KEY)), 1);
    if (thread == t * TEAM)
    {
        terms[t] = float4(exp(decay.x * softplus(projected.y + decay.y)), sigmoid(projected.x), factors);
        overlaps[t] = sums.z * factors.x * factors.y;
    }
}

/// Returns the outputs of the thread's two columns.
[ForceInline]
float2 recur(inout float4 state[2 * QUADS], uint t, uint thread)
{
    let at = t * CHANNELS + 8 * KEY_QUADS + thread / LANES * 2;
    let values = float2(chunk[at / 4][at % 4], chunk[at / 4][at % 4 + 1]);
    float4 keys[QUADS];
    var products = float4(0);  // S^T q for both columns, then S^T k
    [ForceUnroll]
    for (uint i = 0; i < QUADS; i++)
    {
        let query = chunk[t * CHANNELS / 4 + i * LANES + thread % LANES];
        keys[i] = chunk[t * CHANNELS / 4 + KEY_QUADS + i * LANES + thread % LANES];
        [ForceUnroll]
        for (uint j = 0; j < 4; j++)
            products = fma(float4(state[2 * i][j], state[2 * i + 1][j], state[2 * i][j], state[2 * i + 1][j]), float4(query[j], query[j], keys[i][j], keys[i][j]), products);
    }
    let term = terms[t];
    products = reduce<Sum, 1, LANES>(products, thread, vectors) * term.x * term.zzww;
    let delta = term.y * (values - products.zw);
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
        state[i] = fma(keys[i / 2], delta[i % 2] * term.w, state[i] * term.x);
    return products.xy + overlaps[t] * delta;
}

/// Stores the thread's part of the matrix, and its channels' last inputs.
[ForceInline]
void save(float4 state[2 * QUADS], Channel channels[SHARE], float* matrix, float* history)
{
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
        store4(matrix + i * THREADS * 4, state[i]);
    [ForceUnroll]
    for (uint i = 0; i < SHARE * TAPS; i++)
    {
        if (channels[i / TAPS].number < CHANNELS)
            history[i % TAPS * CHANNELS + channels[i / TAPS].number] = channels[i / TAPS].inputs[i % TAPS];
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let head = workgroup.y;
    let strip = head * divideUp(VALUE, STRIP) + workgroup.x;
    let myColumn = workgroup.x * STRIP + thread / LANES * 2 + thread % 2;
    let myToken = thread / TEAM % CHUNK;
    let batch = *arguments.batch;
    let sequence = (PROMPTS ? batch.decodes : 0) + workgroup.z;
    let rows = loadChunk(arguments.chunks, sequence);
    let layers = arguments.states[DRAFTS ? min(rows.firstRow, batch.count - 1) : sequence];
    let decay = load2(arguments.decays + 2 * head);
    if (workgroup.z >= (PROMPTS ? batch.prompts : batch.decodes))
        return;
    let stateAt = arguments.matricesAt + (strip * 2 * QUADS * THREADS + thread) * 4;
    let historyAt = arguments.historyAt + strip * TAPS * CHANNELS;
    let myState = layers + stateAt;
    let history = layers + historyAt;
    let last = rows.firstRow + rows.rows - 1;

    Channel channels[SHARE];
    [ForceUnroll]
    for (uint c = 0; c < SHARE; c++)
    {
        channels[c] = Channel(head, workgroup.x * STRIP, c * THREADS + thread, history, rows.start == 0);
        channels[c].load(rows.firstRow, last);
    }
    float4 state[2 * QUADS];
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
    {
        let kept = load4(myState + i * THREADS * 4);
        state[i] = rows.start == 0 ? 0 : kept;
    }

    [loop]
    for (uint first = rows.firstRow; first <= last; first += CHUNK)
    {
        let count = min(last + 1 - first, CHUNK);
        let row = arguments.projected + min(first + myToken, last) * STRIDE;
        let projected = float2(row[BETAS_AT + head], row[BETAS_AT + VALUE_HEADS + head]);
        [ForceUnroll]
        for (uint c = 0; c < SHARE; c++)
        {
            channels[c].convolve(count);
            channels[c].load(first + CHUNK, last);
        }
        GroupMemoryBarrierWithGroupSync();
        measure(myToken, projected, decay, thread);
        GroupMemoryBarrierWithGroupSync();
        [loop]
        for (uint t = 0; t < count; t++)
        {
            let outputs = recur(state, t, thread);
            if (thread % LANES < 2 && myColumn < VALUE)
                arguments.output[(first + t) * roundUp(VALUE_HEADS * VALUE, 32) + head * VALUE + myColumn] = thread % 2 == 0 ? outputs.x : outputs.y;
        }
        if (DRAFTS)
            save(state, channels, arguments.states[first] + stateAt, arguments.states[first] + historyAt);
        GroupMemoryBarrierWithGroupSync();
    }
    if (!DRAFTS)
        save(state, channels, myState, history);
}
