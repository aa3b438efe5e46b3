// A few tokens through a linear layer, with float or int8-dot arithmetic: for GPUs that `matmul_few` can't run on.
//
// As in `matvec`, a *team* of TEAM threads takes 2 * PAIRS rows, a thread multiplies every TEAM-th group of each, and
// the team adds up. A group is decoded once for TOKENS tokens, whose staged activations come from the cache.
import common.matmul;
import common.operands;
import common.reduce;

extern struct Weights : IFormat;
extern struct Operand : IOperand;
extern struct Tiling : ITiling;
extern struct Epilogue : IEpilogue;
extern static const uint TEAM;
extern static const uint PAIRS;
extern static const uint TOKENS;

[vk::push_constant] Matmul<Tiling, Epilogue> arguments;

groupshared float2 partialSums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let lane = thread % TEAM;
    let firstToken = workgroup.x * TOKENS;
    let firstRow = (workgroup.y * THREADS + thread) / TEAM * 2 * PAIRS;
    let work = arguments.tiling.work<Weights>(workgroup.x);
    if (firstToken >= work.end)
        return;

    float2 sums[TOKENS * PAIRS];
    [ForceUnroll]
    for (uint i = 0; i < TOKENS * PAIRS; i++)
        sums[i] = 0;

    [loop]
    for (uint group = lane; group < GROUPS; group += TEAM)
    {
        Weights.Unpacked weights[2 * PAIRS];
        [ForceUnroll]
        for (uint r = 0; r < 2 * PAIRS; r++)
            weights[r] = work.load<Weights>(firstRow + r, group).unpack();
        [ForceUnroll]
        for (uint part = 0; part < Operand.PARTS; part++)
        {
            Operand decoded[2 * PAIRS];
            [ForceUnroll]
            for (uint r = 0; r < 2 * PAIRS; r++)
                decoded[r] = Operand.decode(weights[r], part);
            [ForceUnroll]
            for (uint t = 0; t < TOKENS; t++)
            {
                let token = min(firstToken + t, work.end - 1);
                let x = Operand.load(DevicePieces(arguments.staged, Operand.PIECES, token, group), part);
                [ForceUnroll]
                for (uint r = 0; r < 2 * PAIRS; r++)
                    sums[t * PAIRS + r / 2][r % 2] = decoded[r].multiplyAdd(x, sums[t * PAIRS + r / 2][r % 2]);
            }
        }
    }

    // Every thread gets every total, so each keeps a different one, and their epilogues run side by side.
    float2 mine = 0;
    [ForceUnroll]
    for (uint i = 0; i < TOKENS * PAIRS; i++)
    {
        let total = reduce<Sum, 1, TEAM>(sums[i], thread, partialSums);
        mine = i % TEAM == lane ? total : mine;
        if (i % TEAM == TEAM - 1 || i == TOKENS * PAIRS - 1)
        {
            let kept = i - i % TEAM + lane;
            let token = firstToken + kept / PAIRS;
            let row = firstRow + kept % PAIRS * 2;
            if (kept <= i && token < work.end)
                arguments.finish(token, row, mine * arguments.factors[token], arguments.fetch(token, row));
        }
    }
}
