// How the matmul kernels multiply each head by a matrix of its own.
module head_tiling;

import common.matmul;

/// The staged rows are sorted by head, as `order_heads` places them: each head has TILES tiles of TOKENS tokens.
public struct ByHead<let TILES : uint, let TOKENS : uint> : ITiling
{
    public static const bool SPARSE = true;
    static const uint SPACING = TILES * TOKENS;

    Batch* batch;
    /// The heads' matrices, one after the other.
    uint* weights;

    public Work work<Weights : IFormat>(uint tile)
    {
        return { weights + tile / TILES * ROWS * Weights.rowWords(COLUMNS), tile / TILES * SPACING + batch->count };
    }

    public uint2 result(uint staged, uint row) { return { staged % SPACING, staged / SPACING * ROWS + row }; }
}
