// A linear layer with few results, on the matrix hardware: several sequences' next tokens, one sequence's
// drafts, or any number of tokens through a matrix of few rows, such as a router.
//
// As for one token, the time is that of reading the weights, so the whole GPU must be loading. `matmul_registers` has
// a warp walk along whole rows, which leaves a matrix of 4,096 rows only 256 warps. Here the warps of a workgroup share
// the same 16 * ROW_FRAGMENTS rows, take turns along them 128 columns at a time, and add up at the end.
//
// The fragments are those of `matmul_registers`. No two warps of a workgroup want the same activations, so they come
// straight from the cache, and the loop has no barrier. Nothing is loaded ahead: the registers do more as further warps.
import common.counters;
import common.fragments;
import common.matmul;

extern struct Dependency : IDependency = Barriers;
extern struct Weights : IFormat;
extern struct Element : IElement;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint ROW_FRAGMENTS;
/// Of a workgroup: 4, 8, 16 or 32.
extern static const uint TOKENS;

struct Arguments
{
    Dependency dependency;
    Matmul<Tiling, Epilogue> matmul;
};
[vk::push_constant] Arguments pushed;
property Matmul<Tiling, Epilogue> arguments { get { return pushed.matmul; } }

static const uint TOKEN_FRAGMENTS = (TOKENS + 15) / 16;
static const uint TOKEN_OCTETS = (TOKENS + 7) / 8;
static const uint WARPS = THREADS / WARP;
static const uint STEPS = (GROUPS + 3) / 4;
/// Pairs of results for 16 tokens, as [row fragment][one of a lane's four tokens][lane].
static const uint PAIRS = ROW_FRAGMENTS * 4 * WARP;

groupshared float2 partialSums[WARPS * PAIRS];

/// One group of a token's activations. Past the batch they may be anything, and their results are dropped.
struct Group
{
    uint4 octets[4];

    /// Four lanes have each token, from number `tokens` on.
    __init(uint tokens, uint lane, uint step)
    {
        let first = arguments.staged + 4 * (step * 256 + lane) + 4 * (tokens / 16 * STEPS * 256 + tokens % 16 * 4);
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
    let work = arguments.tiling.work<Weights>(workgroup.x);
    let firstToken = workgroup.x * TOKENS;
    if (Tiling.SPARSE && firstToken >= work.end)  // otherwise the weights' loads would wait for this for nothing
        return pushed.dependency.signal(thread);
    let myRow = workgroup.y * ROW_FRAGMENTS * 16 + lane / 4 * 2;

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
        Weights loaded[2 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            loaded[r] = work.load<Weights>(myRow + r / 2 * 16 + r % 2, 4 * step + lane % 4);
        if (first == 0)
            pushed.dependency.wait(thread);
        Weights.Unpacked weights[2 * ROW_FRAGMENTS];
        [ForceUnroll]
        for (uint r = 0; r < 2 * ROW_FRAGMENTS; r++)
            weights[r] = loaded[r].unpack();
        Group inputs[TOKEN_OCTETS];
        [ForceUnroll]
        for (uint i = 0; i < TOKEN_OCTETS; i++)
            inputs[i] = Group(firstToken + 8 * i, lane % (4 * min(TOKENS, 8)), min(step, STEPS - 1));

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
                let far = inputs[min(2 * t + 1, TOKEN_OCTETS - 1)].octets[quad / 2];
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
            let token = firstToken + 16 * t + lane % 4 * 2 + i % 2 + i / 2 % 2 * 8;
            let row = myRow + i / 4 * 16;
            if (token >= min(work.end, firstToken + TOKENS))
                continue;
            let fetched = arguments.fetch(token, row);
            float2 total = 0;
            [ForceUnroll]
            for (uint other = 0; other < WARPS; other++)
                total += partialSums[other * PAIRS + i * WARP + lane];
            arguments.finish(token, row, roundedProduct(total, arguments.factors[token]), fetched);
        }
    }
    pushed.dependency.signal(thread);
}
