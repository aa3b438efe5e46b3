// Shows whether a device multiplies cooperative matrices rightly. One subgroup adds one product to zero twice, and
// loads and stores as `matmul_coopmat.slang` does.
import common.matrix;
import common.subgroup;
import common.words;

struct Arguments
{
    /// Halves, as [M][K] and [N][K].
    uint* left;
    uint* right;
    /// [N][M]
    float* output;
};
[vk::push_constant] Arguments arguments;

static const uint PITCH = MATRIX_K / 8;

groupshared uint4 leftTile[MATRIX_M * PITCH];
groupshared uint4 rightTile[MATRIX_N * PITCH];
groupshared float results[MATRIX_M * MATRIX_N];

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    for (uint octet = thread; octet < MATRIX_M * PITCH; octet += THREADS)
        leftTile[octet] = load4(arguments.left + 4 * octet);
    for (uint octet = thread; octet < MATRIX_N * PITCH; octet += THREADS)
        rightTile[octet] = load4(arguments.right + 4 * octet);
    GroupMemoryBarrierWithGroupSync();

    let left = LeftMatrix<HalfElement>.Load<BY_ROWS>(leftTile, 0, PITCH);
    let right = RightMatrix<HalfElement>.Load<BY_COLUMNS>(rightTile, 0, PITCH);
    let once = multiplyAdd<HalfElement>(left, right, SumMatrix(0.0));
    multiplyAdd<HalfElement>(left, right, once).Store<BY_COLUMNS>(results, 0, MATRIX_M);
    GroupMemoryBarrierWithGroupSync();

    for (uint at = thread; at < MATRIX_M * MATRIX_N; at += THREADS)
        arguments.output[at] = results[at];
}
