// Writes a matrix as multiplications see it: through `halves`, and through `codes` and `affine`.
// A workgroup for each row, and a thread for each group.
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;
extern static const uint COLUMNS;

struct Arguments
{
    uint* weights;
    float* fromHalves;
    float* fromCodes;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 row: SV_GroupID, uint group: SV_GroupIndex)
{
    let groups = divideUp(COLUMNS, GROUP);
    if (group >= groups)
        return;
    let weights = Weights.load(arguments.weights + row.x * Weights.rowWords(COLUMNS), COLUMNS, group).unpack();
    [ForceUnroll]
    for (uint quad = 0; quad < QUADS; quad++)
    {
        let at = (row.x * groups + group) * GROUP + quad * 4;
        let pairs = weights.halves(quad);
        let terms = weights.affine(quad / 4);
        store4(arguments.fromHalves + at, float4(unpackHalves(pairs.x), unpackHalves(pairs.y)).xzyw);
        store4(arguments.fromCodes + at, float4(signedBytes(weights.codes(quad))) * terms.x + terms.y);
    }
}
