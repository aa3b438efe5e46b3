// Choosing a token's experts by their scores, and weighing them. A whole workgroup does it.
//
// Nothing is sorted: a team of threads counts how many others beat an expert, and that is its place among the choices.
module routing;

import common.nonlinear;
import common.reduce;
import common.subgroup;
import common.words;

/// How many experts there are, and how many a token uses. A kernel that doesn't route leaves them as they are.
public extern static const uint ROUTED_AMONG = 0;
public extern static const uint ROUTED_TO = 1;
/// From one token's scores to the next one's, or 0 if there is only one token.
public extern static const uint ROUTED_STRIDE = 0;
/// Whether an expert's affinity is the sigmoid of its score. Otherwise it is its share of a softmax over all.
public extern static const bool ROUTED_SIGMOID = false;
/// Whether the chosen experts' affinities are divided by their sum, and what they are multiplied by then.
public extern static const bool ROUTED_NORMALIZED = true;
public extern static const float ROUTED_SCALE = 1;
/// Whether each expert has a bias that counts only for choosing it, and whether its weight has a factor of its own.
public extern static const bool ROUTED_BIASES = false;
public extern static const bool ROUTED_SCALES = false;
/// Experts come in equal groups, and only those of a token's best groups can be chosen.
public extern static const uint ROUTED_GROUPS = 1;
public extern static const uint ROUTED_TO_GROUPS = 1;

static const uint QUADS = ROUTED_AMONG == 0 ? 1 : (ROUTED_AMONG + 3) / 4;
static const uint TEAM = SUBGROUP_SIZE < 4 || THREADS < 2 * ROUTED_AMONG ? 1 : THREADS < 4 * ROUTED_AMONG ? 2 : 4;
static const uint GROUP_SIZE = ROUTED_AMONG == 0 ? 1 : ROUTED_AMONG / ROUTED_GROUPS;
/// Whether only the chosen scores matter, so that no other's affinity is needed.
static const bool SOFTMAX_OF_CHOSEN = !ROUTED_SIGMOID && ROUTED_NORMALIZED && !ROUTED_BIASES;

groupshared int4 keys[QUADS];
groupshared int groupKeys[ROUTED_GROUPS];
groupshared float bestScores[ROUTED_TO];
groupshared uint bestExperts[ROUTED_TO];
groupshared float bestWeights[ROUTED_TO];
groupshared float1 tallies[THREADS];

/// Integers in the order of the floats, and back. NaN gets a place too, so every choice is an expert whatever the scores.
int4 ordered(int4 bits) { return bits ^ (bits >> 31 & 0x7fffffff); }
float unordered(int key) { return asfloat(ordered(key).x); }

/// Choices are numbered through the batch. This is one's number among those of its token.
uint ofToken(uint choice) { return ROUTED_STRIDE == 0 ? choice : choice % ROUTED_TO; }

// From this workgroup's own routing if it does any, and otherwise from what an earlier kernel wrote.
public uint chosenExpert(uint* chosen, uint choice) { return ROUTED_AMONG > 0 ? bestExperts[ofToken(choice)] : chosen[choice]; }
public float choiceWeight(float* weights, uint choice) { return ROUTED_AMONG > 0 ? bestWeights[ofToken(choice)] : weights[choice]; }

/// log(sum(exp(scores))). Each subgroup finds it for itself, which needs no barrier.
[ForceInline]
float logSumExp(float* scores, uint thread)
{
    var peak = scores[0];
    for (uint expert = thread % SUBGROUP_SIZE; expert < ROUTED_AMONG; expert += SUBGROUP_SIZE)
        peak = max(peak, scores[expert]);
    peak = reduce<Max, 1, SUBGROUP_SIZE>(peak, thread, tallies);
    float sum = 0;
    for (uint expert = thread % SUBGROUP_SIZE; expert < ROUTED_AMONG; expert += SUBGROUP_SIZE)
        sum += exp(scores[expert] - peak);
    return peak + log(reduce<Sum, 1, SUBGROUP_SIZE>(sum, thread, tallies));
}

float affinity(float score, float logSum) { return ROUTED_SIGMOID ? sigmoid(score) : exp(score - logSum); }

