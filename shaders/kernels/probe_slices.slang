// Shows whether a dispatch can begin at another workgroup than the first. Each workgroup counts its runs.
import common.subgroup;

struct Arguments
{
    /// [z][y][x]
    uint* runs;
    uint width;
    uint height;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint thread: SV_GroupIndex)
{
    if (thread == 0)
        arguments.runs[(workgroup.z * arguments.height + workgroup.y) * arguments.width + workgroup.x] += 1;
}
