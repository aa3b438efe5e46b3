// A gated delta net's causal convolution and recurrence (https://arxiv.org/abs/2412.06464), a token at a time. One dispatch
// serves all of a batch's decoding sequences, and another all of its prompts, unless `delta_scan` takes those.
//
// A head's state S is a matrix of KEY x VALUE. With q and k of unit length, each token does
//     delta = beta (v - decay S^T k),   output = decay S^T q + (k . q) delta,   S = decay S + k delta^T.
// Tokens must come one after the other, but the columns of S never meet. So each workgroup has a strip of them, in
// registers throughout. Tokens pass through shared memory CHUNK at a time, so that all but the recurrence itself is done
// for them side by side.
import common.batch;
import common.counters;
import common.delta;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

extern struct Dependency : IDependency = Barriers;
extern static const uint CHUNK;
extern static const bool PROMPTS;
/// Whether sequences have draft tokens, which may be wrong. Each row then leaves a state of its own, and CHUNK is 1.
extern static const bool DRAFTS;
/// Whether `delta_scan` may have left tokens pending.
extern static const bool PENDING;

struct Arguments
{
    Dependency dependency;
    float* output;
    DeltaNet layer;
};
[vk::push_constant] Arguments arguments;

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
struct Convolved
{
    uint number;
    Channel channel;
    float taps[TAPS];
    float inputs[TAPS];
    /// The inputs of the next chunk, on their way from memory.
    float coming[CHUNK];

    __init(uint strip, uint number, float* history, bool fresh)
    {
        this.number = number;
        channel = Channel(strip, number);
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            taps[i] = arguments.layer.taps[channel.column * TAPS + i];
            let kept = history[i * CHANNELS + min(number, CHANNELS - 1)];
            inputs[i] = fresh ? 0 : kept;
        }
    }

    [mutating]
    void load(uint first, uint last)
    {
        [ForceUnroll]
        for (uint t = 0; t < CHUNK; t++)
            coming[t] = arguments.layer.projected[min(first + t, last) * STRIDE + channel.column];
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
            chunk[t * CHANNELS / 4 + number / 4][number % 4] = channel.exists ? silu(sum) : 0;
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

/// Takes the first `count` pending tokens into the matrix.
[ForceInline]
void catchUp(inout float4 state[2 * QUADS], Inputs pending, uint count, uint head, uint column, uint thread)
{
    [loop]
    for (uint t = 0; t < count; t++)
    {
        let rates = load2(pending.rates(head) + 2 * t);
        let values = float2(pending.value(head, t, column), pending.value(head, t, column + 1));
        float4 keys[QUADS];
        var products = float4(0);
        [ForceUnroll]
        for (uint i = 0; i < QUADS; i++)
        {
            keys[i] = pending.key(keyHeadOf(head), t, i * LANES + thread % LANES);
            products.xy += float2(dot(state[2 * i], keys[i]), dot(state[2 * i + 1], keys[i]));
        }
        let decay = exp(rates.y);
        let delta = rates.x * (values - decay * reduce<Sum, 1, LANES>(products, thread, vectors).xy);
        [ForceUnroll]
        for (uint i = 0; i < 2 * QUADS; i++)
            state[i] = fma(keys[i / 2], delta[i % 2], state[i] * decay);
    }
}

/// Where quad `i` of a thread's registers is kept.
float* kept(State state, uint strip, uint i, uint thread) { return state.matrix(strip, 0, 0) + 4 * (i * THREADS + thread); }

/// Stores the thread's part of the matrix, and its channels' last inputs.
[ForceInline]
void save(float4 matrix[2 * QUADS], Convolved channels[SHARE], State state, uint strip, uint thread)
{
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
        store4(kept(state, strip, i, thread), matrix[i]);
    [ForceUnroll]
    for (uint i = 0; i < SHARE * TAPS; i++)
    {
        if (channels[i / TAPS].number < CHANNELS)
            state.history(strip)[i % TAPS * CHANNELS + channels[i / TAPS].number] = channels[i / TAPS].inputs[i % TAPS];
    }
    if (PENDING && thread == 0)
        *state.isBehind(strip) = 0;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let head = workgroup.y;
    let strip = head * STRIPS + workgroup.x;
    let myColumn = workgroup.x * STRIP + thread / LANES * 2 + thread % 2;
    let myToken = thread / TEAM % CHUNK;
    let batch = *layer.batch;
    let sequence = (PROMPTS ? batch.decodes : 0) + workgroup.z;
    let rows = loadChunk(layer.chunks, sequence);
    let state = layer.state(DRAFTS ? min(rows.firstRow, batch.count - 1) : sequence);
    let decay = load2(layer.decays + 2 * head);
    if (workgroup.z >= (PROMPTS ? batch.prompts : batch.decodes))
        return arguments.dependency.signal(thread);
    let last = rows.firstRow + rows.rows - 1;

    let isBehind = PENDING && *state.isBehind(strip) != 0;
    Convolved channels[SHARE];
    [ForceUnroll]
    for (uint c = 0; c < SHARE; c++)
        channels[c] = Convolved(strip, c * THREADS + thread, state.history(strip), rows.start == 0);
    float4 matrix[2 * QUADS];
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
    {
        let loaded = load4(kept(state, strip, i, thread));
        matrix[i] = rows.start == 0 ? 0 : loaded;
    }
    arguments.dependency.wait(thread);
    [ForceUnroll]
    for (uint c = 0; c < SHARE; c++)
        channels[c].load(rows.firstRow, last);
    if (isBehind)
        catchUp(matrix, state.pending(), rows.start % SPAN, head, myColumn & ~1u, thread);

    [loop]
    for (uint first = rows.firstRow; first <= last; first += CHUNK)
    {
        let count = min(last + 1 - first, CHUNK);
        let row = layer.projected + min(first + myToken, last) * STRIDE;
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
            let outputs = recur(matrix, t, thread);
            if (thread % LANES < 2 && myColumn < VALUE)
                arguments.output[(first + t) * OUTPUT_STRIDE + head * VALUE + myColumn] = thread % 2 == 0 ? outputs.x : outputs.y;
        }
        if (DRAFTS)
            save(matrix, channels, layer.state(first), strip, thread);
        GroupMemoryBarrierWithGroupSync();
    }
    if (!DRAFTS)
        save(matrix, channels, state, strip, thread);
    arguments.dependency.signal(thread);
}
