// Chooses each token's USED experts, and weighs them by a softmax over their scores. A workgroup for each token.
//
// Nothing is sorted: an expert's thread counts how many others beat it, and that is its place among the choices.
import common.batch;
import common.nonlinear;
import common.subgroup;
import common.words;

extern static const uint EXPERTS;
extern static const uint USED;
extern static const uint STRIDE;
/// Whether each expert's weight has a factor of its own.
extern static const bool SCALED;
/// Whether the score after the last expert's is the gate of a shared expert.
extern static const bool SHARED;

struct Arguments
{
    Batch* batch;
    float* scores;
    float* scales;
    /// [token][choice]
    uint* chosen;
    float* weights;
    /// [token]
    float* sharedWeights;
};
[vk::push_constant] Arguments arguments;

static const uint QUADS = (EXPERTS + 3) / 4;

groupshared int4 keys[QUADS];
groupshared float bestScores[USED];
groupshared uint bestExperts[USED];

/// Integers in the order of the floats. NaN gets a place too, so every choice is an expert whatever the scores.
int ordered(float score) { return asint(score) ^ (asint(score) >> 31 & 0x7fffffff); }

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint thread: SV_GroupIndex)
{
    let token = workgroup.x;
    if (token >= arguments.batch->count)
        return;
    let scores = arguments.scores + token * STRIDE;
    for (uint quad = thread; quad < QUADS; quad += THREADS)
    {
        let four = load4(scores + 4 * quad);
        let all = int4(ordered(four.x), ordered(four.y), ordered(four.z), ordered(four.w));
        keys[quad] = select(4 * quad + uint4(0, 1, 2, 3) < EXPERTS, all, int4(int.minValue));
    }
    GroupMemoryBarrierWithGroupSync();

    for (uint expert = thread; expert < EXPERTS; expert += THREADS)
    {
        let score = scores[expert];
        var beaten = uint4(0);
        for (uint quad = 0; quad < QUADS; quad++)
            beaten += uint4(select(4 * quad + uint4(0, 1, 2, 3) < expert, keys[quad] >= ordered(score), keys[quad] > ordered(score)));
        let place = beaten.x + beaten.y + beaten.z + beaten.w;
        if (place < USED)
        {
            bestScores[place] = score;
            bestExperts[place] = expert;
        }
    }
    GroupMemoryBarrierWithGroupSync();

    if (thread >= USED)
        return;
    float sum = 0;
    for (uint i = 0; i < USED; i++)
        sum += exp(bestScores[i] - bestScores[0]);
    let scale = SCALED ? arguments.scales[bestExperts[thread]] : 1;
    arguments.chosen[token * USED + thread] = bestExperts[thread];
    arguments.weights[token * USED + thread] = exp(bestScores[thread] - bestScores[0]) / sum * scale;
    if (SHARED && thread == 0)
        arguments.sharedWeights[token] = sigmoid(scores[EXPERTS]);
}
