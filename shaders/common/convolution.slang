// A causal convolution of each channel by itself, which carries on from one step of a sequence to the next.
//
// A sequence's state keeps the last inputs as a ring of [place % SLOTS][channel]. A token's own input goes to a slot that
// it doesn't read, so many workgroups may convolve a channel while one of them writes it.
module convolution;

import common.batch;

/// The convolution sees this many tokens. The ring has at least as many slots.
public extern static const uint TAPS;
public extern static const uint SLOTS;
public extern static const uint CHANNELS;

/// What is convolved, for the rows of a step.
public interface ISignal
{
    float at(uint row, uint channel);
}

public float* slot(float* ring, uint place) { return ring + place % SLOTS * CHANNELS; }

/// One sequence's inputs: those of its chunk, and before them those in its ring.
public struct Inputs<Signal : ISignal>
{
    public Signal signal;
    public Chunk chunk;
    public float* ring;

    public float at(uint place, uint channel)
    {
        return place < chunk.start ? slot(ring, place)[channel] : signal.at(chunk.rowOf(place), channel);
    }
}

public extension Chunk
{
    public uint end() { return start + rows; }
    public uint rowOf(uint place) { return firstRow + place - start; }
}

/// One channel's weights and its latest inputs, the oldest first.
public struct Window
{
    public uint channel;
    float bias;
    float taps[TAPS];
    float latest[TAPS];

    /// `weights` is [tap][channel], and then the biases.
    public static Window before<Signal : ISignal>(uint place, uint channel, Inputs<Signal> inputs, float* weights)
    {
        Window window;
        window.channel = channel;
        window.bias = weights[TAPS * CHANNELS + channel];
        [ForceUnroll]
        for (uint i = 0; i < TAPS; i++)
        {
            window.taps[i] = weights[i * CHANNELS + channel];
            window.latest[i] = i > 0 && TAPS - i <= place ? inputs.at(place + i - TAPS, channel) : 0;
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
            latest[i] = i + 1 < TAPS ? latest[min(i + 1, TAPS - 1)] : input;
            sum = fma(latest[i], taps[i], sum);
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
                slot(ring, place + SLOTS - TAPS + 1 + i)[channel] = latest[i];
        }
    }
}

/// Convolves SIZE tokens of a channel, from the place `first`. Those past the chunk's end repeat its last input.
[ForceInline]
public void convolveTile<let SIZE : uint, Signal : ISignal>(
    out float outputs[SIZE], uint first, uint channel, Inputs<Signal> inputs, float* weights)
{
    var window = Window.before(first, channel, inputs, weights);
    [ForceUnroll]
    for (uint t = 0; t < SIZE; t++)  // all are on their way before any is waited for
        outputs[t] = inputs.at(min(first + t, inputs.chunk.end() - 1), channel);
    [ForceUnroll]
    for (uint t = 0; t < SIZE; t++)
        outputs[t] = window.push(outputs[t]);
}
