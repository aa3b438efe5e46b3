// Many tokens through a linear layer, with weights decoded straight into the registers of the matrix hardware.
// They never pass through shared memory, which is what limits `matmul_coopmat`.
//
// A warp computes 16 * ROW_FRAGMENTS outputs for 16 * TOKEN_FRAGMENTS tokens, and a workgroup is ROW_WARPS warps high.
// Two freedoms let the weights keep the layout that decoding uses:
//  - A dot product doesn't mind the order of its terms. So of each 128 columns, lane 4g + t takes all of group t, a
//    quad for each of eight multiplications, and `stage_halves` puts the activations in the same order.
//  - Any row can be any line. So lines g and g + 8 are rows 2g and 2g + 1, and a thread ends up with whole pairs.
//
// Activations pass through shared memory in two buffers. While one is multiplied, the next is stored and AHEAD more are on
// their way from memory, as are the next 128 columns' weights. A *pass* is 32 columns, and a *step* is four of those.
import common.fragments;
import common.matmul;

extern struct Weights : IFormat;
extern struct Element : IElement;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint ROW_FRAGMENTS;
extern static const uint TOKEN_FRAGMENTS;
extern static const uint ROW_WARPS;
/// Of a buffer: 2 or 4. There is a barrier for each buffer.
extern static const uint PASSES;
/// 1, or 2 where a step has two buffers and there are registers for both.
extern static const uint AHEAD;
/// The pass of a buffer before which the next is stored, and the pass of a step before which the next one's weights are
/// loaded. A late load takes the registers of weights that are done with.
extern static const uint STORE_AT;
extern static const uint WEIGHTS_AT;

[vk::push_constant] Matmul<Tiling, Epilogue> arguments;

static const uint WARP_ROWS = 16 * ROW_FRAGMENTS;
static const uint TILE_FRAGMENTS = THREADS / WARP / ROW_WARPS * TOKEN_FRAGMENTS;
static const uint STEPS = (GROUPS + 3) / 4;
static const uint BUFFERS = STEPS * 4 / PASSES;
/// For each 16 tokens, a buffer has [pass][half of the tokens][lane].
static const uint FRAGMENT = PASSES * 2 * WARP;
static const uint BUFFER = TILE_FRAGMENTS * FRAGMENT;
static const uint SHARE = BUFFER / THREADS;
/// Whether a warp at the matrix's end moves back, so that all its rows exist. They then share one address.
static const bool MOVES_BACK = ROWS % 2 == 0 && ROWS >= WARP_ROWS;

groupshared uint4 buffers[2 * BUFFER];

/// A thread's share of a buffer, on its way from device memory.
struct Share
{
    uint4 octets[SHARE];

    /// `mine` is the thread's first octet of buffer 0.
    __init(uint* mine, uint buffer)
    {
        let at = mine + min(buffer, BUFFERS - 1) * FRAGMENT * 4;
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            octets[i] = load4(at + distance(i * THREADS));
    }

    /// In words, from a buffer's first octet to this one.
    static uint distance(uint octet) { return 4 * (octet / FRAGMENT * BUFFERS * FRAGMENT + octet % FRAGMENT); }

    void store(uint buffer, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            buffers[buffer % 2 * BUFFER + i * THREADS + thread] = octets[i];
    }
}

/// One group of each of a thread's rows, of which the first is `row`.
Weights[2 * ROW_FRAGMENTS] loadWeights(Work work, uint row, uint group)
{
    let words = Weights.rowWords(COLUMNS);
    let first = work.weights + row * words;
    Weights loaded[2 * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
    {
        let below = r / 2 * 16 + r % 2;
        let at = MOVES_BACK ? first + below * words : work.weights + min(row + below, ROWS - 1) * words;
        loaded[r] = Weights.load(at, COLUMNS, GROUPS % 4 == 0 ? group : min(group, GROUPS - 1));
    }
    return loaded;
}

/// `first` is the thread's first octet of the pass in shared memory.
[ForceInline]
void multiply(inout Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS], Weights.Unpacked weights[2 * ROW_FRAGMENTS], uint pass, uint first, uint thread)
{
    Left<Element> left[2 * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint i = 0; i < 2 * ROW_FRAGMENTS; i++)
    {
        let quad = 2 * pass + i % 2;
        left[i] = Left<Element>(uint4(Element.quad(weights[i / 2 * 2], quad), Element.quad(weights[i / 2 * 2 + 1], quad)));
    }
    [ForceUnroll]
    for (uint t = 0; t < TOKEN_FRAGMENTS; t++)
    {
        let near = buffers[first + t * FRAGMENT];
        let far = buffers[first + t * FRAGMENT + WARP];
        Right<Element> right[2] = { Right<Element>(uint4(near.xy, far.xy)), Right<Element>(uint4(near.zw, far.zw)) };
        [ForceUnroll]
        for (uint i = 0; i < 2 * ROW_FRAGMENTS; i++)
        {
            let r = i % ROW_FRAGMENTS;
            let quad = i / ROW_FRAGMENTS;
            sums[t * ROW_FRAGMENTS + r].multiplyAdd(left[2 * r + quad], right[quad], thread);
        }
    }
}

