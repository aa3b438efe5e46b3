// The mean of each row's normalized residual streams, each value times the sigmoid of its gate. A thread for four columns.
import common.batch;
import common.nonlinear;
import common.subgroup;
import common.words;

extern static const uint STREAMS;
extern static const uint WIDTH;

struct Arguments
{
    Batch* batch;
    float* normalized;
    float* gates;
    float* mixed;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (4 * id.x >= WIDTH || id.y >= arguments.batch->count)
        return;
    var sum = float4(0);
    [ForceUnroll]
    for (uint stream = 0; stream < STREAMS; stream++)
    {
        let at = (id.y * STREAMS + stream) * WIDTH + 4 * id.x;
        let gates = load4(arguments.gates + at);
        sum = fma(float4(sigmoid(gates.x), sigmoid(gates.y), sigmoid(gates.z), sigmoid(gates.w)), load4(arguments.normalized + at), sum);
    }
    store4(arguments.mixed + id.y * WIDTH + 4 * id.x, sum / STREAMS);
}
