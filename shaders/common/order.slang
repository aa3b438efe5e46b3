// Which rows a staging kernel reads, and where it puts them. It has a workgroup for each *item*.
module order;

import common.batch;

/// For experts an item is one of a token's USED choices. Otherwise this is 0, and it is the token.
public extern static const uint USED;
/// Items that read the same row.
public extern static const uint COPIES;

public struct Order
{
    Batch* batch;
    /// For experts: each choice's staged row.
    uint* places;

    public static uint item(uint3 workgroup) { return workgroup.y * max(USED, 1) + workgroup.x; }
    public bool has(uint item) { return item < batch->count * max(USED, 1); }
    public uint source(uint item) { return item / COPIES; }
    public uint target(uint item) { return USED == 0 ? item : places[item]; }
}
