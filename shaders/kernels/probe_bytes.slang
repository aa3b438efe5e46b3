// Multiplies two matrices of bytes as `byte_fragments` says that lanes hold them. The host compares the result.
import common.byte_fragments;
import common.subgroup;
import common.words;

struct Arguments
{
    /// [left, right][line][32 bytes]
    uint* operands;
    /// [line of the left][line of the right]
    uint* products;
};
[vk::push_constant] Arguments arguments;

groupshared uint4 right[WARP];

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let lane = threadIndex(localIndex);
    right[lane] = load4(arguments.operands + 128 + 4 * lane);
    GroupMemoryBarrierWithGroupSync();
    let mine = arguments.operands + lane / 4 * 8 + lane % 4;
    var sums = IntegerSums(0);
    sums.multiplyAdd(LeftBytes(uint2(mine[0], mine[4]), uint2(mine[64], mine[68])), RightBytes.fromColumns(right, 0, 2, lane), lane);
    [ForceUnroll]
    for (uint i = 0; i < 2; i++)
    {
        let at = arguments.products + (lane / 4 + 8 * i) * 16 + lane % 4 * 2;
        store2(at, uint2(sums.line(i).xy));
        store2(at + 8, uint2(sums.line(i).zw));
    }
}
