// The norms that no linear layer can absorb: those after a block or a delta net, and LayerNorm. A workgroup for each
// row, or for each of its SEGMENTS equal parts.
import common.batch;
import common.counters;
import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

extern struct Dependency : IDependency = Barriers;
extern static const uint COLUMNS;
extern static const uint SEGMENTS;
/// Whether all segments have the same weights.
extern static const bool TILED;
extern static const float EPSILON;
/// LayerNorm subtracts the mean, and has a bias.
extern static const bool LAYER_NORM;
/// Whether the result is added to what `output` holds.
extern static const bool ADD;
/// Between the rows of gates, whose SiLUs multiply the result; 0 if there are none.
extern static const uint GATE_STRIDE;
/// Whether it is their sigmoids instead.
extern static const bool SIGMOID_GATES;

struct Arguments
{
    Dependency dependency;
    Batch* batch;
    float* input;
    float* weights;
    float* bias;
    float* gates;
    float* output;
    /// Multiplies what is stored.
    float scale;
};
[vk::push_constant] Arguments arguments;

static const uint SHARE = (COLUMNS + THREADS - 1) / THREADS;

groupshared float1 sums[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    if (workgroup.y >= arguments.batch->count)
        return arguments.dependency.signal(thread);
    arguments.dependency.wait(thread);
    let first = workgroup.y * roundUp(SEGMENTS * COLUMNS, 32) + workgroup.x * COLUMNS;

    float values[SHARE], weights[SHARE], terms[SHARE];
    float sum = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let column = min(i * THREADS + thread, COLUMNS - 1);
        values[i] = arguments.input[first + column];
        let gate = GATE_STRIDE > 0 ? arguments.gates[workgroup.y * GATE_STRIDE + workgroup.x * COLUMNS + column] : 0;
        weights[i] = arguments.weights[(TILED ? 0 : workgroup.x * COLUMNS) + column];
        weights[i] *= GATE_STRIDE == 0 ? 1 : SIGMOID_GATES ? sigmoid(gate) : silu(gate);
        terms[i] = (LAYER_NORM ? arguments.bias[column] : 0) + (ADD ? arguments.output[first + column] : 0);
        sum += i * THREADS + thread < COLUMNS ? values[i] : 0;
    }
    let mean = LAYER_NORM ? reduce<Sum, 1, THREADS>(sum, thread, sums) / COLUMNS : 0;

    float squares = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
        squares += i * THREADS + thread < COLUMNS ? (values[i] - mean) * (values[i] - mean) : 0;
    let factor = rsqrt(reduce<Sum, 1, THREADS>(squares, thread, sums) / COLUMNS + EPSILON);

    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        if (i * THREADS + thread < COLUMNS)
            arguments.output[first + i * THREADS + thread] = ((values[i] - mean) * factor * weights[i] + terms[i]) * arguments.scale;
    }
    arguments.dependency.signal(thread);
}