/// Gives the epilogue a thread's results, except those of rows before `owned`, which another warp has too.
[ForceInline]
void finish(Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS], uint firstToken, uint count, uint row, uint owned)
{
    // Many tokens' loads come before their stores, or each would wait for the store before it.
    static const uint AT_ONCE = TOKEN_FRAGMENTS % 4 == 0 && ROW_FRAGMENTS <= 2 ? 16 : TOKEN_FRAGMENTS % 2 == 0 ? 8 : 4;
    [ForceUnroll]
    for (uint first = 0; first < 4 * TOKEN_FRAGMENTS; first += AT_ONCE)
    {
        float factors[AT_ONCE];
        uint2 results[AT_ONCE];
        uint2 fetched[AT_ONCE][ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint i = 0; i < AT_ONCE; i++)
        {
            let token = min(firstToken + (first + i) / 2 * 8 + i % 2, count - 1);
            factors[i] = arguments.factors[token];
            results[i] = arguments.tiling.result(token, 0);
            [ForceUnroll]
            for (uint r = 0; r < ROW_FRAGMENTS; r++)
                fetched[i][r] = arguments.epilogue.fetch(results[i].x, results[i].y + (MOVES_BACK ? row + 16 * r : min(row + 16 * r, (ROWS - 1) & ~1u)));
        }
        [ForceUnroll]
        for (uint i = 0; i < AT_ONCE; i++)
        {
            if (firstToken + (first + i) / 2 * 8 + i % 2 >= count)
                continue;
            [ForceUnroll]
            for (uint r = 0; r < ROW_FRAGMENTS; r++)
            {
                let fragment = sums[(first + i) / 4 * ROW_FRAGMENTS + r];
                let values = roundedProduct(float2(fragment.line(0)[i % 4], fragment.line(1)[i % 4]), factors[i]);
                if (ROWS % WARP_ROWS == 0 || (MOVES_BACK ? row + 16 * r >= owned : row + 16 * r < ROWS))
                    arguments.epilogue.finish(results[i].x, results[i].y + row + 16 * r, values, fetched[i][r]);
            }
        }
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % WARP;
    let firstFragment = workgroup.x * TILE_FRAGMENTS;
    let work = arguments.tiling.work<Weights>(workgroup.x);
    if (firstFragment * 16 >= work.end)
        return;
    let owned = (workgroup.y * ROW_WARPS + thread / WARP % ROW_WARPS) * WARP_ROWS;
    let myRow = (MOVES_BACK ? min(owned, ROWS - WARP_ROWS) : owned) + lane / 4 * 2;
    let myFragment = thread / WARP / ROW_WARPS * TOKEN_FRAGMENTS;

    var next = loadWeights(work, myRow, lane % 4);
    let mine = arguments.staged + Share.distance(firstFragment * FRAGMENT + thread);
    Share shares[AHEAD];
    [ForceUnroll]
    for (uint i = 0; i < AHEAD; i++)
        shares[i] = Share(mine, 1 + i);
    Share(mine, 0).store(0, thread);

    Sums sums[ROW_FRAGMENTS * TOKEN_FRAGMENTS];
    [ForceUnroll]
    for (uint i = 0; i < ROW_FRAGMENTS * TOKEN_FRAGMENTS; i++)
        sums[i] = Sums.zero();

    [loop]
    for (uint step = 0; step < STEPS; step++)
    {
        Weights.Unpacked weights[2 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            weights[r] = next[r].unpack();
        [ForceUnroll]
        for (uint pass = 0; pass < 4; pass++)
        {
            let buffer = step * (4 / PASSES) + pass / PASSES;
            if (pass % PASSES == 0)
                GroupMemoryBarrierWithGroupSync();
            if (pass % PASSES == STORE_AT)
            {
                shares[pass / PASSES % AHEAD].store(buffer + 1, thread);
                shares[pass / PASSES % AHEAD] = Share(mine, buffer + 1 + AHEAD);
            }
            if (pass == WEIGHTS_AT)
                next = loadWeights(work, myRow, 4 * min(step + 1, STEPS - 1) | lane % 4);
            multiply(sums, weights, pass, buffer % 2 * BUFFER + myFragment * FRAGMENT + pass % PASSES * 2 * WARP + lane, thread);
        }
    }
    if (owned < ROWS)
        finish(sums, (firstFragment + myFragment) * 16 + lane % 4 * 2, work.end, myRow, owned);
}
