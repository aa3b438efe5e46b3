// The matrix that `matvec` multiplies by. A token's chosen experts, put together, are one matrix like any other.
module selection;

import common.activations;
import common.experts;
import common.low_rank;
import common.routing;
import common.subgroup;
import common.words;
import formats.format;

public interface ISelection
{
    /// Whether the rows are the same for every token, so that `load` may come before all else.
    static const bool FIXED;

    /// The whole workgroup calls these, before its first `load` and before its first result.
    void choose(uint thread) {}
    void weigh(uint workgroup, uint thread) {}

    Weights load<Weights : IFormat>(uint row, uint group);

    /// The `token` and the `output` that an epilogue gets for a row.
    uint2 result(uint row);

    /// A thread's share of what a LoRA adds to a pair of rows, where a team of threads has the pair. The first of these
    /// starts the loads, and the second takes what they gave.
    uint4 fetchUpdate(uint2 rows, uint lane) { return uint4(0); }
    void addUpdate(uint2 rows, uint lane, uint team, uint4 fetched, inout float2 sums) {}
}

public struct Dense : ISelection
{
    public static const bool FIXED = true;

    uint* weights;
    /// The layer's output that row 0 gives: a layer whose tensors differ in format is several dispatches.
    uint firstOutput;

    public Weights load<Weights : IFormat>(uint row, uint group)
    {
        return Weights.load(weights + row * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint row) { return { 0, firstOutput + row }; }
}

/// A dense matrix with a LoRA. The octets of `up` alternate between the two rows, and go round the team's threads.
public struct Adapted : ISelection
{
    public static const bool FIXED = true;

    Dense dense;
    Up up;

    public override void choose(uint thread) { up.gather(thread, THREADS); }
    public override void weigh(uint workgroup, uint thread) { GroupMemoryBarrierWithGroupSync(); }

    public Weights load<Weights : IFormat>(uint row, uint group) { return dense.load<Weights>(row, group); }
    public uint2 result(uint row) { return dense.result(row); }

    public override uint4 fetchUpdate(uint2 rows, uint item)
    {
        return up.load(dense.firstOutput + (item % 2 == 0 ? rows.x : rows.y), min(item / 2, UP_OCTETS - 1));
    }

    public override void addUpdate(uint2 rows, uint lane, uint team, uint4 fetched, inout float2 sums)
    {
        for (uint item = lane; item < 2 * UP_OCTETS; item += team)
        {
            let product = Up.times(item == lane ? fetched : fetchUpdate(rows, item), item / 2);
            sums += item % 2 == 0 ? float2(product, 0) : float2(0, product);
        }
    }
}

/// One above the other: they share the input, and each has a row of results. ROWS is even.
public struct Stacked<let ROWS : uint, let PER_BUFFER : uint> : ISelection
{
    public static const bool FIXED = false;

    Experts<ROWS, PER_BUFFER> experts;
    uint* chosen;

    public Weights load<Weights : IFormat>(uint row, uint group)
    {
        let choice = row / 2 / (ROWS / 2);  // the same expression for both rows of a pair
        let matrix = experts.matrix<Weights>(chosenExpert(chosen, choice), COLUMNS);
        return Weights.load(matrix + (row - choice * ROWS) * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint row) { return { row / ROWS, row % ROWS }; }
}

/// The same, where each workgroup first routes the token for itself. That is quicker than waiting for a kernel that does.
public struct Routed<let ROWS : uint, let PER_BUFFER : uint> : ISelection
{
    public static const bool FIXED = false;

    Stacked<ROWS, PER_BUFFER> stacked;
    Router router;

    public override void choose(uint thread) { router.choose(thread); }

    public override void weigh(uint workgroup, uint thread)
    {
        router.weigh(workgroup == 0, thread);
        GroupMemoryBarrierWithGroupSync();
    }

    public Weights load<Weights : IFormat>(uint row, uint group) { return stacked.load<Weights>(row, group); }
    public uint2 result(uint row) { return stacked.result(row); }
}

/// Side by side: each has WIDTH columns and an input of its own, and their results add up.
public struct Joined<let ROWS : uint, let PER_BUFFER : uint, let WIDTH : uint> : ISelection
{
    public static const bool FIXED = false;

    Experts<ROWS, PER_BUFFER> experts;
    uint* chosen;

    public Weights load<Weights : IFormat>(uint row, uint group)
    {
        let groups = divideUp(WIDTH, GROUP);
        let matrix = experts.matrix<Weights>(chosen[group / groups], WIDTH);
        return Weights.load(matrix + row * Weights.rowWords(WIDTH), WIDTH, group % groups);
    }

    public uint2 result(uint row) { return { 0, row }; }
}
