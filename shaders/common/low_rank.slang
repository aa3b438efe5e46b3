// One token through a LoRA (https://arxiv.org/abs/2106.09685), which adds up(down(x)) to a linear layer's results.
//
// Both matrices are F16. Several workgroups each take a *span* of x, so down(x) is stored as their partial sums.
module low_rank;

import common.words;
import formats.floats;

/// Eight neighbouring weights of a matrix.
public uint4 loadOctet(uint* matrix, uint columns, uint row, uint octet)
{
    return load4(F16.octetAddress(matrix + row * F16.rowWords(columns), columns, octet));
}

public float dotOctet(uint4 weights, float4 low, float4 high)
{
    return dot(F16.widened(weights.xy), low) + dot(F16.widened(weights.zw), high);
}

public extern static const uint UP_RANK = 0;
/// A multiple of 4.
public extern static const uint UP_SPANS = 0;
public static const uint UP_OCTETS = (UP_RANK + 7) / 8;

/// down(x), filled with zeros to whole octets.
groupshared float4 narrow[2 * UP_OCTETS + 1];

/// The second half of an update, for which `lora.slang` has done the first.
public struct Up
{
    uint* weights;
    /// [UP_RANK][UP_SPANS]
    float* partialSums;

    /// The workgroup must pass a barrier between this and `times`.
    public void gather(uint thread, uint threads)
    {
        for (uint rank = thread; rank < 8 * UP_OCTETS; rank += threads)
        {
            var sums = float4(0);
            for (uint span = 0; span < UP_SPANS; span += 4)
                sums += load4(partialSums + (min(rank, UP_RANK - 1) * UP_SPANS + span));
            narrow[rank / 4][rank % 4] = rank < UP_RANK ? total(sums) : 0;
        }
    }

    public uint4 load(uint row, uint octet) { return loadOctet(weights, UP_RANK, row, octet); }

    /// What one octet of a row adds to that row's result.
    public static float times(uint4 loaded, uint octet) { return dotOctet(loaded, narrow[2 * octet], narrow[2 * octet + 1]); }
}
