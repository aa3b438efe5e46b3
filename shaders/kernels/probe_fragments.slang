// Finds out which thread holds which element of a 16 x 16 cooperative matrix: loads the numbers 0 to 255, as
// line * 16 + place, into a matrix of each use, and writes out what each of one warp's threads got.
import common.elements;
import common.subgroup;
import common.words;

using namespace linalg;

extern struct Element : IElement;

struct Arguments
{
    /// [use][lane][8]
    float* elements;
};
[vk::push_constant] Arguments arguments;

groupshared uint words[128];
groupshared float floats[256];

[ForceInline]
void report<E : IElement, let USE : CoopMatMatrixUse, let LAYOUT : CoopMatMatrixLayout>(float* elements)
{
    let matrix = CoopMat<E.Scalar, MemoryScope.Subgroup, 16, 16, USE>.Load<LAYOUT>(words, 0, 8);
    [ForceUnroll]
    for (int i = 0; i < 8; i += 2)
        store2(elements + i, E.unpack(E.join(matrix[i], matrix[i + 1])));
}

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let lane = threadIndex(localIndex);
    for (uint i = lane; i < 256; i += THREADS)
        floats[i] = i;
    for (uint i = lane; i < 128; i += THREADS)
        words[i] = Element.pack(float2(2 * i, 2 * i + 1));
    GroupMemoryBarrierWithGroupSync();

    let mine = arguments.elements + lane * 8;
    report<Element, CoopMatMatrixUse.MatrixA, CoopMatMatrixLayout.RowMajor>(mine);
    report<Element, CoopMatMatrixUse.MatrixB, CoopMatMatrixLayout.ColumnMajor>(mine + 256);
    typealias Sums = CoopMat<float, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;
    let sums = Sums.Load<CoopMatMatrixLayout.RowMajor>(floats, 0, 16);
    [ForceUnroll]
    for (int i = 0; i < 8; i++)
        mine[512 + i] = sums[i];
}
