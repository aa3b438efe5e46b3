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

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let lane = threadIndex(localIndex);
    let mine = arguments.operands + 2 * lane;
    var sums = IntegerSums(0);
    sums.multiplyAdd(LeftBytes(load2(mine), load2(mine + 64)), RightBytes(load2(mine + 128), load2(mine + 192)), lane);
    [ForceUnroll]
    for (uint i = 0; i < 2; i++)
    {
        let at = arguments.products + (lane / 4 + 8 * i) * 16 + lane % 4 * 2;
        store2(at, uint2(sums.line(i).xy));
        store2(at + 8, uint2(sums.line(i).zw));
    }
}
