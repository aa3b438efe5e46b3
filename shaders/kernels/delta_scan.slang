// The chunked form of a gated delta net, for prompts on the matrix hardware (https://arxiv.org/abs/2412.06464, section 3.3).
//
// With what `delta_prepare` has worked out, a chunk's 16 tokens are five products of matrices, in which none waits for another:
//     errors = V - decays * (K S),   deltas = solution errors,   outputs = decays * (Q S) + mixing deltas,
//     S = decay S + K^T (decays to the end * deltas).
// Only S passes from chunk to chunk. A warp has 16 of its columns, transposed, as floats in registers, and all the products
// are transposed too, so that each result is the next one's left matrix just as it is. No warp needs another. Each
// register of the other operands is loaded for the next chunk as soon as it has been used.
import common.batch;
import common.delta;
import common.fragments;
import common.subgroup;
import common.words;

struct Arguments
{
    float* output;
    uint* prepared;
    DeltaNet layer;
};
[vk::push_constant] Arguments arguments;

static const uint FRAGMENTS = KEY / 16;

[ForceInline]
Left<HalfElement> left(float4 near, float4 far)
{
    return Left<HalfElement>(uint4(packHalves(near.xy), packHalves(near.zw), packHalves(far.xy), packHalves(far.zw)));
}

[ForceInline]
Sums product(Left<HalfElement> matrix, uint4 right, uint thread)
{
    var sums = Sums.zero();
    sums.multiplyAdd(matrix, Right<HalfElement>(right), thread);
    return sums;
}

/// Fragment `number` of several.
uint4 fragment(uint* fragments, uint number, uint thread) { return load4(fragments + 4 * (number * WARP + thread % WARP)); }

/// A thread's share of what a chunk has for its value head alone.
struct Terms
{
    uint4 values;
    uint4 solution;
    uint4 mixing;
    float4 fromStart;
    float4 toEnd;
    float whole;

    __init(Prepared chunk, uint head, uint column, uint thread)
    {
        values = fragment(chunk.inputs.values(head), column / 16, thread);
        solution = fragment(chunk.mixing(head), 0, thread);
        mixing = fragment(chunk.mixing(head), 1, thread);
        fromStart = load4(chunk.decays(head) + thread % 4 * 4);
        toEnd = load4(chunk.decays(head) + SPAN + thread % 4 * 4);
        whole = chunk.decays(head)[SPAN - 1];
    }
}

void copy(uint* source, uint* target, uint words, uint thread)
{
    for (uint at = 4 * thread; at < words; at += 4 * THREADS)
        store4(target + at, load4(source + at));
}

