// Turns rows as GGUF stores them into the device's planes, once, at load. A thread for each group.
import common.subgroup;
import common.words;
import formats.weights;

extern struct Weights : IFormat;

struct Arguments
{
    uint* source;
    uint* target;
    Codebook codebook;
    uint columns;
    uint rows;
    uint sourceRowBytes;
    /// 2 to leave room for another matrix's rows between these.
    uint rowStep;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let groups = divideUp(arguments.columns, GROUP);
    let row = id.x / groups;
    if (row >= arguments.rows)
        return;
    let source = Bytes(arguments.source, row * arguments.sourceRowBytes);
    let target = arguments.target + row * arguments.rowStep * Weights.rowWords(arguments.columns);
    Weights.repack(source, target, arguments.columns, id.x % groups);
    if (id.x % groups == 0)
        Weights.link(target, arguments.columns, arguments.codebook);
}
