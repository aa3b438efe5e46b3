// One stage of a chain that counters keep in order. Each thread adds up a number from every workgroup of the stage before.
import common.counters;
import common.subgroup;

extern struct Dependency : IDependency = Barriers;

struct Arguments
{
    Dependency dependency;
    /// [workgroup][thread]
    uint* input;
    uint* output;
    uint workgroups;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint thread: SV_GroupIndex)
{
    arguments.dependency.wait(thread);
    uint sum = workgroup.x + thread;
    for (uint other = 0; other < arguments.workgroups; other++)
        sum += arguments.input[other * THREADS + thread];
    arguments.output[workgroup.x * THREADS + thread] = sum % 1009;
    arguments.dependency.signal(thread);
}
