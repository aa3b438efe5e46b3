// Stages a linear layer's input as signed bytes, for `matmul_int8`. A workgroup for each row.
//
// Each block of 128 values has a scale of its own, which includes the norm's factor. Rows are filled with zeros to
// whole blocks. The bytes of a block of 16 tokens are [token][quad of a group][group], and its scales are in the order
// in which a lane of `byte_fragments` holds its sums.
import common.activations;
import common.operands;
import common.order;
import common.reduce;
import common.subgroup;
import common.words;

struct Arguments
{
    Order order;
    Input input;
    uint* staged;
    float* scales;
};
[vk::push_constant] Arguments arguments;

static const uint BLOCKS = (OCTETS + 15) / 16;
static const uint SHARE = (16 * BLOCKS + THREADS - 1) / THREADS;

groupshared float1 magnitudes[THREADS];

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let item = Order.item(workgroup);
    if (!arguments.order.has(item))
        return;
    let source = arguments.order.source(item);
    let row = arguments.order.target(item);

    Loaded loaded[SHARE];
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
        loaded[i] = arguments.input.load(source, i * THREADS + thread);

    float scales[SHARE];
    float squares = 0;
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let octet = i * THREADS + thread;
        let values = loaded[i].weighted(squares);
        // A byte can't be NaN, and `max` may drop one. So it travels as an infinite magnitude to its scale.
        let magnitude = isfinite(total(values.low + values.high)) ? values.largestMagnitude() : asfloat(0x7f800000);
        scales[i] = reduce<Max, 1, 16>(magnitude, thread, magnitudes) / 127;
        let codes = uint2(roundedBytes(values.low, scales[i]), roundedBytes(values.high, scales[i]));
        let place = (row / 16 * BLOCKS + octet / 16) * 512 + row % 16 * 32 + octet % 4 * 8 + octet / 4 % 4;
        if (octet < 16 * BLOCKS)
        {
            arguments.staged[place] = codes.x;
            arguments.staged[place + 4] = codes.y;
        }
    }

    let factor = Input.factor(squares, thread);
    [ForceUnroll]
    for (uint i = 0; i < SHARE; i++)
    {
        let block = (i * THREADS + thread) / 16;
        let place = (row / 16 * BLOCKS + block) * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
        if (thread % 16 == 0 && block < BLOCKS)
            arguments.scales[place] = isinf(scales[i]) ? asfloat(0x7fc00000) : scales[i] * factor;
    }
}
