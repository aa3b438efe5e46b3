// Makes one row of each sequence's rows: their mean, the last, or else the first.
//
// A workgroup has 32 columns of one sequence. Eight threads read those of a row, and such teams take the rows in turn.
import common.batch;
import common.reduce;
import common.subgroup;
import common.words;

extern static const uint STRIDE;
extern static const bool MEAN;
extern static const bool LAST;

struct Arguments
{
    /// It counts the sequences.
    Batch* batch;
    uint* chunks;
    float* rows;
    float* pooled;
};
[vk::push_constant] Arguments arguments;

groupshared float4 sums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    if (workgroup.y >= arguments.batch->count)
        return;
    let chunk = loadChunk(arguments.chunks, workgroup.y);
    let first = chunk.firstRow + (LAST ? chunk.rows - 1 : 0);
    let count = MEAN ? chunk.rows : 1;
    let column = 32 * workgroup.x + 4 * (thread % 8);

    var sum = float4(0);
    for (uint row = thread / 8; row < count; row += THREADS / 8)
        sum += load4(arguments.rows + (first + row) * STRIDE + column);
    sum = reduce<Sum, 8, THREADS>(sum, thread, sums);
    if (thread < 8)
        store4(arguments.pooled + workgroup.y * STRIDE + column, sum / count);
}
