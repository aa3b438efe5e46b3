// Adds up the results of each token's USED experts, for an epilogue. A thread for each pair of outputs.
import common.batch;
import common.epilogues;
import common.subgroup;
import common.words;

extern struct Epilogue : IEpilogue;
extern static const uint USED;
extern static const uint WIDTH;

struct Arguments
{
    Batch* batch;
    /// [token][choice]
    float* results;
    Epilogue epilogue;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let token = id.y;
    let output = 2 * id.x;
    if (output >= WIDTH || token >= arguments.batch->count)
        return;
    var sums = float2(0);
    [ForceUnroll]
    for (uint i = 0; i < USED; i++)
        sums += load2(arguments.results + (token * USED + i) * roundUp(WIDTH, 32) + output);
    arguments.epilogue.finish(token, output, sums, arguments.epilogue.fetch(token, output));
}
