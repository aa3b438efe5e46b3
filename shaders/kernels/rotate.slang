// Takes rows into the basis in which a matrix is stored, or an embedding out of it: y = H(signs * norm(x)), or with
// INVERSE, y = signs * H(x). H is the orthonormal Hadamard matrix of each BLOCK columns, and is its own inverse.
//
// A workgroup has one block of one row, and does the fast Walsh-Hadamard transform on it in shared memory. With a norm,
// each workgroup of a row sums the whole row's squares, which costs less than a dispatch of their own.
import common.batch;
import common.reduce;
import common.subgroup;
import common.words;

extern static const uint COLUMNS;
extern static const uint BLOCK;
extern static const bool INVERSE;
extern static const bool NORMALIZE;
extern static const float EPSILON;
/// The rows of each of the batch's tokens, which are several between the layers of its experts.
extern static const uint ROWS_EACH;
/// The input is [VALUE_HEADS][KEY_HEADS][head], and is transformed as [KEY_HEADS][VALUE_HEADS][head].
extern static const uint KEY_HEADS;
extern static const uint VALUE_HEADS;

struct Arguments
{
    Batch* batch;
    float* input;
    float* normWeights;
    float* signs;
    float* output;
};
[vk::push_constant] Arguments arguments;

static const uint HEAD = COLUMNS / (KEY_HEADS * VALUE_HEADS);

groupshared float values[BLOCK];
groupshared float1 sums[THREADS];

uint sourceOf(uint column)
{
    let head = column / HEAD;
    return (head % VALUE_HEADS * KEY_HEADS + head / VALUE_HEADS) * HEAD + column % HEAD;
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    if (workgroup.y >= arguments.batch->count * ROWS_EACH)
        return;
    let row = workgroup.y * roundUp(COLUMNS, 32);
    let first = workgroup.x * BLOCK;

    for (uint i = thread; i < BLOCK; i += THREADS)
    {
        let source = sourceOf(first + i);
        let weight = (NORMALIZE ? arguments.normWeights[source] : 1) * (INVERSE ? 1 : arguments.signs[first + i]);
        values[i] = arguments.input[row + source] * weight;
    }
    float factor = rsqrt(float(BLOCK));
    if (NORMALIZE)
    {
        float squares = 0;
        for (uint column = thread; column < COLUMNS; column += THREADS)
            squares += arguments.input[row + column] * arguments.input[row + column];
        factor *= rsqrt(reduce<Sum, 1, THREADS>(squares, thread, sums) / COLUMNS + EPSILON);
    }

    [ForceUnroll]
    for (uint distance = 1; distance < BLOCK; distance *= 2)
    {
        GroupMemoryBarrierWithGroupSync();
        for (uint pair = thread; pair < BLOCK / 2; pair += THREADS)
        {
            let low = 2 * pair - pair % distance;
            let both = float2(values[low], values[low + distance]);
            values[low] = both.x + both.y;
            values[low + distance] = both.x - both.y;
        }
    }
    GroupMemoryBarrierWithGroupSync();

    for (uint i = thread; i < BLOCK; i += THREADS)
        arguments.output[row + first + i] = values[i] * factor * (INVERSE ? arguments.signs[first + i] : 1);
}
