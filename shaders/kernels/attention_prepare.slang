// Before attention over a chunk of several rows: prepares their queries, and puts their keys and values into the cache.
// The first workgroups of a row have its query heads, and the others its KV heads.
import common.attention;
import common.counters;

extern struct Dependency : IDependency = Barriers;
extern struct Kv : IKvFormat;
/// Whether queries are stored as the matrix hardware takes them: as halves, times SCALE.
extern static const bool HALVES;
/// Whether those are grouped by their KV head, for `attention_coopmat`.
extern static const bool GROUPED;

struct Arguments
{
    Dependency dependency;
    Attention<Kv> attention;
};
[vk::push_constant] Arguments pushed;
property Attention<Kv> arguments { get { return pushed.attention; } }

static const uint TEAMS = THREADS / LANES;
static const uint QUERY_WORKGROUPS = (HEADS + TEAMS - 1) / TEAMS;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let number = workgroup.y;
    let batch = *arguments.batch;
    let row = loadRow(arguments.rows, number);
    if (number < batch.decodes || number >= batch.count)
        return pushed.dependency.signal(thread);
    pushed.dependency.wait(thread);

    if (workgroup.x < QUERY_WORKGROUPS)
    {
        let head = workgroup.x * TEAMS + thread / LANES;
        let query = arguments.projections.query(number, row.position, min(head, HEADS - 1), thread, arguments.cell(number));
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
        {
            let first = arguments.queries + (number * HEADS + head) * DIMS;
            if (head >= HEADS || !hasPiece(i, thread))
                continue;
            if (HALVES)
                store4((GROUPED ? arguments.groupedQuery(number, head) : (uint*)first) + 4 * octetOf(i, thread), query.pieces[i].times(SCALE).halves());
            else
                query.pieces[i].store(first + 8 * octetOf(i, thread));
        }
    }
    else if (KEYS_AT > 0)
    {
        let head = (workgroup.x - QUERY_WORKGROUPS) * TEAMS + thread / LANES;
        Kv keys[PIECES], values[PIECES];
        arguments.append(number, row, min(head, KV_HEADS - 1), head < KV_HEADS, thread, keys, values, arguments.cell(number));
    }
    pushed.dependency.signal(thread);
}
