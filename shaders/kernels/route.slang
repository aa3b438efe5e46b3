// Routes each token of a batch to its experts. A workgroup for each token.
import common.batch;
import common.routing;
import common.subgroup;

extern static const uint STRIDE;

struct Arguments
{
    Batch* batch;
    /// That of the first token. The others' scores and choices follow.
    Router router;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let token = workgroup.x;
    if (token >= arguments.batch->count)
        return;
    let first = arguments.router;
    let router = Router(first.scores + token * STRIDE, first.adjustments, first.chosen + token * ROUTED_TO, first.weights + token * ROUTED_TO);
    router.choose(thread);
    router.weigh(true, thread);
}
