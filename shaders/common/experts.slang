// Where an expert's weights are.
module experts;

import formats.format;

/// Matrices of ROWS rows, one after the other. If one buffer can't hold them all, `first` points to a table of the
/// addresses of buffers that hold PER_BUFFER each; otherwise that is 0.
public struct Experts<let ROWS : uint, let PER_BUFFER : uint>
{
    uint* first;

    public uint* matrix<Weights : IFormat>(uint expert, uint columns)
    {
        if (PER_BUFFER == 0)
            return first + expert * ROWS * Weights.rowWords(columns);
        return ((uint**)first)[expert / max(PER_BUFFER, 1)] + expert % max(PER_BUFFER, 1) * ROWS * Weights.rowWords(columns);
    }
}
