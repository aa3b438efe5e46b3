// Many tokens through a linear layer of few bits, on the matrix hardware's integers, whose peak is twice that of its
// halves or more. On an H100 it is slower than `matmul_registers` all the same, so only tuning chooses it.
//
// Integer sums can't mix scales, and applying one after every group of 32 would cost more than the products. So each
// *block* of 128 columns gets one scale for each row and one for each token. `stage_bytes` rounds the activations to
// it, and here a row's four groups are rounded to bytes of a common scale as they are decoded. A byte is so much finer
// than the weights' own steps that this adds little to their error.
//
// The rest is as in `matmul_registers`. A warp computes 16 * ROW_FRAGMENTS outputs for 16 * TOKEN_FRAGMENTS tokens. Lane
// 4g + t takes group t of rows 2g and 2g + 1, and activations pass through two buffers in shared memory, a block each.
import common.byte_fragments;
import common.matmul;
import common.reduce;

extern struct Weights : IFormat;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint ROW_FRAGMENTS;
extern static const uint TOKEN_FRAGMENTS;
extern static const uint ROW_WARPS;
/// How many scales a group of weights has.
extern static const uint SCALES;

[vk::push_constant] Matmul<Tiling, Epilogue> arguments;

static const uint TILE_FRAGMENTS = THREADS / WARP / ROW_WARPS * TOKEN_FRAGMENTS;
static const uint BLOCKS = (GROUPS + 3) / 4;
/// A token's block is eight pieces of 16 bytes. In shared memory it takes nine, which spreads the tokens over the banks.
static const uint PITCH = 9;
static const uint FRAGMENT = 16 * 8;
static const uint BUFFER = TILE_FRAGMENTS * FRAGMENT;
static const uint SHARE = BUFFER / THREADS;
static const uint TOKENS = 16 * TILE_FRAGMENTS;
/// Adding a small integer to this float's bits adds it to its value. That converts either way, and at no cost in a sum.
static const float WHOLE = 12582912;
/// The byte for the largest weight that a block's codes can give. It is even, since ternary weights are half of that.
static const float PEAK = 126;

groupshared uint4 buffers[2 * TOKENS * PITCH];
groupshared float4 tokenScales[2 * TOKENS / 4];
groupshared float1 magnitudes[THREADS];

/// A thread's share of a buffer, on its way from device memory.
struct Share
{
    uint4 pieces[SHARE];

    /// `mine` is the thread's first piece of block 0.
    __init(uint* mine, uint block)
    {
        let at = mine + min(block, BLOCKS - 1) * FRAGMENT * 4;
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            pieces[i] = load4(at + distance(i * THREADS));
    }

    /// In words, from a block's first piece to this one.
    static uint distance(uint piece) { return 4 * (piece / FRAGMENT * BLOCKS * FRAGMENT + piece % FRAGMENT); }

    void store(uint buffer, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < SHARE; i++)
            buffers[(buffer * BUFFER + i * THREADS) / 8 * PITCH + thread + thread / 8] = pieces[i];
    }
}

/// A group of weights as bytes of the scale that its block shares.
struct RoundedGroup
{
    uint quads[QUADS];
    float scale;

    [ForceInline]
    __init(Weights.Unpacked weights, uint thread)
    {
        // A weight is centre + step * (code - middle).
        let range = weights.codeRange();
        let middle = float(range.x + range.y) / 2;
        float2 steps, centres;
        float magnitude = 1e-30;
        [ForceUnroll]
        for (uint i = 0; i < SCALES; i++)
        {
            let terms = weights.affine(i);
            steps[i] = terms.x;
            centres[i] = fma(terms.x, middle, terms.y);
            magnitude = max(magnitude, fma(abs(terms.x), range.y - middle, abs(centres[i])));
        }
        magnitude = reduce<Max, 1, 4>(magnitude, thread, magnitudes);
        scale = magnitude / PEAK;

        // Two codes at a time go through that line, in 256ths of a byte, and each result's high byte is kept.
        // A negative result borrows from its neighbour, which costs that one a 256th.
        let grain = weights.slopeGrain();
        let toFixed = PEAK * 256 / magnitude;
        [ForceUnroll]
        for (uint i = 0; i < SCALES; i++)
        {
            let slope = fma(steps[i], toFixed / grain, WHOLE);
            let offset = fma(slope - WHOLE, (range.x - middle) * grain, fma(centres[i], toFixed, WHOLE + 128));
            let whole = asuint(float2(slope, offset)) - asuint(WHOLE);
            [ForceUnroll]
            for (uint j = 0; j < QUADS / SCALES; j++)
            {
                let quad = i * QUADS / SCALES + j;
                let pairs = weights.timesSlope(quad, whole.x) + whole.y * 0x10001;
                quads[quad] = pairs.x >> 8 & 0x00ff00ff | pairs.y & 0xff00ff00;
            }
        }
    }

