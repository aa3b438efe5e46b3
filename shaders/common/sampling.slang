// What the two sampling kernels share. The vocabulary is cut into as many chunks as a workgroup has threads.
module sampling;

__exported import common.batch;
__exported import common.reduce;
__exported import common.subgroup;
__exported import common.words;

public extern static const uint VOCABULARY;

public static const uint CHUNKS = THREADS;
public static const uint CHUNK_QUADS = (VOCABULARY + 4 * CHUNKS - 1) / (4 * CHUNKS);

/// Below any logit.
public static const float NO_LOGIT = -3e38;
/// A chunk's largest logit if one of them is not a number.
public static const float BROKEN = 3e38;

public struct Settings
{
    /// 0 takes the likeliest token.
    public float temperature;
    /// At least 1, and at most the vocabulary.
    public uint topK;
    public float topP;
    /// The logarithm of min-p.
    public float minLogRatio;
    public float repeatPenalty;
    public uint seedLow;
    public uint seedHigh;
    /// Taken from a token's logit once if the reply has it, and for each time that it does.
    public float presencePenalty;
    public float frequencyPenalty;
    /// The position at which the reply starts.
    public uint replyStart;
    /// Whether the mask applies.
    public uint masked;
}

public struct Sampling
{
    public Batch* batch;
    public Settings* settings;
    /// The whole sequence, by position.
    public uint* tokens;
    public float* logits;
    /// Each chunk's largest logit.
    public float* peaks;
    /// Two words for each token of the vocabulary, for a kernel's own use.
    public uint* spare;

    /// The logits of four tokens, with NO_LOGIT past the vocabulary.
    public float4 quad(uint index)
    {
        let loaded = load4(logits + 4 * min(index, (VOCABULARY - 1) / 4));
        return select(4 * index + uint4(0, 1, 2, 3) < VOCABULARY, loaded, NO_LOGIT);
    }
}
