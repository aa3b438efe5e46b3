// A causal convolution of each channel by itself, which carries on from one step of a sequence to the next.
//
// A sequence's state keeps the last inputs as a ring of [place % TAPS][channel]. A token's own input goes to the one
// slot that it doesn't read, so many workgroups may convolve a channel while one of them writes it.
module convolution;

import common.batch;

/// The convolution sees this many tokens.
public extern static const uint TAPS;
public extern static const uint CHANNELS;

/// What is convolved.
public interface ISignal
{
    float at(uint row, uint channel);
}

/// One channel's weights and its latest inputs, the oldest first.
public struct Window
{
    uint channel;
    float bias;
    float taps[TAPS];
    float inputs[TAPS];

    /// The window just before the chunk's row number `offset`. `weights` is [tap][channel], and then the biases.
    public static Window before<Signal : ISignal>(uint offset, Chunk chunk, uint channel, Signal signal, float* weights, float* ring)
    {
        Window window;
        window.channel = channel;
        window.bias = weights[TAPS * CHANNELS + channel];
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            let back = TAPS - i;
            window.taps[i] = weights[i * CHANNELS + channel];
            window.inputs[i] = 0;
            if (i > 0 && back <= offset)
                window.inputs[i] = signal.at(chunk.firstRow + offset - back, channel);
            else if (i > 0 && back <= chunk.start + offset)
                window.inputs[i] = ring[(chunk.start + offset - back) % TAPS * CHANNELS + channel];
        }
        return window;
    }

    /// Takes the next token's input, and returns its output.
    [mutating]
    public float push(float input)
    {
        var sum = bias;
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            inputs[i] = i + 1 < TAPS ? inputs[min(i + 1, TAPS - 1)] : input;
            sum = fma(inputs[i], taps[i], sum);
        }
        return sum;
    }

    /// Stores the newest input, whose token is at `place`. If the ring lacks the earlier ones, `whole` stores them too.
    public void keep(float* ring, uint place, bool whole)
    {
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            if (whole || i + 1 == TAPS)
                ring[(place + 1 + i) % TAPS * CHANNELS + channel] = inputs[i];
        }
    }
}

/// Convolves a channel of a tile of a prompt's rows. Rows past the prompt's end repeat its last input.
///
/// SIZE is at least TAPS, so only the first tile reads the ring. It also leaves the prompt's last inputs there.
[ForceInline]
public void convolveTile<let SIZE : uint, Signal : ISignal>(
    out float outputs[SIZE], uint tile, Chunk chunk, uint channel, Signal signal, float* weights, float* ring)
{
    let last = chunk.rows - 1;
    var window = Window.before(tile * SIZE, chunk, channel, signal, weights, ring);
    [ForceUnroll]
    for (uint t = 0; t < SIZE; t++)
        outputs[t] = window.push(signal.at(chunk.firstRow + min(tile * SIZE + t, last), channel));
    if (tile > 0)
        return;
    window = Window.before(last, chunk, channel, signal, weights, ring);
    window.push(signal.at(chunk.firstRow + last, channel));
    window.keep(ring, chunk.start + last, true);
}
