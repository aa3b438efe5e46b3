// All that the chunked form of a gated delta net can do without its state, for every chunk of the prompts side by side.
//
// A workgroup has one chunk of one key head, with its value heads. It convolves and normalizes their inputs. Then it works
// out how the chunk's tokens bear on each other, with a thread for each pair (t, s). With decay(s, t) for all that
// happens after token s up to token t, and error[t] = v[t] - decay(start, t) S^T k[t],
//     delta[t] = beta[t] (error[t] - the sum over s < t of decay(s, t) (k[t] . k[s]) delta[s]).
// Forward substitution solves that for the deltas in terms of the errors: see https://arxiv.org/abs/2406.06484.
import common.batch;
import common.delta;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

struct Arguments
{
    uint* prepared;
    DeltaNet layer;
};
[vk::push_constant] Arguments arguments;

/// A quad more than a token has, which spreads the tokens over the banks.
static const uint PITCH = KEY_QUADS + 1;
static const uint TEAM = THREADS / (2 * SPAN);

/// [queries, keys][token][quad]
groupshared float4 vectors[2 * SPAN * PITCH];
/// [value head][token]: beta, and the logarithm of the decay.
groupshared float2 rates[SHARING * SPAN];
/// [t][s]: what delta[t] loses of delta[s].
groupshared float coupling[SPAN * SPAN];
/// [t][s]: what delta[t] takes of error[s], and what output[t] takes of delta[s].
groupshared float solved[2][SPAN * SPAN];
groupshared float1 sums[THREADS];

/// A chunk of a prompt. Its tokens from `first` to `end` are the step's rows, and those before may be pending.
struct Work
{
    Chunk rows;
    /// Where token 0 would be among the prompt's rows.
    int origin;

    /// Past the last chunk there are no rows.
    __init(uint number)
    {
        let batch = *arguments.layer.batch;
        var left = number;
        rows = { 0, 0, 0, 0 };
        for (uint i = 0; i < batch.prompts; i++)
        {
            let prompt = loadChunk(arguments.layer.chunks, batch.decodes + i);
            if (left < chunksOf(prompt))
            {
                rows = prompt;
                break;
            }
            left -= chunksOf(prompt);
        }
        origin = int(left * SPAN - rows.start % SPAN);
    }

    property uint first { get { return uint(max(-origin, 0)); } }
    bool has(uint token) { return uint(origin + int(token)) < rows.rows; }
    /// A token's projections, or the nearest that there are.
    float* projected(int token) { return arguments.layer.projected + (rows.firstRow + uint(clamp(origin + token, 0, int(rows.rows) - 1))) * STRIDE; }

    /// Channel `number` of a strip for each token, or zeros for those that aren't the step's.
    float[SPAN] convolve(State state, uint strip, uint number)
    {
        let column = Channel(strip, number).column;
        float inputs[SPAN + TAPS - 1], taps[TAPS], results[SPAN];
        [ForceUnroll]
        for (uint i = 0; i < SPAN + TAPS - 1; i++)
            inputs[i] = projected(int(i + 1 - TAPS))[column];
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
            taps[i] = arguments.layer.taps[column * TAPS + i];
        [branch]
        if (origin < int(TAPS) - 1)
        {
            [ForceUnroll]
            for (uint i = 0; i < SPAN + TAPS - 1; i++)
            {
                let tap = origin + int(i + 1);
                let kept = state.history(strip)[uint(clamp(tap, 0, int(TAPS) - 1)) * CHANNELS + number];
                inputs[i] = tap >= int(TAPS) ? inputs[i] : rows.start == 0 ? 0 : kept;
            }
        }
        [ForceUnroll]
        for (uint t = 0; t < SPAN; t++)
        {
            float sum = 0;
            [ForceUnroll]
            for (uint i = 0; i < TAPS; i++)
                sum = fma(inputs[t + i], taps[i], sum);
            results[t] = has(t) ? silu(sum) : 0;
        }
        return results;
    }
}

uint2 halves(float4 values) { return { packHalves(values.xy), packHalves(values.zw) }; }

/// Gives queries and keys their lengths, and rounds them to what the matrix hardware will get.
[ForceInline]
void normalize(Inputs pending, uint pendingTokens, uint keyHead, uint thread)
{
    let vector = thread / TEAM;
    float4 quads[KEY_QUADS / TEAM];
    float squares = 0;
    [ForceUnroll]
    for (uint i = 0; i < KEY_QUADS / TEAM; i++)
    {
        quads[i] = vectors[vector * PITCH + i * TEAM + thread % TEAM];
        squares += dot(quads[i], quads[i]);
    }
    let factor = rsqrt(reduce<Sum, 1, TEAM>(squares, thread, sums) + 1e-6) * (vector < SPAN ? rsqrt(float(KEY)) : 1);
    [ForceUnroll]
    for (uint i = 0; i < KEY_QUADS / TEAM; i++)
    {
        let quad = i * TEAM + thread % TEAM;
        let rounded = halves(quads[i] * factor);
        var values = float4(unpackHalves(rounded.x), unpackHalves(rounded.y));
        if (vector - SPAN < pendingTokens)
            values = pending.key(keyHead, vector - SPAN, quad);
        vectors[vector * PITCH + quad] = values;
    }
}

