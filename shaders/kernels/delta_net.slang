// A gated delta net, all that lies between its two linear layers: the causal convolution, the recurrence and the gated
// norm. One dispatch serves a token or a whole batch, with a workgroup for each value head.
//
// A head's state S is a matrix of KEY x VALUE. With q and k of unit length, each token does
//     delta = beta (v - decay S^T k),   output = decay S^T q + (k . q) delta,   S = decay S + k delta^T.
// The state stays in registers throughout: LANES threads share two of its columns. Tokens pass through shared memory
// CHUNK at a time, so that all but the recurrence itself is done for them side by side.
import common.batch;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

extern static const uint KEY_HEADS;
extern static const uint VALUE_HEADS;
extern static const uint KEY;
extern static const uint VALUE;
/// The convolution sees this many tokens.
extern static const uint TAPS;
extern static const float EPSILON;
extern static const uint LANES;
extern static const uint CHUNK;

struct Arguments
{
    Batch* batch;
    /// For each token: queries, keys, values, output gates, then a beta and an alpha for each value head.
    float* projected;
    /// [channel][tap]
    float* taps;
    /// For each value head: the rate of decay, and the bias of alpha.
    float* decays;
    float* normWeights;
    /// [head][quad of registers][thread]
    float* state;
    /// [head][tap][channel]: the convolution's last inputs. Heads that share keys keep a copy each.
    float* history;
    float* output;
};
[vk::push_constant] Arguments arguments;

static const uint GATES_AT = 2 * KEY_HEADS * KEY + VALUE_HEADS * VALUE;
static const uint BETAS_AT = GATES_AT + VALUE_HEADS * VALUE;
static const uint STRIDE = (BETAS_AT + 2 * VALUE_HEADS + 31) / 32 * 32;

/// Quads of a column that a thread has. Queries, keys and values are padded with zeros to what the threads hold.
static const uint QUADS = (KEY + 4 * LANES - 1) / (4 * LANES);
static const uint KEY_QUADS = QUADS * LANES;
static const uint CHANNELS = 8 * KEY_QUADS + 2 * THREADS / LANES;
static const uint SHARE = (CHANNELS + THREADS - 1) / THREADS;
/// Threads that work on one token of a chunk.
static const uint TEAM = THREADS / CHUNK < 32 ? THREADS / CHUNK : 32;

/// [token][query, key, value]. An output replaces its value.
groupshared float4 chunk[CHUNK * CHANNELS / 4];
/// [token]: decay, beta, and the factors that normalize q and k; then k . q.
groupshared float4 terms[CHUNK];
groupshared float overlaps[CHUNK];
groupshared float4 vectors[THREADS];

/// One of a head's channels, with its convolution.
struct Channel
{
    uint number;
    /// Where it is in a token's projections; any valid place if it is padding.
    uint column;
    bool exists;
    float taps[TAPS];
    float inputs[TAPS];

    __init(uint head, uint number, bool fresh)
    {
        let kind = min(number / (4 * KEY_QUADS), 2);
        let dim = number - kind * 4 * KEY_QUADS;
        this.number = min(number, CHANNELS - 1);
        exists = dim < (kind < 2 ? KEY : VALUE);
        column = kind * KEY_HEADS * KEY + (kind < 2 ? head % KEY_HEADS * KEY : head * VALUE) + (exists ? dim : 0);
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            taps[i] = arguments.taps[column * TAPS + i];
            let kept = *history(head, i);
            inputs[i] = fresh ? 0 : kept;
        }
    }

    float* history(uint head, uint tap) { return arguments.history + (head * TAPS + tap) * CHANNELS + number; }

    [mutating]
    float convolve(float input)
    {
        float sum = 0;
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            inputs[i] = i + 1 < TAPS ? inputs[min(i + 1, TAPS - 1)] : input;
            sum += inputs[i] * taps[i];
        }
        return exists ? silu(sum) : 0;
    }
}

