// What the kernels that take many tokens through a linear layer have in common.
module matmul;

__exported import common.activations;
__exported import common.batch;
__exported import common.epilogues;
__exported import common.subgroup;
__exported import common.words;
__exported import formats.weights;

public extern static const uint ROWS;

public struct Matmul<Weights : IFormat, Epilogue : IEpilogue>
{
    public Batch* batch;
    public uint* staged;
    /// For each token, what undoes the scaling of its staged row and completes its norm.
    public float* factors;
    public uint* weights;
    /// The layer's output that row 0 gives: a layer whose tensors differ in format is several dispatches.
    public uint firstOutput;
    public Epilogue epilogue;

    /// Past the matrix's edges this gives its last row or group again: the results are dropped, or the inputs zero.
    public Weights load(uint row, uint group)
    {
        return Weights.load(weights + min(row, ROWS - 1) * Weights.rowWords(COLUMNS), COLUMNS, min(group, GROUPS - 1));
    }

    public uint2 fetch(uint token, uint row) { return epilogue.fetch(token, firstOutput + min(row, (ROWS - 1) & ~1u)); }

    /// For rows `row` and `row + 1`. `token` must be in the batch.
    public void finish(uint token, uint row, float2 values, uint2 fetched)
    {
        if (row < ROWS)
            epilogue.finish(token, firstOutput + row, values, fetched);
    }
}
