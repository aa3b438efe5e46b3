// Cooperative matrices of signed bytes, [16, 32] times [32, 16], which threads fill and read in registers.
//
// They are `fragments` with a quad of bytes in place of each pair of halves. The host uses them only where a probe
// has multiplied two such matrices rightly.
module byte_fragments;

using namespace linalg;

public static const uint WARP = 32;

typealias Operand<let ROWS : int, let COLUMNS : int, let USE : CoopMatMatrixUse> = CoopMat<int8_t, MemoryScope.Subgroup, ROWS, COLUMNS, USE>;
typealias Integers = CoopMat<int, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;

/// Lane 4g + t has two quads of line g, and the same two of line g + 8.
public struct LeftBytes
{
    Operand<16, 32, CoopMatMatrixUse.MatrixA> matrix;

    [ForceInline]
    public __init(uint2 near, uint2 far)
    {
        matrix = Operand<16, 32, CoopMatMatrixUse.MatrixA>(int8_t(0));
        [ForceUnroll]
        for (int quad = 0; quad < 4; quad++)
        {
            let word = uint4(near, far)[quad];
            let bytes = spirv_asm { result:$$vector<int8_t, 4> = OpBitcast $word; };
            [ForceUnroll]
            for (int i = 0; i < 4; i++)
                matrix[4 * quad + i] = bytes[i];
        }
    }
}

public struct RightBytes
{
    Operand<32, 16, CoopMatMatrixUse.MatrixB> matrix;

    /// From shared memory, where each column is two pieces from `first + column * pitch`. The first piece has the first
    /// quad of each of the four lanes that hold a line of the left matrix, and the second has their second.
    [ForceInline]
    public static This fromColumns<let SIZE : int>(__constref groupshared uint4 pieces[SIZE], uint first, uint pitch, uint thread)
    {
        This loaded;
        loaded.matrix = Operand<32, 16, CoopMatMatrixUse.MatrixB>.Load<CoopMatMatrixLayout.ColumnMajor>(pieces, first, pitch);
        return loaded;
    }
}

public struct IntegerSums
{
    Integers matrix;

    [ForceInline]
    public __init(int start) { matrix = Integers(start); }

    /// The thread's four values on line g + 8i, at places 2t, 2t + 1, 2t + 8 and 2t + 9.
    [ForceInline]
    public int4 line(int i) { return { matrix[4 * i], matrix[4 * i + 1], matrix[4 * i + 2], matrix[4 * i + 3] }; }

    [ForceInline, mutating]
    public void multiplyAdd(LeftBytes left, RightBytes right, uint thread)
    {
        matrix = coopMatMulAdd<int, false>(left.matrix, right.matrix, matrix);
    }
}
