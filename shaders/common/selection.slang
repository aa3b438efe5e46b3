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

    /// The whole workgroup calls these, before its first `load` and before its first result. One of a token's
    /// workgroups `stores` what it has chosen.
    void choose(uint token, uint thread) {}
    void weigh(uint token, bool stores, uint thread) {}

    Weights load<Weights : IFormat>(uint token, uint row, uint group);

    /// The `token` and the `output` that an epilogue gets for a row.
    uint2 result(uint token, uint row);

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

    public Weights load<Weights : IFormat>(uint token, uint row, uint group)
    {
        return Weights.load(weights + row * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint token, uint row) { return { token, firstOutput + row }; }
}

/// A dense matrix with a LoRA, for one token. The octets of `up` alternate between the two rows, and go round the team's threads.
public struct Adapted : ISelection
{
    public static const bool FIXED = true;

    Dense dense;
    Up up;

    public override void choose(uint token, uint thread) { up.gather(thread, THREADS); }
    public override void weigh(uint token, bool stores, uint thread) { GroupMemoryBarrierWithGroupSync(); }

    public Weights load<Weights : IFormat>(uint token, uint row, uint group) { return dense.load<Weights>(token, row, group); }
    public uint2 result(uint token, uint row) { return dense.result(token, row); }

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

/// A token's USED experts, one above the other: they share the input, and each has a row of results. ROWS is even.
public struct Stacked<let ROWS : uint, let PER_BUFFER : uint, let USED : uint> : ISelection
{
    public static const bool FIXED = false;

    public Experts<ROWS, PER_BUFFER> experts;
    public uint* chosen;

    public Weights load<Weights : IFormat>(uint token, uint row, uint group)
    {
        let choice = row / 2 / (ROWS / 2);  // the same expression for both rows of a pair
        let matrix = experts.matrix<Weights>(chosenExpert(chosen, token * USED + choice), COLUMNS);
        return Weights.load(matrix + (row - choice * ROWS) * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint token, uint row) { return { token * USED + row / ROWS, row % ROWS }; }
}

/// The same, where each workgroup first routes the token for itself. That is quicker than waiting for a kernel that does.
public struct Routed<let ROWS : uint, let PER_BUFFER : uint, let USED : uint> : ISelection
{
    public static const bool FIXED = false;

    Experts<ROWS, PER_BUFFER> experts;
    Router router;

    property Stacked<ROWS, PER_BUFFER, USED> stacked { get { return { experts, router.chosen }; } }

    public override void choose(uint token, uint thread) { router.of(token).choose(thread); }

    public override void weigh(uint token, bool stores, uint thread)
    {
        router.of(token).weigh(stores, thread);
        GroupMemoryBarrierWithGroupSync();
    }

    /// The workgroup has only its own token's choices.
    public Weights load<Weights : IFormat>(uint token, uint row, uint group) { return stacked.load<Weights>(0, row, group); }
    public uint2 result(uint token, uint row) { return stacked.result(token, row); }
}

/// Side by side: each has WIDTH columns and an input of its own, and their results add up.
public struct Joined<let ROWS : uint, let PER_BUFFER : uint, let USED : uint, let WIDTH : uint> : ISelection
{
    public static const bool FIXED = false;

    Experts<ROWS, PER_BUFFER> experts;
    uint* chosen;

    public Weights load<Weights : IFormat>(uint token, uint row, uint group)
    {
        let groups = divideUp(WIDTH, GROUP);
        let matrix = experts.matrix<Weights>(chosen[token * USED + group / groups], WIDTH);
        return Weights.load(matrix + row * Weights.rowWords(WIDTH), WIDTH, group % groups);
    }

    public uint2 result(uint token, uint row) { return { token, row }; }
}
