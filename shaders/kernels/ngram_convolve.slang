// streams += silu(a causal, dilated convolution of each channel of the input). A thread for each channel of a sequence.
//
// A sequence's state has the last SPAN inputs, as [age][channel]. A thread keeps its channel's in registers.
import common.batch;
import common.nonlinear;
import common.subgroup;
import common.words;

extern static const uint CHANNELS;
extern static const uint TAPS;
extern static const uint DILATION;
/// Rows that are loaded together.
extern static const uint AT_ONCE;
/// Whether sequences have draft tokens, which may be wrong. Each row then leaves a state of its own.
extern static const bool DRAFTS;

struct Arguments
{
    Batch* batch;
    uint* chunks;
    /// The address of each sequence's recurrent state, or with DRAFTS of each row's.
    float** states;
    float* input;
    /// [channel][tap]
    float* taps;
    float* streams;
    /// Where this layer's part of a state is, in words.
    uint stateAt;
};
[vk::push_constant] Arguments arguments;

static const uint SPAN = (TAPS - 1) * DILATION;

void save(float inputs[SPAN + 1], float* state, uint channel)
{
    [ForceUnroll]
    for (uint age = 0; age < SPAN; age++)
        state[arguments.stateAt + age * CHANNELS + channel] = inputs[age];
}

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    let channel = id.x;
    let batch = *arguments.batch;
    if (channel >= CHANNELS || id.y >= batch.decodes + batch.prompts)
        return;
    let rows = loadChunk(arguments.chunks, id.y);
    let last = rows.firstRow + rows.rows - 1;
    let state = arguments.states[DRAFTS ? rows.firstRow : id.y];

    float taps[TAPS];
    [ForceUnroll]
    for (uint i = 0; i < TAPS; i++)
        taps[i] = arguments.taps[channel * TAPS + i];
    float inputs[SPAN + 1] = {};  // the latest first
    [ForceUnroll]
    for (uint age = 0; age < SPAN; age++)
    {
        let kept = state[arguments.stateAt + age * CHANNELS + channel];
        inputs[age] = rows.start == 0 ? 0 : kept;
    }

    [loop]
    for (uint first = rows.firstRow; first <= last; first += AT_ONCE)
    {
        float2 loaded[AT_ONCE];
        [ForceUnroll]
        for (uint t = 0; t < AT_ONCE; t++)
        {
            let at = min(first + t, last) * CHANNELS + channel;
            loaded[t] = float2(arguments.input[at], arguments.streams[at]);
        }
        [ForceUnroll]
        for (uint t = 0; t < AT_ONCE; t++)
        {
            if (first + t > last)
                continue;
            [ForceUnroll]
            for (uint age = SPAN; age > 0; age--)
                inputs[age] = inputs[age - 1];
            inputs[0] = loaded[t].x;
            float sum = 0;
            [ForceUnroll]
            for (uint i = 0; i < TAPS; i++)
                sum = fma(inputs[(TAPS - 1 - i) * DILATION], taps[i], sum);
            arguments.streams[(first + t) * CHANNELS + channel] = fma(sum, sigmoid(sum), loaded[t].y);
            if (DRAFTS)
                save(inputs, arguments.states[first + t], channel);
        }
    }
    if (!DRAFTS)
        save(inputs, state, channel);
}
