// Threads, subgroups, and the operations on them that kernels use.
module subgroup;

/// Threads in a workgroup. Every kernel is one-dimensional inside its workgroup.
public extern static const uint THREADS;

/// Threads that can shuffle among themselves; 1 where subgroups are off. Pipelines pin it where they can.
public extern static const uint SUBGROUP_SIZE;

/// False on drivers that shuffle 16-bit floats wrongly.
public extern static const bool HALF_SHUFFLES;

/// False on drivers that build a shuffle from many instructions. They have a single one to swap within four lanes.
public extern static const bool NATIVE_SHUFFLES = true;

/// Which of the workgroup's subgroups this thread is in.
public uint subgroupId()
{
    return spirv_asm {
        OpCapability GroupNonUniform;
        result:$$uint = OpLoad builtin(SubgroupId:uint);
    };
}

/// This thread's number in its workgroup, such that each run of SUBGROUP_SIZE numbers is one subgroup.
/// Vulkan doesn't promise that of the local invocation index.
public uint threadIndex(uint localIndex)
{
    if (SUBGROUP_SIZE == 1)
        return localIndex;
    return subgroupId() * SUBGROUP_SIZE + WaveGetLaneIndex();
}

/// Afterwards each thread sees what the rest of its subgroup has written to shared memory.
public void subgroupBarrier()
{
    spirv_asm { OpControlBarrier Subgroup Subgroup AcquireRelease|WorkgroupMemory; };
}

public bool inAnyLane(bool condition) { return WaveActiveAnyTrue(condition); }

[ForceInline]
T quadSwap<let MASK : uint, T>(T value)
{
    let direction = MASK - 1;
    return spirv_asm {
        OpCapability GroupNonUniformQuad;
        result:$$T = OpGroupNonUniformQuadSwap Subgroup $value $direction;
    };
}

[ForceInline]
T rawShuffleXor<T>(T value, uint mask)
{
    if (!NATIVE_SHUFFLES && mask == 1)
        return quadSwap<1>(value);
    if (!NATIVE_SHUFFLES && mask == 2)
        return quadSwap<2>(value);
    return spirv_asm {
        OpCapability GroupNonUniformShuffle;
        result:$$T = OpGroupNonUniformShuffleXor Subgroup $value $mask;
    };
}

/// The value of the lane whose number is this one's XOR `mask`.
[ForceInline]
public vector<T, N> shuffleXor<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> value, uint mask)
{
    if (sizeof(T) == 2 && !HALF_SHUFFLES)
    {
        let wide = spirv_asm { result:$$vector<float, N> = OpFConvert $value; };
        let shuffled = rawShuffleXor(wide, mask);
        return spirv_asm { result:$$vector<T, N> = OpFConvert $shuffled; };
    }
    return rawShuffleXor(value, mask);
}
