// Merges the splits of `attention_scalar` or `attention_latent`. A workgroup has 4 * TEAM dimensions of one query: TEAM
// threads side by side load a split, and each such team loads a few of them.
import common.attention;
import common.counters;

extern struct Dependency : IDependency = Barriers;
extern struct Kv : IKvFormat;
extern static const uint TEAM;
/// Whether the batch is just one row.
extern static const bool LONE;

struct Arguments
{
    Dependency dependency;
    Attention<Kv> attention;
};
[vk::push_constant] Arguments pushed;
property Attention<Kv> arguments { get { return pushed.attention; } }

static const uint TEAMS = THREADS / TEAM;
/// Splits that a team loads at a time: all of its own, where their number is known.
static const uint AT_ONCE = SPLITS == 0 ? 2 : (SPLITS + TEAMS - 1) / TEAMS;

groupshared float4 vectors[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let quad = workgroup.x * TEAM + thread % TEAM;
    let head = workgroup.y;
    let split = arguments.split(workgroup.z, 0);
    pushed.dependency.wait(thread);  // even with nothing to merge, which may be so for every workgroup
    if (SPLITS == 0 ? split.count == 0 : !LONE && split.row >= arguments.batch.count)
        return pushed.dependency.signal(thread);

    var mine = Partial.empty();
    for (uint first = 0; first < split.count; first += AT_ONCE * TEAMS)
    {
        [ForceUnroll]
        for (uint i = 0; i < AT_ONCE; i++)
        {
            let index = first + i * TEAMS + thread / TEAM;
            let loaded = arguments.loadPartial(split.first + min(index, split.count - 1), head, min(quad, DIMS / 4 - 1));
            mine = mine.plus(index < split.count ? loaded : Partial.empty());
        }
    }
    let largest = reduce<Max, TEAM, THREADS>(float4(mine.largest), thread, vectors).x;
    let factor = exp2(mine.largest - largest);
    let weight = reduce<Sum, TEAM, THREADS>(float4(mine.weight * factor), thread, vectors).x;
    let sums = reduce<Sum, TEAM, THREADS>(mine.sums * factor, thread, vectors);
    if (thread < TEAM)
        arguments.write(Query({ 0, split.row, 1, 0 }, head / SHARING, head % SHARING), quad, Partial(largest, weight, sums));
    pushed.dependency.signal(thread);
}
