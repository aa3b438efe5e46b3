// 16 x 16 cooperative matrices whose order of elements is known, so that threads can fill and read them in registers.
//
// Vulkan keeps the order secret, so the host probes it, and uses these types only if it is this one. Of a warp's 32
// lanes, lane 4g + t holds four pairs: pair (i, j) is at *line* g + 8i, places 2t + 8j and 2t + 8j + 1. A line is a row
// of a left matrix or of the sums, and a column of a right matrix. A `uint4` is the four pairs as words, at 2i + j.
module fragments;

__exported import common.elements;

using namespace linalg;

/// For each use, hexadecimal digit 2i + j says which pair of the thread's elements is pair (i, j).
public extern static const uint LEFT_ORDER;
public extern static const uint RIGHT_ORDER;
public extern static const uint SUM_ORDER;

public static const uint WARP = 32;

typealias Operand<E : IElement, let USE : CoopMatMatrixUse> = CoopMat<E.Scalar, MemoryScope.Subgroup, 16, 16, USE>;
typealias Floats = CoopMat<float, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;

int element(uint order, uint pair) { return int(2 * (order >> 4 * pair & 3)); }

[ForceInline]
Operand<E, USE> fill<E : IElement, let USE : CoopMatMatrixUse>(uint order, uint4 pairs)
{
    var filled = Operand<E, USE>(E.split(0).x);
    [ForceUnroll]
    for (uint pair = 0; pair < 4; pair++)
    {
        let halves = E.split(pairs[pair]);
        filled[element(order, pair)] = halves.x;
        filled[element(order, pair) + 1] = halves.y;
    }
    return filled;
}

public struct Left<E : IElement>
{
    Operand<E, CoopMatMatrixUse.MatrixA> matrix;

    [ForceInline]
    public __init(uint4 pairs) { matrix = fill<E, CoopMatMatrixUse.MatrixA>(LEFT_ORDER, pairs); }
}

public struct Right<E : IElement>
{
    Operand<E, CoopMatMatrixUse.MatrixB> matrix;

    [ForceInline]
    public __init(uint4 pairs) { matrix = fill<E, CoopMatMatrixUse.MatrixB>(RIGHT_ORDER, pairs); }

    /// From shared memory, where each column is two octets from `first + column * pitch`.
    [ForceInline]
    public static This fromColumns<let SIZE : int>(__constref groupshared uint4 octets[SIZE], uint first, uint pitch, uint thread)
    {
        This loaded;
        loaded.matrix = Operand<E, CoopMatMatrixUse.MatrixB>.Load<CoopMatMatrixLayout.ColumnMajor>(octets, first, pitch);
        return loaded;
    }

    /// The same where each row is.
    [ForceInline]
    public static This fromRows<let SIZE : int>(__constref groupshared uint4 octets[SIZE], uint first, uint pitch, uint thread)
    {
        This loaded;
        loaded.matrix = Operand<E, CoopMatMatrixUse.MatrixB>.Load<CoopMatMatrixLayout.RowMajor>(octets, first, pitch);
        return loaded;
    }
}

public struct Sums
{
    Floats matrix;

    [ForceInline]
    public static Sums zero()
    {
        Sums sums;
        sums.matrix = Floats(0.0);
        return sums;
    }

    /// The thread's four values on line g + 8i: pair (i, 0), then pair (i, 1).
    [ForceInline]
    public float4 line(uint i)
    {
        let first = element(SUM_ORDER, 2 * i);
        let second = element(SUM_ORDER, 2 * i + 1);
        return { matrix[first], matrix[first + 1], matrix[second], matrix[second + 1] };
    }

    [ForceInline, mutating]
    public void scaleLines(float2 factors)
    {
        [ForceUnroll]
        for (uint i = 0; i < 8; i++)
            matrix[element(SUM_ORDER, i / 2) + int(i % 2)] *= factors[i / 4];
    }

    [ForceInline, mutating]
    public void multiplyAdd<E : IElement>(Left<E> left, Right<E> right, uint thread)
    {
        matrix = coopMatMulAdd<float, false>(left.matrix, right.matrix, matrix);
    }
}
