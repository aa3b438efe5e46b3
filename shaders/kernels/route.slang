// Routes each token of a batch to its experts. A workgroup for each token.
import common.batch;
import common.routing;
import common.subgroup;

struct Arguments
{
    Batch* batch;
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
    let router = arguments.router.of(token);
    router.choose(thread);
    router.weigh(true, thread);
}
