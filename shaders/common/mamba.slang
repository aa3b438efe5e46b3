// What the kernels of Mamba-2 (https://arxiv.org/abs/2405.21060) share: their arguments, and how their data is laid out.
//
// A head's state S has a row of STATE values for each of its HEAD_SIZE inputs. x, b and c are the SiLUs of a convolution,
// and the heads of a group share b and c. Each token does
//     S = exp(rate * dt) S + dt x b^T,   output = (S c + skip * x) * silu(z).
// The rows of S never meet. So a workgroup has a *strip* of them in registers, where LANES threads share a pair of rows.
//
// A prompt's token gets the same bits wherever steps end. For that, chunks begin at multiples of LANES, and S takes in
// only whole ones. The tokens of an unfinished chunk wait in the convolution's ring, for whichever kernel comes next.
module mamba;

__exported import common.convolution;
__exported import common.nonlinear;
__exported import common.sequences;
__exported import common.words;

public extern static const uint HEADS;
public extern static const uint HEAD_SIZE;
public extern static const uint GROUPS;
public extern static const uint STATE;

/// A workgroup is a square of LANES x LANES threads, and a prompt is read in chunks of LANES tokens.
public static const uint LANES = 16;
public static const uint STRIP = 2 * LANES;
public static const uint STRIPS = (HEAD_SIZE + STRIP - 1) / STRIP;
public static const uint INNER = HEADS * HEAD_SIZE;
/// Quads of a row of S that a thread has. S, b and c are padded with zeros to what the threads hold.
public static const uint QUADS = (STATE + 4 * LANES - 1) / (4 * LANES);
public static const uint PADDED = 4 * LANES * QUADS;

public struct Projections : ISignal
{
    /// For each token: z, then the channels: x, b, c and each head's dt, whose convolution only adds its bias.
    float* rows;

    float* row(uint row) { return rows + row * roundUp(INNER + CHANNELS, 32); }
    public float2 gates(uint row, uint input) { return load2(this.row(row) + input); }
    public float at(uint row, uint channel) { return this.row(row)[INNER + channel]; }
}

/// The channel of one of a group's 2 * PADDED values, b and then c. That of padding is some real one.
public uint groupChannel(uint group, uint value) { return INNER + (value / PADDED * GROUPS + group) * STATE + min(value % PADDED, STATE - 1); }
public uint stepChannel(uint head) { return CHANNELS - HEADS + head; }
public bool isPadding(uint value) { return value % PADDED >= STATE; }

public Tiling chunking() { return { LANES, true }; }

/// A thread's part of a pair of rows of S. Its quads lie LANES apart.
public struct Matrix
{
    public float4 quads[QUADS][2];

    /// From the thread's first quad. A sequence starts with zeros.
    public __init(float* first, bool fresh)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * QUADS; i++)
        {
            let kept = load4(first + i % 2 * PADDED + i / 2 * 4 * LANES);
            quads[i / 2][i % 2] = fresh ? 0 : kept;
        }
    }

    public void store(float* first)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * QUADS; i++)
            store4(first + i % 2 * PADDED + i / 2 * 4 * LANES, quads[i / 2][i % 2]);
    }

    [mutating]
    public void decay(float factor)
    {
        [ForceUnroll]
        for (uint i = 0; i < 2 * QUADS; i++)
            quads[i / 2][i % 2] *= factor;
    }

    /// One quad of S += x b^T.
    [mutating]
    public void add(uint quad, float2 x, float4 b)
    {
        quads[quad][0] = fma(b, x.x, quads[quad][0]);
        quads[quad][1] = fma(b, x.y, quads[quad][1]);
    }

    /// One quad of sums + S c.
    public float2 recall(uint quad, float4 c, float2 sums)
    {
        var result = sums;
        [ForceUnroll]
        for (uint i = 0; i < 4; i++)
            result = fma(float2(quads[quad][0][i], quads[quad][1][i]), c[i], result);
        return result;
    }
}

/// What `mamba_prepare` leaves for `mamba_scan`: LANES rows for each chunk, with zeros for the tokens that S has or that don't exist.
public struct Prepared
{
    static const uint GROUPS_AT = (INNER + 31) / 32 * 32;
    static const uint GROUP_SIZE = 2 * PADDED + LANES;

    /// For each token: x, and then for each group b, c and the overlaps.
    float* rows;
    /// [head][row]
    float* steps;
    uint rowCount;

    public float* inputs(uint row) { return rows + row * (GROUPS_AT + GROUPS * GROUP_SIZE); }
    public float* group(uint row, uint group) { return inputs(row) + GROUPS_AT + group * GROUP_SIZE; }
    /// The dot products of this token's b with the c of each token of its chunk.
    public float* overlaps(uint row, uint group) { return this.group(row, group) + 2 * PADDED; }
    /// The token's dt, and the logarithm of the decay from its chunk's start up to and including itself.
    public float* step(uint row, uint head) { return steps + 2 * (head * rowCount + row); }
}

public struct Mamba
{
    public Sequences sequences;
    public Projections projections;
    /// The convolution's.
    public float* weights;
    /// For each head: its rate and its skip.
    float* heads;
    /// Where this layer's ring is in a state, in words, and where its matrices are, as [head][input][PADDED].
    uint ringAt;
    uint matricesAt;

    public float rate(uint head) { return heads[2 * head]; }
    public float skip(uint head) { return heads[2 * head + 1]; }
    public float* ring(float* state) { return state + ringAt; }
    public Inputs<Projections> inputs(Chunk chunk, float* state) { return { projections, chunk, ring(state) }; }

    /// How many tokens S has taken in. Each strip keeps the number after the matrices, so none waits for another.
    public uint* takenAt(float* state, uint head, uint strip) { return (uint*)state + matricesAt + INNER * PADDED + head * STRIPS + strip; }

    public uint taken(Chunk chunk, float* state, uint head, uint strip)
    {
        let kept = *takenAt(state, head, strip);
        return chunk.start == 0 ? 0 : kept;
    }

    /// Where a lane's `Matrix` is, for the pair of rows from `input`.
    public float* matrix(float* state, uint input, uint lane) { return state + matricesAt + input * PADDED + 4 * lane; }
}

/// The first input of one of a strip's pairs, among those of all heads. Pairs past a head's end repeat its last.
public uint pairInput(uint head, uint strip, uint pair) { return head * HEAD_SIZE + min(strip * STRIP + 2 * pair, HEAD_SIZE - 2); }
public bool pairExists(uint strip, uint pair) { return HEAD_SIZE % STRIP == 0 || strip * STRIP + 2 * pair < HEAD_SIZE; }

public void writeGated(float* output, uint row, uint input, float2 values, float2 gates)
{
    store2(output + row * roundUp(INNER, 32) + input, values * float2(silu(gates.x), silu(gates.y)));
}
