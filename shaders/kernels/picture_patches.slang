// The input of a vision tower: each patch's pixels as a row of floats, and its position embedding. A workgroup a patch.
//
// A row has the red of all its pixels, then the green and the blue, as a convolution's weights do. The position
// embedding is a weighted sum of four rows of a table, which covers a plain lookup and a bilinear one.
import common.batch;
import common.subgroup;
import common.words;

/// The side of a patch, in pixels.
extern static const uint SIDE;
extern static const uint WIDTH;

struct Patch
{
    uint4 taps;
    float4 weights;
    /// The number of its first pixel, and the distance to the one below.
    uint first;
    uint pitch;
    uint2 unused;
}

struct Arguments
{
    Batch* batch;
    Patch* patches;
    /// Three bytes each.
    uint* pixels;
    /// For each channel, a factor on its bytes. Then for each, what is added.
    float* normalization;
    float* table;
    float* values;
    float* positions;
};
[vk::push_constant] Arguments arguments;

static const uint AREA = SIDE * SIDE;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let row = workgroup.x;
    if (row >= arguments.batch->count)
        return;
    let patch = arguments.patches[row];
    for (uint i = threadIndex(localIndex); i < 3 * AREA; i += THREADS)
    {
        let channel = i / AREA;
        let at = 3 * (patch.first + i % AREA / SIDE * patch.pitch + i % SIDE) + channel;
        let level = float(arguments.pixels[at / 4] >> (at % 4 * 8) & 255);
        arguments.values[row * roundUp(3 * AREA, 32) + i] = level * arguments.normalization[channel] + arguments.normalization[3 + channel];
    }
    for (uint i = threadIndex(localIndex); i < WIDTH; i += THREADS)
    {
        let at = patch.taps * WIDTH + i;
        let taps = float4(arguments.table[at.x], arguments.table[at.y], arguments.table[at.z], arguments.table[at.w]);
        arguments.positions[row * roundUp(WIDTH, 32) + i] = dot(taps, patch.weights);
    }
}