/// Gives the lowest key to the experts outside the best groups. A group is as good as its best expert under a softmax
/// (DeepSeek-V2), and as the sum of its best two under a sigmoid (DeepSeek-V3).
[ForceInline]
void dropWorseGroups(uint thread)
{
    for (uint group = thread; group < ROUTED_GROUPS; group += THREADS)
    {
        var best = int2(int.minValue);
        for (uint i = 0; i < GROUP_SIZE; i++)
        {
            let expert = group * GROUP_SIZE + i;
            let key = keys[expert / 4][expert % 4];
            best = int2(max(best.x, key), max(best.y, min(best.x, key)));
        }
        groupKeys[group] = ROUTED_SIGMOID && GROUP_SIZE > 1 ? ordered(asint(unordered(best.x) + unordered(best.y))).x : best.x;
    }
    GroupMemoryBarrierWithGroupSync();
    for (uint quad = thread; quad < QUADS; quad += THREADS)
    {
        let groups = min((4 * quad + uint4(0, 1, 2, 3)) / GROUP_SIZE, ROUTED_GROUPS - 1);
        let own = int4(groupKeys[groups.x], groupKeys[groups.y], groupKeys[groups.z], groupKeys[groups.w]);
        var beaten = uint4(0);
        for (uint other = 0; other < ROUTED_GROUPS; other++)
            beaten += uint4(select(other < groups, groupKeys[other] >= own, groupKeys[other] > own));
        keys[quad] = select(beaten < ROUTED_TO_GROUPS, keys[quad], int4(int.minValue));
    }
    GroupMemoryBarrierWithGroupSync();
}

public struct Router
{
    public float* scores;
    /// Each expert's bias, and then each one's scale.
    public float* adjustments;
    /// For each choice.
    public uint* chosen;
    public float* weights;

    /// A kernel is given the first token's router.
    public Router of(uint token) { return { scores + token * ROUTED_STRIDE, adjustments, chosen + token * ROUTED_TO, weights + token * ROUTED_TO }; }

    /// Afterwards `chosenExpert` works.
    [ForceInline]
    public void choose(uint thread)
    {
        float logSum = 0;
        if (!SOFTMAX_OF_CHOSEN && !ROUTED_SIGMOID)
            logSum = logSumExp(scores, thread);
        for (uint quad = thread; quad < QUADS; quad += THREADS)
        {
            var merits = load4(scores + 4 * quad);
            let biases = ROUTED_BIASES ? load4(adjustments + 4 * quad) : float4(0);
            [ForceUnroll]
            for (uint i = 0; i < 4; i++)
                merits[i] = SOFTMAX_OF_CHOSEN ? merits[i] : affinity(merits[i], logSum) + biases[i];
            keys[quad] = select(4 * quad + uint4(0, 1, 2, 3) < ROUTED_AMONG, ordered(asint(merits)), int4(int.minValue));
        }
        GroupMemoryBarrierWithGroupSync();
        if (ROUTED_TO_GROUPS < ROUTED_GROUPS)
            dropWorseGroups(thread);

        for (uint first = 0; first < ROUTED_AMONG; first += THREADS / TEAM)
        {
            let expert = first + thread / TEAM;
            let key = keys[min(expert / 4, QUADS - 1)][expert % 4];
            let score = ROUTED_BIASES ? affinity(scores[min(expert, ROUTED_AMONG - 1)], logSum) : unordered(key);
            var beaten = uint4(0);
            for (uint quad = thread % TEAM; quad < QUADS; quad += TEAM)
                beaten += uint4(select(4 * quad + uint4(0, 1, 2, 3) < expert, keys[quad] >= key, keys[quad] > key));
            let place = uint(reduce<Sum, 1, TEAM>(total(float4(beaten)), thread, tallies));
            if (place < ROUTED_TO && expert < ROUTED_AMONG && thread % TEAM == 0)
            {
                bestScores[place] = score;
                bestExperts[place] = expert;
            }
        }
        GroupMemoryBarrierWithGroupSync();
    }

    static float share(uint choice) { return SOFTMAX_OF_CHOSEN ? exp(bestScores[choice] - bestScores[0]) : bestScores[choice]; }

    /// After this and a barrier, `choiceWeight` works. One of the workgroups that route a token also `stores` it all.
    [ForceInline]
    public void weigh(bool stores, uint thread)
    {
        for (uint choice = thread; choice < ROUTED_TO; choice += THREADS)
        {
            float sum = 1e-20;  // every sigmoid may be 0
            for (uint i = 0; i < ROUTED_TO; i++)
                sum += share(i);
            let scale = ROUTED_SCALE * (ROUTED_SCALES ? adjustments[ROUTED_AMONG + bestExperts[choice]] : 1);
            let weight = share(choice) / (ROUTED_NORMALIZED ? sum : 1) * scale;
            bestWeights[choice] = weight;
            if (!stores)
                continue;
            chosen[choice] = bestExperts[choice];
            weights[choice] = weight;
        }
    }
}
