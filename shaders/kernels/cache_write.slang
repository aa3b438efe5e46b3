// Puts the batch's keys and values into the cache, in its format. A thread for each octet.
import common.batch;
import common.subgroup;
import common.words;
import formats.kv;

extern struct Kv : IKvFormat;
extern static const uint KV_HEADS;
extern static const uint DIMS;

struct Arguments
{
    Batch* batch;
    /// [token][key heads, then value heads][DIMS]
    float* rows;
    uint* keys;
    uint* values;
    uint capacity;
};
[vk::push_constant] Arguments arguments;

static const uint OCTETS = 2 * KV_HEADS * DIMS / 8;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let token = workgroup.y;
    let batch = *arguments.batch;
    let item = workgroup.x * THREADS + thread;
    let values = Octet.load(arguments.rows + 8 * (token * OCTETS + min(item, OCTETS - 1)));
    let head = item / (DIMS / 8);
    let cache = head < KV_HEADS ? arguments.keys : arguments.values;
    let row = cache + (head % KV_HEADS * arguments.capacity + batch.start + token) * Kv.rowWords(DIMS);
    Kv.store(row, DIMS, item % (DIMS / 8), values, item < OCTETS && token < batch.count, thread);
}
