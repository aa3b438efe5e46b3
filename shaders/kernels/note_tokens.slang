// Notes each row's token in its page, for the sampler's penalties, on a device that doesn't embed. A thread for each row.
import common.batch;
import common.subgroup;

struct Arguments
{
    Batch* batch;
    uint* batchRows;
    /// For each slot.
    uint* lastSampled;
    PageTables tables;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x >= arguments.batch->count)
        return;
    let mine = loadRow(arguments.batchRows, id.x);
    // As in `embed.slang`, this load is in bounds whatever the token.
    let sampled = arguments.lastSampled[max(mine.token, LAST_SAMPLED) - LAST_SAMPLED];
    *arguments.tables.of(mine.sequence).token(mine.place) = mine.token >= LAST_SAMPLED ? sampled : mine.token;
}