    uint2 octet(uint i) { return { quads[2 * i], quads[2 * i + 1] }; }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % WARP;
    let firstFragment = workgroup.x * TILE_FRAGMENTS;
    let work = arguments.tiling.work<Weights>(workgroup.x);
    let count = work.end;
    if (firstFragment * 16 >= count)
        return;
    let myRow = (workgroup.y * ROW_WARPS + thread / WARP % ROW_WARPS) * ROW_FRAGMENTS * 16 + lane / 4 * 2;
    let myFragment = thread / WARP / ROW_WARPS * TOKEN_FRAGMENTS;

    Weights next[2 * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
        next[r] = work.load<Weights>(myRow + r / 2 * 16 + r % 2, lane % 4);
    let mine = arguments.staged + Share.distance(firstFragment * FRAGMENT + thread);
    let myToken = thread % TOKENS;
    let myScales = arguments.factors + (firstFragment + myToken / 16) * BLOCKS * 16 + myToken % 16;
    var share = Share(mine, 1);
    var tokenScale = myScales[min(1, BLOCKS - 1) * 16];
    Share(mine, 0).store(0, thread);
    tokenScales[myToken / 4][myToken % 4] = myScales[0];

    float4 sums[TOKEN_FRAGMENTS][2 * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint i = 0; i < TOKEN_FRAGMENTS * 2 * ROW_FRAGMENTS; i++)
        sums[i % TOKEN_FRAGMENTS][i / TOKEN_FRAGMENTS] = 0;

    [loop]
    for (uint block = 0; block < BLOCKS; block++)
    {
        LeftBytes left[ROW_FRAGMENTS][4];
        float rowScales[2 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint r = 0; r < ROW_FRAGMENTS; r++)
        {
            let near = RoundedGroup(next[2 * r].unpack(), thread);
            let far = RoundedGroup(next[2 * r + 1].unpack(), thread);
            rowScales[2 * r] = near.scale;
            rowScales[2 * r + 1] = far.scale;
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
                left[r][i] = LeftBytes(near.octet(i), far.octet(i));
        }
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            next[r] = work.load<Weights>(myRow + r / 2 * 16 + r % 2, 4 * (block + 1) + lane % 4);

        let buffer = block % 2;
        GroupMemoryBarrierWithGroupSync();
        tokenScales[((1 - buffer) * TOKENS + myToken) / 4][myToken % 4] = tokenScale;
        tokenScale = myScales[min(block + 2, BLOCKS - 1) * 16];
        share.store(1 - buffer, thread);
        share = Share(mine, block + 2);

        [ForceUnroll]
        for (uint t = 0; t < TOKEN_FRAGMENTS; t++)
        {
            IntegerSums products[ROW_FRAGMENTS];
            [ForceUnroll]
            for (uint r = 0; r < ROW_FRAGMENTS; r++)
                products[r] = IntegerSums(asint(WHOLE));
            [ForceUnroll]
            for (uint half = 0; half < 2; half++)
            {
                let at = (buffer * TILE_FRAGMENTS + myFragment + t) * 16 * PITCH + half * 4;
                RightBytes right[2] = { RightBytes.fromColumns(buffers, at, PITCH, thread), RightBytes.fromColumns(buffers, at + 2, PITCH, thread) };
                [ForceUnroll]
                for (uint i = 0; i < 2 * ROW_FRAGMENTS; i++)
                    products[i % ROW_FRAGMENTS].multiplyAdd(left[i % ROW_FRAGMENTS][2 * half + i / ROW_FRAGMENTS], right[i / ROW_FRAGMENTS], thread);
            }
            let scales = tokenScales[buffer * TOKENS / 4 + (myFragment + t) * 4 + lane % 4];
            [ForceUnroll]
            for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            {
                let line = products[r / 2].line(r % 2);
                let values = fma(asfloat(line), rowScales[r], -WHOLE * rowScales[r]);
                sums[t][r] = fma(values, scales, sums[t][r]);
            }
        }
    }

    [ForceUnroll]
    for (uint t = 0; t < TOKEN_FRAGMENTS; t++)
    {
        // All of a fragment's loads come before its stores, or each would wait for the store before it.
        let tokens = (firstFragment + myFragment + t) * 16 + lane % 4 * 2 + uint4(0, 1, 8, 9);
        uint2 fetched[4 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint i = 0; i < 4 * ROW_FRAGMENTS; i++)
            fetched[i] = arguments.fetch(min(tokens[i % 4], count - 1), myRow + i / 4 * 16);
        [ForceUnroll]
        for (uint i = 0; i < 4 * ROW_FRAGMENTS; i++)
        {
            let values = float2(sums[t][i / 4 * 2][i % 4], sums[t][i / 4 * 2 + 1][i % 4]);
            if (tokens[i % 4] < count)
                arguments.finish(tokens[i % 4], myRow + i / 4 * 16, values, fetched[i]);
        }
    }
}
