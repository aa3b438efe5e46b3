// Cooperative matrices in the shape that the device reports: [M, K] halves times [K, N] halves, summed in floats.
// A subgroup holds each one together, and which thread has which element is the driver's secret.
module matrix;

using namespace linalg;

public extern static const uint MATRIX_M;
public extern static const uint MATRIX_N;
public extern static const uint MATRIX_K;

public typealias LeftMatrix = CoopMat<half, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
public typealias RightMatrix = CoopMat<half, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
public typealias SumMatrix = CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;

public static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
public static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

[ForceInline]
public SumMatrix multiplyAdd(LeftMatrix left, RightMatrix right, SumMatrix sums)
{
    return coopMatMulAdd<float, false>(left, right, sums);
}
