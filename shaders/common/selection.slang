// The matrix that `matvec` multiplies by. A token's chosen experts, put together, are one matrix like any other.
module selection;

import common.activations;
import common.experts;
import common.words;
import formats.format;

public interface ISelection
{
    Weights load<Weights : IFormat>(uint row, uint group);

    /// The `token` and the `output` that an epilogue gets for a row.
    uint2 result(uint row);
}

public struct Dense : ISelection
{
    uint* weights;
    /// The layer's output that row 0 gives: a layer whose tensors differ in format is several dispatches.
    uint firstOutput;

    public Weights load<Weights : IFormat>(uint row, uint group)
    {
        return Weights.load(weights + row * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint row) { return { 0, firstOutput + row }; }
}

/// One above the other: they share the input, and each has a row of results. ROWS is even.
public struct Stacked<let ROWS : uint, let PER_BUFFER : uint> : ISelection
{
    Experts<ROWS, PER_BUFFER> experts;
    uint* chosen;

    public Weights load<Weights : IFormat>(uint row, uint group)
    {
        let choice = row / 2 / (ROWS / 2);  // the same expression for both rows of a pair
        let matrix = experts.matrix<Weights>(chosen[choice], COLUMNS);
        return Weights.load(matrix + (row - choice * ROWS) * Weights.rowWords(COLUMNS), COLUMNS, group);
    }

    public uint2 result(uint row) { return { row / ROWS, row % ROWS }; }
}

/// Side by side: each has WIDTH columns and an input of its own, and their results add up.
public struct Joined<let ROWS : uint, let PER_BUFFER : uint, let WIDTH : uint> : ISelection
{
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
