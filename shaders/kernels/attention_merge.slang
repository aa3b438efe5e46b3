// Merges the splits of `attention_scalar`. A workgroup has 16 dimensions of one query: four threads side by side
// load a split, and each such team loads a few of them.
import common.attention;

extern struct Kv : IKvFormat;

[vk::push_constant] Attention<Kv> arguments;

static const uint TEAMS = THREADS / 4;

groupshared float4 vectors[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let quad = workgroup.x * 4 + thread % 4;
    let head = workgroup.y;
    let token = workgroup.z;

    var mine = Partial.empty();
    [ForceUnroll]
    for (uint first = 0; first < SPLITS; first += TEAMS)
    {
        let split = first + thread / 4;
        let loaded = arguments.loadPartial(token, head, min(split, SPLITS - 1), quad);
        mine = mine.plus(split < SPLITS ? loaded : Partial.empty());
    }
    let largest = reduce<Max, 4, THREADS>(float4(mine.largest), thread, vectors).x;
    let factor = exp2(mine.largest - largest);
    let weight = reduce<Sum, 4, THREADS>(float4(mine.weight * factor), thread, vectors).x;
    let sums = reduce<Sum, 4, THREADS>(mine.sums * factor, thread, vectors);
    let query = Query(*arguments.batch, head / SHARING, token * SHARING + head % SHARING);
    if (thread < 4)
        arguments.write(query, quad, Partial(largest, weight, sums));
}