/// Keeps the convolution's last inputs, and those of the last chunk in case it is unfinished.
void keepInputs(State state, Chunk rows, Inputs last, uint strip, uint thread)
{
    for (uint number = thread; number < CHANNELS; number += THREADS)
    {
        let history = state.history(strip) + number;
        float inputs[TAPS];
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            let row = rows.firstRow + max(rows.rows + i, TAPS) - TAPS;
            let own = arguments.layer.projected[row * STRIDE + Channel(strip, number).column];
            let kept = history[min(rows.rows + i, TAPS - 1) * CHANNELS];
            inputs[i] = rows.rows + i >= TAPS ? own : rows.start == 0 ? 0 : kept;
        }
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
            history[i * CHANNELS] = inputs[i];
    }

    let head = strip / STRIPS;
    let keyHead = keyHeadOf(head);
    let pending = state.pending();
    let mine = strip % STRIPS * (SPAN / 2 * STRIP);
    copy(last.values(head) + mine, pending.values(head) + mine, SPAN / 2 * STRIP, thread);
    if (mine == 0)
        copy((uint*)last.rates(head), (uint*)pending.rates(head), 2 * SPAN, thread);
    if (strip == valueHeadOf(keyHead, 0) * STRIPS)
        copy(last.keys(keyHead), pending.keys(keyHead), SPAN / 2 * KEY, thread);
    if (thread == 0)
        *state.isBehind(strip) = (rows.start + rows.rows) % SPAN;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let layer = arguments.layer;
    let batch = *layer.batch;
    if (workgroup.z >= batch.prompts)
        return;
    let head = workgroup.y;
    let keyHead = keyHeadOf(head);
    let strip = head * STRIPS + workgroup.x;
    let inStrip = thread / 4 * 2;
    let column = workgroup.x * STRIP + inStrip;
    let rows = loadChunk(layer.chunks, batch.decodes + workgroup.z);
    let state = layer.state(rows.sequence);
    uint first = 0;
    for (uint i = 0; i < workgroup.z; i++)
        first += chunksOf(loadChunk(layer.chunks, batch.decodes + i));
    let last = first + chunksOf(rows) - 1;

    var chunk = Prepared(arguments.prepared, first);
    var terms = Terms(chunk, head, column, thread);
    float4 matrix[FRAGMENTS][2];
    uint4 keys[FRAGMENTS], queries[FRAGMENTS], transposed[FRAGMENTS];
    [ForceUnroll]
    for (uint d = 0; d < FRAGMENTS; d++)
    {
        keys[d] = fragment(chunk.inputs.keys(keyHead), d, thread);
        queries[d] = fragment(chunk.queries(keyHead), d, thread);
        transposed[d] = fragment(chunk.transposedKeys(keyHead), d, thread);
        [ForceUnroll]
        for (uint i = 0; i < 2; i++)
        {
            let kept = load4(state.matrix(strip, 4 * d + thread % 4, inStrip + i));
            matrix[d][i] = rows.start == 0 ? 0 : kept;
        }
    }

    [loop]
    for (uint number = first; number <= last; number++)
    {
        chunk = Prepared(arguments.prepared, min(number + 1, last));
        var recalled = Sums.zero();
        var read = Sums.zero();
        [ForceUnroll]
        for (uint d = 0; d < FRAGMENTS; d++)
        {
            let narrowed = left(matrix[d][0], matrix[d][1]);
            recalled.multiplyAdd(narrowed, Right<HalfElement>(keys[d]), thread);
            read.multiplyAdd(narrowed, Right<HalfElement>(queries[d]), thread);
            keys[d] = fragment(chunk.inputs.keys(keyHead), d, thread);
            queries[d] = fragment(chunk.queries(keyHead), d, thread);
        }

        let near = fma(recalled.line(0), -terms.fromStart, float4(unpackHalves(terms.values.x), unpackHalves(terms.values.y)));
        let far = fma(recalled.line(1), -terms.fromStart, float4(unpackHalves(terms.values.z), unpackHalves(terms.values.w)));
        let deltas = product(left(near, far), terms.solution, thread);
        let mixed = product(left(deltas.line(0), deltas.line(1)), terms.mixing, thread);
        float4 outputs[2] = { fma(read.line(0), terms.fromStart, mixed.line(0)), fma(read.line(1), terms.fromStart, mixed.line(1)) };
        let faded = left(deltas.line(0) * terms.toEnd, deltas.line(1) * terms.toEnd);
        let whole = terms.whole;
        terms = Terms(chunk, head, column, thread);

        let origin = (number - first) * SPAN - rows.start % SPAN;  // wraps around before the prompt's first row
        [ForceUnroll]
        for (uint i = 0; i < 4; i++)
        {
            let row = origin + thread % 4 * 2 + i % 2 + i / 2 * 8;
            if (row < rows.rows)
                store2(arguments.output + ((rows.firstRow + row) * OUTPUT_STRIDE + head * VALUE + column), float2(outputs[0][i], outputs[1][i]));
        }
        if (origin + SPAN > rows.rows)
            break;
        [ForceUnroll]
        for (uint d = 0; d < FRAGMENTS; d++)
        {
            let added = product(faded, transposed[d], thread);
            transposed[d] = fragment(chunk.transposedKeys(keyHead), d, thread);
            matrix[d][0] = fma(matrix[d][0], whole, added.line(0));
            matrix[d][1] = fma(matrix[d][1], whole, added.line(1));
        }
    }

    [ForceUnroll]
    for (uint i = 0; i < 2 * FRAGMENTS; i++)
        store4(state.matrix(strip, i / 2 * 4 + thread % 4, inStrip + i % 2), matrix[i / 2][i % 2]);
    keepInputs(state, rows, chunk.inputs, strip, thread);
}
