// Stages a linear layer's input as 16-bit floats, for the matrix hardware. A workgroup for each row.
//
// Real models have activations beyond 65,504, so each row is scaled to fit. Its factor undoes that, and applies the norm.
// A quad is stored as (0, 2, 1, 3), as weights decode. Rows are filled with zeros to a multiple of 128 values.
import common.activations;
import common.counters;
import common.elements;
import common.order;
import common.reduce;
import common.subgroup;
import common.words;

extern struct Dependency : IDependency = Barriers;
extern struct Element : IElement;
/// Rows one after the other, or else the order in which `matmul_registers` wants its fragments.
extern static const bool FRAGMENT_ORDER;

struct Arguments
{
    Dependency dependency;
    Order order;
    Input input;
    uint* staged;
    float* factors;
};
[vk::push_constant] Arguments arguments;

static const uint PADDED_OCTETS = (OCTETS + 15) / 16 * 16;
static const uint SHARE = (PADDED_OCTETS + THREADS - 1) / THREADS;
static const float HEADROOM = 16384;

groupshared float1 magnitudes[THREADS];

/// In fragment order, 16 tokens by 128 values are [octet of the group][half of the tokens][token][group].
uint place(uint row, uint octet)
{
    if (!FRAGMENT_ORDER)
        return row * PADDED_OCTETS + octet;
    return (row / 16 * PADDED_OCTETS + octet / 16 * 16) * 16 + octet % 4 * 64 + row % 16 * 4 + octet / 4 % 4;
}

uint2 packQuad(float4 values) { return { Element.pack(values.xz), Element.pack(values.yw) }; }

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let item = Order.item(workgroup);
    if (!arguments.order.has(item))
        return arguments.dependency.signal(thread);
    arguments.dependency.wait(thread);
    let source = arguments.order.source(item);
    let row = arguments.order.target(item);

    Octet values[SHARE];
    float squares = 0;
    float magnitude = 1e-30;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        values[i] = arguments.input.load(source, i * THREADS + thread).weighted(squares);
        magnitude = max(magnitude, values[i].largestMagnitude());
    }
    let scale = reduce<Max, 1, THREADS>(magnitude, thread, magnitudes) / HEADROOM;

    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let octet = i * THREADS + thread;
        let scaled = values[i].times(1 / scale);
        if (octet < PADDED_OCTETS)
            store4(arguments.staged + 4 * place(row, octet), uint4(packQuad(scaled.low), packQuad(scaled.high)));
    }
    let factor = Input.factor(squares, thread) * scale;
    if (thread == 0)
        arguments.factors[row] = factor;
    arguments.dependency.signal(thread);
}
