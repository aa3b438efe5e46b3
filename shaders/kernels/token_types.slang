// Adds the embedding of each token's type, which tells BERT a query from a document. A thread for each four values.
import common.batch;
import common.subgroup;
import common.words;

extern static const uint STRIDE;

struct Arguments
{
    Batch* batch;
    /// For each row.
    uint* types;
    /// [type][STRIDE]
    float* table;
    float* rows;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (4 * id.x >= STRIDE || id.y >= arguments.batch->count)
        return;
    let at = arguments.rows + id.y * STRIDE + 4 * id.x;
    store4(at, load4(at) + load4(arguments.table + arguments.types[id.y] * STRIDE + 4 * id.x));
}
