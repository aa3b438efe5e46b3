// What the kernels of the gated delta net share: its sizes, and where things are in a state and in a prepared chunk.
//
// A prompt's chunks begin at multiples of SPAN in its sequence, so that a token's bits don't depend on where a step ended.
// A step that ends inside a chunk therefore leaves the matrix as it was before that chunk, and keeps the chunk's tokens
// as *pending*. The next step takes them up: a prompt as the start of its first chunk, a decoding row one by one.
module delta;

import common.batch;
import common.words;

public extern static const uint KEY_HEADS;
public extern static const uint VALUE_HEADS;
/// Whether the value heads that share a key head are neighbours.
public extern static const bool GROUPED;
public extern static const uint KEY;
public extern static const uint VALUE;
/// The convolution sees this many tokens.
public extern static const uint TAPS;

public static const uint SHARING = VALUE_HEADS / KEY_HEADS;
/// A token's projections are its queries, keys, values and output gates, then a beta and an alpha for each value head.
public static const uint BETAS_AT = 2 * (KEY_HEADS * KEY + VALUE_HEADS * VALUE);
public static const uint STRIDE = (BETAS_AT + 2 * VALUE_HEADS + 31) / 32 * 32;
public static const uint OUTPUT_STRIDE = (VALUE_HEADS * VALUE + 31) / 32 * 32;

/// A head's matrix is divided into *strips* of this many columns. In a strip, LANES threads share two columns.
public static const uint STRIP = 32;
public static const uint STRIPS = (VALUE + STRIP - 1) / STRIP;
public static const uint LANES = 8;
/// Quads of a column that such a thread has. Queries, keys and values are padded with zeros to what the threads hold.
public static const uint QUADS = (KEY + 4 * LANES - 1) / (4 * LANES);
public static const uint KEY_QUADS = QUADS * LANES;
/// What a strip convolves: its head's queries and keys, and its own values.
public static const uint CHANNELS = 8 * KEY_QUADS + STRIP;

/// Tokens in a chunk.
public static const uint SPAN = 16;

public uint keyHeadOf(uint head) { return GROUPED ? head / SHARING : head % KEY_HEADS; }
public uint valueHeadOf(uint keyHead, uint number) { return GROUPED ? keyHead * SHARING + number : number * KEY_HEADS + keyHead; }

/// One of a strip's CHANNELS.
public struct Channel
{
    /// Where it is in a token's projections; any valid place if it is padding.
    public uint column;
    public bool exists;

    public __init(uint strip, uint number)
    {
        let head = strip / STRIPS;
        let kind = min(number / (4 * KEY_QUADS), 2);
        let dim = number - kind * 4 * KEY_QUADS + (kind < 2 ? 0 : strip % STRIPS * STRIP);
        exists = dim < (kind < 2 ? KEY : VALUE);
        column = kind * KEY_HEADS * KEY + (kind < 2 ? keyHeadOf(head) * KEY : head * VALUE) + (exists ? dim : 0);
    }
}

/// A chunk's inputs. Keys and values are halves, as 16 x 16 fragments in the order of `fragments.slang`.
public struct Inputs
{
    public static const uint WORDS = SPAN / 2 * (KEY_HEADS * KEY + VALUE_HEADS * VALUE) + 2 * SPAN * VALUE_HEADS;

    public uint* words;

    /// Normalized, as [fragment][lane]. Lines are tokens, and a lane's four places are a quad of dimensions.
    public uint* keys(uint keyHead) { return words + keyHead * SPAN / 2 * KEY; }
    /// [fragment][lane]. A lane's two lines are a pair of columns, and places are tokens.
    public uint* values(uint head) { return words + SPAN / 2 * (KEY_HEADS * KEY + head * VALUE); }
    /// [token]: beta, and the logarithm of the decay. A token that isn't there has zeros, and so changes nothing.
    public float* rates(uint head) { return (float*)(words + (WORDS - 2 * SPAN * VALUE_HEADS + 2 * SPAN * head)); }

    public float4 key(uint keyHead, uint token, uint quad)
    {
        let halves = load2(keys(keyHead) + (quad / 4 * 128 + (token % 8 * 4 + quad % 4) * 4 + token / 8 * 2));
        return { unpackHalves(halves.x), unpackHalves(halves.y) };
    }

    /// The word that has a column's value for an even token and the next.
    public uint* valuePair(uint head, uint token, uint column)
    {
        return values(head) + (column / 16 * 128 + (column % 16 / 2 * 4 + token % 8 / 2) * 4 + column % 2 * 2 + token / 8);
    }

    public float value(uint head, uint token, uint column) { return unpackHalves(*valuePair(head, token, column))[token % 2]; }
}

/// What `delta_prepare` makes of a chunk, for `delta_scan`.
public struct Prepared
{
    static const uint HEAD_WORDS = SPAN * SPAN + 2 * SPAN;
    static const uint WORDS = Inputs.WORDS + SPAN * KEY_HEADS * KEY + VALUE_HEADS * HEAD_WORDS;

    public Inputs inputs;

    public __init(uint* chunks, uint number) { inputs = { chunks + number * WORDS }; }

    /// Normalized and scaled, in the order of the keys.
    public uint* queries(uint keyHead) { return inputs.words + (Inputs.WORDS + keyHead * SPAN * KEY); }
    /// The keys again, with tokens for places.
    public uint* transposedKeys(uint keyHead) { return queries(keyHead) + SPAN / 2 * KEY; }
    /// Two fragments with a token for each line and place: what its delta takes of each error, and its output of each delta.
    public uint* mixing(uint head) { return queries(KEY_HEADS) + head * HEAD_WORDS; }
    /// [from the chunk's start to each token, from each token to its end][a lane's four tokens]
    public float* decays(uint head) { return (float*)(mixing(head) + SPAN * SPAN); }
}

/// A layer's part of a sequence's recurrent state.
public struct State
{
    static const uint MATRIX_WORDS = 4 * KEY_QUADS * STRIP;
    static const uint HISTORY_WORDS = TAPS * CHANNELS + 32;

    public float* words;

    /// A quad of rows of one column. The order is [strip][quad of a thread's registers][thread].
    public float* matrix(uint strip, uint quad, uint column)
    {
        return words + (strip * MATRIX_WORDS + 4 * ((quad / LANES * 2 + column % 2) * (STRIP / 2 * LANES) + column / 2 * LANES + quad % LANES));
    }

    /// The convolution's last inputs, as [tap][channel]. Strips that share keys keep a copy each.
    public float* history(uint strip) { return words + (VALUE_HEADS * STRIPS * MATRIX_WORDS + strip * HISTORY_WORDS); }
    /// Not 0 where the strip's matrix lacks the pending tokens.
    public uint* isBehind(uint strip) { return (uint*)(history(strip) + TAPS * CHANNELS); }
    public Inputs pending() { return { (uint*)history(VALUE_HEADS * STRIPS) }; }
}

public struct DeltaNet
{
    public Batch* batch;
    public uint* chunks;
    /// The address of each sequence's recurrent state, or where drafts are verified, of each row's.
    float** states;
    public float* projected;
    /// [channel][tap]
    public float* taps;
    /// For each value head: the rate of decay, and the bias of alpha.
    public float* decays;
    /// Where this layer's part of a state is, in words.
    uint stateAt;

    public State state(uint number) { return { states[number] + stateAt }; }
}

/// How many chunks a prompt's rows touch.
public uint chunksOf(Chunk rows) { return divideUp(rows.start % SPAN + rows.rows, SPAN); }
