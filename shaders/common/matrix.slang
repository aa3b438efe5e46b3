// Cooperative matrices in the shape that the device reports: [M, K] times [K, N], summed in floats.
// A subgroup holds each one together, and which thread has which element is the driver's secret.
module matrix;

__exported import common.elements;

using namespace linalg;

public extern static const uint MATRIX_M;
public extern static const uint MATRIX_N;
public extern static const uint MATRIX_K;

public typealias LeftMatrix<E : IElement> = CoopMat<E.Scalar, MemoryScope.Subgroup, MATRIX_M, MATRIX_K, CoopMatMatrixUse.MatrixA>;
public typealias RightMatrix<E : IElement> = CoopMat<E.Scalar, MemoryScope.Subgroup, MATRIX_K, MATRIX_N, CoopMatMatrixUse.MatrixB>;
public typealias SumMatrix = CoopMat<float, MemoryScope.Subgroup, MATRIX_M, MATRIX_N, CoopMatMatrixUse.MatrixAccumulator>;

public static const CoopMatMatrixLayout BY_ROWS = CoopMatMatrixLayout.RowMajor;
public static const CoopMatMatrixLayout BY_COLUMNS = CoopMatMatrixLayout.ColumnMajor;

[ForceInline]
public SumMatrix multiplyAdd<E : IElement>(LeftMatrix<E> left, RightMatrix<E> right, SumMatrix sums)
{
    return coopMatMulAdd<float, false>(left, right, sums);
}
