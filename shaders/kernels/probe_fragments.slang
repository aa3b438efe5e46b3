// Finds out which thread holds which element of a 16 x 16 cooperative matrix: loads the numbers 0 to 255, as
// line * 16 + place, into a matrix of each use, and writes out what each of one warp's threads got.
import common.subgroup;

using namespace linalg;

struct Arguments
{
    /// [use][lane][8]
    float* elements;
};
[vk::push_constant] Arguments arguments;

groupshared half halves[256];
groupshared float floats[256];

[ForceInline]
void report<T : __BuiltinFloatingPointType, let USE : CoopMatMatrixUse>(
    CoopMat<T, MemoryScope.Subgroup, 16, 16, USE> matrix, uint use, uint lane)
{
    [ForceUnroll]
    for (int i = 0; i < 8; i++)
        arguments.elements[(use * 32 + lane) * 8 + i] = __realCast<float>(matrix[i]);
}

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let lane = threadIndex(localIndex);
    for (uint i = lane; i < 256; i += THREADS)
    {
        halves[i] = half(i);
        floats[i] = i;
    }
    GroupMemoryBarrierWithGroupSync();
    typealias Left = CoopMat<half, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixA>;
    typealias Right = CoopMat<half, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixB>;
    typealias Sums = CoopMat<float, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;
    report(Left.Load<CoopMatMatrixLayout.RowMajor>(halves, 0, 16), 0, lane);
    report(Right.Load<CoopMatMatrixLayout.ColumnMajor>(halves, 0, 16), 1, lane);
    report(Sums.Load<CoopMatMatrixLayout.RowMajor>(floats, 0, 16), 2, lane);
}
