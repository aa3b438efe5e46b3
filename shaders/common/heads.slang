// From a projection's results to the queries, keys and values that attention takes: the norm of each head, and RoPE.
// LANES consecutive threads share a head.
module heads;

__exported import common.pictures;
import common.reduce;
import common.subgroup;
import common.words;

public extern static const uint HEADS;
public extern static const uint KV_HEADS;
public extern static const uint HEAD;
/// HEAD, padded with zeros in the queries and the cache.
public extern static const uint DIMS;
public extern static const uint LANES;

/// A token's row of projections has its queries, each followed by its gates if GATED, and its keys and values from
/// these places. They are 0 in a layer that reads another's cache.
public extern static const uint STRIDE;
public extern static const bool GATED;
public extern static const uint KEYS_AT;
public extern static const uint VALUES_AT;

/// Of the RMS norm of queries and keys; 0 for none.
public extern static const float HEAD_EPSILON;
public extern static const bool NORMALIZE_VALUES;

/// Dimensions that turn, and a factor on them.
public extern static const uint ROTARY;
public extern static const float ROTARY_GAIN;
/// Whether dimension i turns with i + ROTARY / 2, rather than with its neighbour. Such pairs are made neighbours as they
/// are loaded: a score doesn't mind the order, as long as queries and keys have the same.
public extern static const bool SPLIT_PAIRS;
/// Whether a second table of frequencies follows the first, for the positions whose top bit is set.
public extern static const bool LONG_ROPE;

/// A query is multiplied by 1 + TEMPERATURE * ln(1 + the number of whole periods before its position).
public extern static const float TEMPERATURE;
public extern static const uint TEMPERATURE_PERIOD;

/// Octets that a thread has of a head.
public static const uint PIECES = (DIMS / 8 + LANES - 1) / LANES;

public bool hasPiece(uint piece, uint thread) { return PIECES * LANES * 8 == DIMS || piece * LANES + thread % LANES < DIMS / 8; }
public uint octetOf(uint piece, uint thread) { return hasPiece(piece, thread) ? piece * LANES + thread % LANES : 0; }

groupshared float1 squares[THREADS];

/// Zeros past the head's end.
Octet loadOctet(float* head, uint octet, bool paired)
{
    Octet values;
    if (HEAD % 8 == 0 && ROTARY % 8 == 0)
    {
        let inside = min(octet, HEAD / 8 - 1);
        let split = paired && 8 * inside < ROTARY;
        let a = load4(head + (split ? 4 : 8) * inside);
        let b = load4(head + (split ? 4 * inside + ROTARY / 2 : 8 * inside + 4));
        values = { split ? float4(a.x, b.x, a.y, b.y) : a, split ? float4(a.z, b.z, a.w, b.w) : b };
        return octet < HEAD / 8 ? values : Octet(float4(0), float4(0));
    }
    float gathered[8];
    [ForceUnroll]
    for (uint i = 0; i < 8; i++)
    {
        let dim = min(8 * octet + i, HEAD - 1);
        let value = head[paired && dim < ROTARY ? dim / 2 + dim % 2 * (ROTARY / 2) : dim];
        gathered[i] = 8 * octet + i < HEAD ? value : 0;
    }
    return { float4(gathered[0], gathered[1], gathered[2], gathered[3]), float4(gathered[4], gathered[5], gathered[6], gathered[7]) };
}

/// The angles of RoPE's pairs at a position, from their `Projections.frequencies`.
public float4 angles(uint4 frequencies, uint4 position) { return int4(position * frequencies) * (float.getPi() / 2147483648.0); }
public float2 turned(float2 pair, float angle) { return cos(angle) * pair + sin(angle) * float2(-pair.y, pair.x); }

/// A thread's share of one head.
public struct Head
{
    public Octet pieces[PIECES];

    __init(float* head, bool paired, uint thread)
    {
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
            pieces[i] = loadOctet(head, i * LANES + thread % LANES, paired);
    }

    Head times(float factor)
    {
        var result = this;
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
            result.pieces[i] = pieces[i].times(factor);
        return result;
    }

    [ForceInline]
    float normFactor(uint thread)
    {
        float sum = 0;
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
            sum += pieces[i].dot(pieces[i]);
        return rsqrt(reduce<Sum, 1, LANES>(sum, thread, squares) / HEAD + HEAD_EPSILON);
    }
}

/// Where LANES exceeds SUBGROUP_SIZE, the whole workgroup must make each call.
public struct Projections
{
    float* rows;
    /// For each pair of a head, in 2^-32 of a turn per position. The product with a position then wraps around
    /// exactly, where a float angle would be off by 0.01 at position 100,000.
    uint* frequencies;
    float* queryNorm;
    float* keyNorm;

    [ForceInline]
    public Head query(uint token, uint position, uint head, uint thread, uint2 cell = 0)
    {
        let result = placed(rows + token * STRIDE + head * (GATED ? 2 : 1) * HEAD, queryNorm, position, cell, thread);
        return TEMPERATURE == 0 ? result : result.times(1 + TEMPERATURE * log(1.0 + (position & 0x7fffffff) / TEMPERATURE_PERIOD));
    }

    [ForceInline]
    public Head key(uint token, uint position, uint head, uint thread, uint2 cell = 0)
    {
        return placed(rows + token * STRIDE + KEYS_AT + head * HEAD, keyNorm, position, cell, thread);
    }

    [ForceInline]
    public Head value(uint token, uint head, uint thread)
    {
        let result = Head(rows + token * STRIDE + VALUES_AT + head * HEAD, false, thread);
        return result.times(NORMALIZE_VALUES ? result.normFactor(thread) : 1);
    }

    public float2 gates(uint token, uint head, uint dim) { return load2(rows + token * STRIDE + (2 * head + 1) * HEAD + dim); }

    [ForceInline]
    Head placed(float* head, float* norm, uint position, uint2 cell, uint thread)
    {
        var result = Head(head, SPLIT_PAIRS, thread);
        if (HEAD_EPSILON > 0)
        {
            let weights = Head(norm, SPLIT_PAIRS, thread);
            let factor = result.normFactor(thread);
            [ForceUnroll]
            for (uint i = 0; i < PIECES; i++)
                result.pieces[i] = { result.pieces[i].low * weights.pieces[i].low * factor, result.pieces[i].high * weights.pieces[i].high * factor };
        }
        let table = frequencies + (LONG_ROPE ? (position >> 31) * roundUp(HEAD / 2, 32) : 0);
        let steps = LONG_ROPE ? position & 0x7fffffff : position;
        [ForceUnroll]
        for (uint i = 0; i < PIECES; i++)
        {
            if (i * LANES * 8 >= ROTARY)
                continue;
            let octet = octetOf(i, thread);
            let by = angles(load4(table + 4 * octet), HAS_AXES ? steps + along(cell, 4 * octet + uint4(0, 1, 2, 3)) : steps);
            let gains = select(8 * octet + uint4(0, 2, 4, 6) < ROTARY, float4(ROTARY_GAIN), float4(1));
            let x = result.pieces[i];
            result.pieces[i].low = float4(turned(x.low.xy, by.x), turned(x.low.zw, by.y)) * gains.xxyy;
            result.pieces[i].high = float4(turned(x.high.xy, by.z), turned(x.high.zw, by.w)) * gains.zzww;
        }
        return result;
    }
}
