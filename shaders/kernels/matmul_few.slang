// Up to 32 tokens through a linear layer, on the matrix hardware: several sequences' next tokens, or guesses.
//
// As for one token, the time is that of reading the weights, so the whole GPU must be loading. `matmul_registers` has
// a warp walk along whole rows, which leaves a matrix of 4,096 rows only 256 warps. Here the warps of a workgroup share
// the same 16 * ROW_FRAGMENTS rows, take turns along them 128 columns at a time, and add up at the end.
//
// The fragments are those of `matmul_registers`. No two warps of a workgroup want the same activations, so they come
// straight from the cache, and the loop has no barrier.
import common.fragments;
import common.matmul;

extern struct Weights : IFormat;
extern struct Element : IElement;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint ROW_FRAGMENTS;
/// A multiple of 8.
extern static const uint TOKENS;

[vk::push_constant] Matmul<Tiling, Epilogue> arguments;

static const uint TOKEN_FRAGMENTS = (TOKENS + 15) / 16;
static const uint WARPS = THREADS / WARP;
static const uint STEPS = (GROUPS + 3) / 4;
/// Pairs of results for 16 tokens, as [row fragment][one of a lane's four tokens][lane].
static const uint PAIRS = ROW_FRAGMENTS * 4 * WARP;

groupshared float2 partialSums[WARPS * PAIRS];

/// One group of a token's activations. Tokens past the batch read the last one again, which costs no traffic.
struct Group
{
    uint4 octets[4];

    __init(uint token, uint count, uint step, uint lane)
    {
        let row = min(token, count - 1);
        let first = arguments.staged + 4 * ((row / 16 * STEPS + step) * 256 + row % 16 * 4 + lane % 4);
        [ForceUnroll]
        for (uint i = 0; i < 4; i++)
            octets[i] = load4(first + 4 * 64 * i);
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % WARP;
    let warp = thread / WARP;
    let work = arguments.tiling.work<Weights>(0);
    let firstRow = workgroup.y * ROW_FRAGMENTS * 16;
    let myRow = firstRow + lane / 4 * 2;

    Weights next[2 * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
        next[r] = work.load<Weights>(myRow + r / 2 * 16 + r % 2, 4 * warp + lane % 4);
    Sums sums[TOKEN_FRAGMENTS * ROW_FRAGMENTS];
    [ForceUnroll]
    for (uint i = 0; i < TOKEN_FRAGMENTS * ROW_FRAGMENTS; i++)
        sums[i] = Sums.zero();

    // Every warp takes as many turns. One that has run out multiplies by zeros.
    [loop]
    for (uint first = 0; first < STEPS; first += WARPS)
    {
        let step = first + warp;
        let kept = STEPS % WARPS == 0 || step < STEPS ? ~0u : 0;
        Group inputs[TOKENS / 8];  // loads come back in order, so these must not queue behind the next weights
        [ForceUnroll]
        for (uint i = 0; i < TOKENS / 8; i++)
            inputs[i] = Group(8 * i + lane / 4, work.end, min(step, STEPS - 1), lane);
        Weights.Unpacked weights[2 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            weights[r] = next[r].unpack();
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            next[r] = work.load<Weights>(myRow + r / 2 * 16 + r % 2, 4 * (step + WARPS) + lane % 4);

        [ForceUnroll]
        for (uint quad = 0; quad < 8; quad++)
        {
            Left<Element> left[ROW_FRAGMENTS];
            [ForceUnroll]
            for (uint r = 0; r < ROW_FRAGMENTS; r++)
                left[r] = Left<Element>(uint4(Element.quad(weights[2 * r], quad), Element.quad(weights[2 * r + 1], quad)));
            [ForceUnroll]
            for (uint t = 0; t < TOKEN_FRAGMENTS; t++)
            {
                let near = inputs[2 * t].octets[quad / 2];
                let far = inputs[min(2 * t + 1, TOKENS / 8 - 1)].octets[quad / 2];
                let right = Right<Element>((quad % 2 == 0 ? uint4(near.xy, far.xy) : uint4(near.zw, far.zw)) & kept);
                [ForceUnroll]
                for (uint r = 0; r < ROW_FRAGMENTS; r++)
                    sums[t * ROW_FRAGMENTS + r].multiplyAdd(left[r], right, thread);
            }
        }
    }

    [ForceUnroll]
    for (uint t = 0; t < TOKEN_FRAGMENTS; t++)
    {
        if (t > 0)
            GroupMemoryBarrierWithGroupSync();
        [ForceUnroll]
        for (uint i = 0; i < 4 * ROW_FRAGMENTS; i++)
        {
            let fragment = sums[t * ROW_FRAGMENTS + i / 4];
            partialSums[warp * PAIRS + i * WARP + lane] = float2(fragment.line(0)[i % 4], fragment.line(1)[i % 4]);
        }
        GroupMemoryBarrierWithGroupSync();
        for (uint i = warp; i < 4 * ROW_FRAGMENTS; i += WARPS)
        {
            let token = 16 * t + lane % 4 * 2 + i % 2 + i / 2 % 2 * 8;
            let row = myRow + i / 4 * 16;
            if (token >= work.end)
                continue;
            let fetched = arguments.fetch(token, row);
            float2 total = 0;
            [ForceUnroll]
            for (uint other = 0; other < WARPS; other++)
                total += partialSums[other * PAIRS + i * WARP + lane];
            arguments.finish(token, row, total * arguments.factors[token], fetched);
        }
    }
}