void storeFragments(Prepared prepared, uint keyHead, uint item)
{
    let quad = item / 32 * 4 + item % 4;
    let line = item % 32 / 4;
    store4(prepared.queries(keyHead) + 4 * item, uint4(halves(vectors[line * PITCH + quad]), halves(vectors[(line + 8) * PITCH + quad])));
    let keys = (SPAN + line) * PITCH + quad;
    store4(prepared.inputs.keys(keyHead) + 4 * item, uint4(halves(vectors[keys]), halves(vectors[keys + 8 * PITCH])));

    float4 lines[2];
    [ForceUnroll]
    for (uint i = 0; i < 4; i++)
    {
        let values = vectors[(SPAN + item % 4 * 2 + i % 2 + i / 2 * 8) * PITCH + item / 32 * 4 + line / 2];
        lines[0][i] = line % 2 == 0 ? values.x : values.y;
        lines[1][i] = line % 2 == 0 ? values.z : values.w;
    }
    store4(prepared.transposedKeys(keyHead) + 4 * item, uint4(halves(lines[0]), halves(lines[1])));
}

/// `overlaps` are k[t] . k[s] and q[t] . k[s].
[ForceInline]
void solve(Prepared prepared, uint head, uint number, float2 overlaps, uint thread)
{
    let t = thread / SPAN;
    let s = thread % SPAN;
    var logarithms = float3(0);  // of decay(s, t), decay(start, t) and decay(t, end)
    [ForceUnroll]
    for (uint i = 0; i < SPAN; i++)
        logarithms += select(bool3(i > s && i <= t, i <= t, i > t), float3(rates[number * SPAN + i].y), float3(0));
    let decays = exp(logarithms);
    coupling[thread] = rates[number * SPAN + t].x * decays.x * overlaps.x;
    solved[1][thread] = s <= t ? decays.x * overlaps.y : 0;
    if (s < 2)
        prepared.decays(head)[s * SPAN + t % 8 / 2 * 4 + t / 8 * 2 + t % 2] = s == 0 ? decays.y : decays.z;
    GroupMemoryBarrierWithGroupSync();

    if (thread < SPAN)
    {
        float column[SPAN];
        [ForceUnroll]
        for (uint i = 0; i < SPAN; i++)
            column[i] = i == s ? rates[number * SPAN + s].x : 0;
        [ForceUnroll]
        for (uint i = 0; i < SPAN * SPAN; i++)
        {
            if (i % SPAN > i / SPAN)
                column[i % SPAN] = fma(-coupling[i % SPAN * SPAN + i / SPAN], column[i / SPAN], column[i % SPAN]);
        }
        [ForceUnroll]
        for (uint i = 0; i < SPAN; i++)
            solved[0][i * SPAN + s] = column[i];
    }
    GroupMemoryBarrierWithGroupSync();

    let lane = thread / 4 % 32;
    let at = (lane / 4 + thread % 4 / 2 * 8) * SPAN + lane % 4 * 2 + thread % 2 * 8;
    prepared.mixing(head)[thread] = packHalves(float2(solved[thread / 128][at], solved[thread / 128][at + 1]));
    GroupMemoryBarrierWithGroupSync();
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let keyHead = workgroup.x;
    let work = Work(workgroup.y);
    if (work.rows.rows == 0)
        return;
    let prepared = Prepared(arguments.prepared, workgroup.y);
    let state = layer.state(work.rows.sequence);
    let pending = state.pending();
    let firstStrip = valueHeadOf(keyHead, 0) * STRIPS;
    let pendingTokens = *state.isBehind(firstStrip) != 0 ? work.first : 0;

    for (uint item = thread; item < SHARING * SPAN; item += THREADS)
    {
        let head = valueHeadOf(keyHead, item / SPAN);
        let token = item % SPAN;
        let projected = work.projected(int(token)) + BETAS_AT;
        let decay = load2(layer.decays + 2 * head);
        let own = float2(sigmoid(projected[head]), decay.x * softplus(projected[VALUE_HEADS + head] + decay.y));
        let kept = load2(pending.rates(head) + 2 * token);
        rates[item] = work.has(token) ? own : token < pendingTokens ? kept : float2(0);
        store2(prepared.inputs.rates(head) + 2 * token, rates[item]);
    }
    for (uint item = thread; item < 2 * KEY; item += THREADS)
    {
        let results = work.convolve(state, firstStrip, item);
        [ForceUnroll]
        for (uint t = 0; t < SPAN; t++)
            vectors[(item / KEY * SPAN + t) * PITCH + item % KEY / 4][item % 4] = results[t];
    }
    for (uint item = thread; item < SHARING * VALUE; item += THREADS)
    {
        let head = valueHeadOf(keyHead, item / VALUE);
        let column = item % VALUE;
        var results = work.convolve(state, head * STRIPS + column / STRIP, 2 * KEY + column % STRIP);
        [branch]
        if (pendingTokens > 0)
        {
            [ForceUnroll]
            for (uint t = 0; t < SPAN; t++)
                results[t] = t < pendingTokens ? pending.value(head, t, column) : results[t];
        }
        [ForceUnroll]
        for (uint t = 0; t < SPAN / 2; t += 2)
            store2(prepared.inputs.valuePair(head, t, column), halves(float4(results[t], results[t + 1], results[t + 8], results[t + 9])));
    }
    GroupMemoryBarrierWithGroupSync();
    normalize(pending, pendingTokens, keyHead, thread);
    GroupMemoryBarrierWithGroupSync();

    for (uint item = thread; item < 2 * KEY; item += THREADS)
        storeFragments(prepared, keyHead, item);
    var keys = float4(0);
    var queries = float4(0);
    [ForceUnroll]
    for (uint quad = 0; quad < KEY_QUADS; quad++)
    {
        let other = vectors[(SPAN + thread % SPAN) * PITCH + quad];
        keys = fma(vectors[(SPAN + thread / SPAN) * PITCH + quad], other, keys);
        queries = fma(vectors[thread / SPAN * PITCH + quad], other, queries);
    }
    [loop]
    for (uint number = 0; number < SHARING; number++)
        solve(prepared, valueHeadOf(keyHead, number), number, float2(total(keys), total(queries)), thread);
}
