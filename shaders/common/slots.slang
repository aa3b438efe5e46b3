// The expert cache's bookkeeping, which lives on the device. `ops/expert_cache.py` says how its kernels work together.
module slots;

/// What a slot has in place of an expert: nothing, or memory that the present step uses for something else.
public static const uint EMPTY = ~0u;
public static const uint LENT = ~1u;
/// The slot of an expert that has none.
public static const uint NO_SLOT = ~0u;

/// Room for all the matrices of one expert of one layer.
public struct Slot
{
    public uint* memory;
    /// How far into the scratch memory it begins.
    public uint position;
    public uint expert;
}

/// An expert to copy from the host. One without a slot goes to a staging area.
public struct Move
{
    public uint expert;
    public uint slot;
}