/// Fills the chunk with `count` tokens from `first`.
void convolve(inout Channel channels[SHARE], uint first, uint count, uint thread)
{
    [ForceUnroll]
    for (uint c = 0; c < SHARE; c++)
    {
        float inputs[CHUNK];
        [ForceUnroll]
        for (uint t = 0; t < CHUNK; t++)
            inputs[t] = arguments.projected[(first + min(t, count - 1)) * STRIDE + channels[c].column];
        [ForceUnroll]
        for (uint t = 0; t < CHUNK; t++)
        {
            let at = t * CHANNELS + channels[c].number;
            if (t < count && c * THREADS + thread < CHANNELS)
                chunk[at / 4][at % 4] = channels[c].convolve(inputs[t]);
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

[ForceInline]
void recur(inout float4 state[2 * QUADS], uint t, uint thread)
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
    if (thread % LANES == 0)
    {
        chunk[at / 4][at % 4] = products.x + overlaps[t] * delta.x;
        chunk[at / 4][at % 4 + 1] = products.y + overlaps[t] * delta.y;
    }
}

/// What a thread needs to normalize and gate its share of a token's output. It is loaded before the recurrence.
struct Finish
{
    static const uint SIZE = (VALUE + TEAM - 1) / TEAM;

    float factors[SIZE];

    __init(float* gates, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let dim = min(i * TEAM + thread % TEAM, VALUE - 1);
            factors[i] = silu(gates[dim]) * arguments.normWeights[dim];
        }
    }

    [ForceInline]
    void write(uint t, float* output, bool wanted, uint thread)
    {
        float values[SIZE];
        var squares = float4(0);
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            let dim = i * TEAM + thread % TEAM;
            let at = t * CHANNELS + 8 * KEY_QUADS + min(dim, VALUE - 1);
            values[i] = dim < VALUE ? chunk[at / 4][at % 4] : 0;
            squares.x += values[i] * values[i];
        }
        let norm = rsqrt(reduce<Sum, 1, TEAM>(squares, thread, vectors).x / VALUE + EPSILON);
        [ForceUnroll]
        for (uint i = 0; i < SIZE; i++)
        {
            if (wanted && i * TEAM + thread % TEAM < VALUE)
                output[i * TEAM + thread % TEAM] = values[i] * norm * factors[i];
        }
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let head = workgroup.x;
    let batch = *arguments.batch;
    let decay = load2(arguments.decays + 2 * head);
    let myState = arguments.state + (head * 2 * QUADS * THREADS + thread) * 4;

    Channel channels[SHARE];
    [ForceUnroll]
    for (uint c = 0; c < SHARE; c++)
        channels[c] = Channel(head, c * THREADS + thread, batch.start == 0);
    float4 state[2 * QUADS];
    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
    {
        let kept = load4(myState + i * THREADS * 4);
        state[i] = batch.start == 0 ? 0 : kept;
    }

    let mine = thread / TEAM % CHUNK;
    [loop]
    for (uint first = 0; first < batch.count; first += CHUNK)
    {
        let count = min(batch.count - first, CHUNK);
        let token = first + min(mine, count - 1);
        let row = arguments.projected + token * STRIDE;
        let projected = float2(row[BETAS_AT + head], row[BETAS_AT + VALUE_HEADS + head]);
        let finish = Finish(row + GATES_AT + head * VALUE, thread);

        convolve(channels, first, count, thread);
        GroupMemoryBarrierWithGroupSync();
        measure(mine, projected, decay, thread);
        GroupMemoryBarrierWithGroupSync();
        [loop]
        for (uint t = 0; t < count; t++)
            recur(state, t, thread);
        GroupMemoryBarrierWithGroupSync();
        finish.write(mine, arguments.output + token * roundUp(VALUE_HEADS * VALUE, 32) + head * VALUE, thread / TEAM < count, thread);
        GroupMemoryBarrierWithGroupSync();
    }

    [ForceUnroll]
    for (uint i = 0; i < 2 * QUADS; i++)
        store4(myState + i * THREADS * 4, state[i]);
    [ForceUnroll]
    for (uint i = 0; i < SHARE * TAPS; i++)
    {
        if (i / TAPS * THREADS + thread < CHANNELS)
            *channels[i / TAPS].history(head, i % TAPS) = channels[i / TAPS].inputs[i % TAPS];
    }
}
