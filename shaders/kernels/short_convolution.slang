// LFM2's gated short convolution: c * convolution(b * x). A thread has one channel of a tile of a prompt's rows, or of
// all the rows of a sequence that is decoding.
import common.convolution;
import common.sequences;
import common.subgroup;
import common.words;

/// Rows in a tile, in the dispatch for prompts. In the other it is 0.
extern static const uint TILE;

struct Projections : ISignal
{
    /// For each token: b, c and x.
    float* rows;

    float part(uint which, uint row, uint channel) { return rows[row * roundUp(3 * CHANNELS, 32) + which * CHANNELS + channel]; }
    float at(uint row, uint channel) { return part(0, row, channel) * part(2, row, channel); }
    float gate(uint row, uint channel) { return part(1, row, channel); }
};

struct Arguments
{
    Sequences sequences;
    Projections projections;
    float* weights;
    float* output;
    /// Where this layer's ring is in a state, in words.
    uint ringAt;
};
[vk::push_constant] Arguments arguments;

static const uint SIZE = TILE == 0 ? 1 : TILE;

void write(uint row, uint channel, float value) { arguments.output[row * roundUp(CHANNELS, 32) + channel] = value; }

/// A tile has at least TAPS rows, so only a prompt's first reads the ring. It also leaves the last inputs there.
void readPrompt(uint index, uint channel)
{
    let tiling = Tiling(SIZE, false);
    var tile = index;
    let chunk = arguments.sequences.promptOf(tile, tiling);
    if (chunk.rows == 0)
        return;
    let first = tiling.place(chunk, tile);
    let last = chunk.end() - 1;
    float gates[SIZE], outputs[SIZE];
    [ForceUnroll]
    for (uint t = 0; t < SIZE; t++)
        gates[t] = arguments.projections.gate(chunk.rowOf(min(first + t, last)), channel);
    let inputs = Inputs<Projections>(arguments.projections, chunk, arguments.sequences.states[chunk.sequence] + arguments.ringAt);
    convolveTile<SIZE>(outputs, first, channel, inputs, arguments.weights);
    [ForceUnroll]
    for (uint t = 0; t < SIZE; t++)
    {
        if (first + t <= last)
            write(chunk.rowOf(first + t), channel, gates[t] * outputs[t]);
    }
    if (tile > 0)
        return;
    var window = Window.before(last, channel, inputs, arguments.weights);
    window.push(inputs.at(last, channel));
    window.keep(inputs.ring, last, true);
}

void decode(uint index, uint channel)
{
    float* state;
    let chunk = arguments.sequences.decoding(index, state);
    if (chunk.rows == 0)
        return;
    let inputs = Inputs<Projections>(arguments.projections, chunk, state + arguments.ringAt);
    var window = Window.before(chunk.start, channel, inputs, arguments.weights);
    for (uint t = 0; t < chunk.rows; t++)
    {
        let row = chunk.firstRow + t;
        write(row, channel, arguments.projections.gate(row, channel) * window.push(arguments.projections.at(row, channel)));
        window.keep((t == 0 ? state : arguments.sequences.states[row]) + arguments.ringAt, chunk.start + t, t > 0);
    }
}

[numthreads(THREADS, 1, 1)]
void main(uint3 id: SV_DispatchThreadID)
{
    if (id.x >= CHANNELS)
        return;
    if (TILE > 0)
        readPrompt(id.y, id.x);
    else
        decode(id.y, id.x);
}
