// The first half of sampling, a workgroup for each chunk of the vocabulary: applies the repeat penalty to its logits,
// in place, and finds the largest.
import common.sampling;

/// The penalty applies once to each token among this many latest ones. At most THREADS.
extern static const uint PENALTY_WINDOW;

[vk::push_constant] Sampling arguments;

groupshared float1 scratch[THREADS];

void penalize(uint chunk, uint thread)
{
    let penalty = arguments.settings->repeatPenalty;
    if (penalty == 1)
        return;
    let length = arguments.batch->start + arguments.batch->count;
    let token = thread < min(length, PENALTY_WINDOW) ? arguments.tokens[length - 1 - thread] : ~0u;
    let mine = token / (4 * CHUNK_QUADS) == chunk;
    let logit = mine ? arguments.logits[token] : 0;
    AllMemoryBarrierWithGroupSync();  // threads with the same token all read first, and so write the same
    if (mine)
        arguments.logits[token] = logit > 0 ? logit / penalty : logit * penalty;
    AllMemoryBarrierWithGroupSync();
}

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    penalize(workgroup.x, thread);
    float peak = NO_LOGIT;
    for (uint quad = thread; quad < CHUNK_QUADS; quad += THREADS)
    {
        let logits = arguments.quad(workgroup.x * CHUNK_QUADS + quad);
        let finite = (asuint(logits) & 0x7f800000) != 0x7f800000;  // by bits: drivers may assume that floats are finite
        peak = max(peak, all(finite) ? largest(logits) : BROKEN);
    }
    peak = reduce<Max, 1, THREADS>(peak, thread, scratch);
    if (thread == 0)
        arguments.peaks[workgroup.x] = peak;
}
