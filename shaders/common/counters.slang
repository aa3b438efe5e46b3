// Waiting for the stage before by a counter instead of a barrier, so that a kernel starts while that stage still runs.
//
// It can then load its first weights meanwhile. CUDA calls this programmatic dependent launch. Vulkan doesn't promise
// that the stage before makes progress, so the wait is bounded. `ops/counters.py` has the host's part.
module counters;

/// The whole workgroup makes both calls. One that has no work needs only to signal, as long as some other workgroup of its
/// stage waits. Otherwise the next stage could overtake the one before.
public interface IDependency
{
    static const bool COUNTED;
    /// Whether the kernel may start before the stage before it has finished.
    static const bool OVERLAPS;

    /// Until this returns, the kernel may only read what no stage writes. Afterwards its input is there unless the wait
    /// ran out. The host then discards the step, but not even then may an address go out of bounds.
    void wait(uint thread);

    /// The kernel's last act.
    void signal(uint thread);
}

/// The usual case, with a barrier on each side of the kernel.
public struct Barriers : IDependency
{
    public static const bool COUNTED = false;
    public static const bool OVERLAPS = false;

    public void wait(uint thread) {}
    public void signal(uint thread) {}
}

/// Orders the other threads' accesses to device memory with what the first thread does to a counter.
void joinWorkgroup()
{
    spirv_asm { OpControlBarrier Workgroup Workgroup AcquireRelease|UniformMemory|MakeAvailable|MakeVisible; };
}

/// A workgroup looks at its stage's counter up to POLLS times, and if it SIGNALS takes one off the next stage's.
public struct Counter<let POLLS : uint, let SIGNALS : bool> : IDependency
{
    public static const bool COUNTED = true;
    public static const bool OVERLAPS = POLLS > 0;
    /// In words. Each counter has a cache line to itself.
    static const uint SPACING = 32;

    /// The workgroups that the stage still waits for. It is negative once a wait has run out, which ends all later ones.
    int* unfinished;

    [ForceInline]
    public void wait(uint thread)
    {
        if (POLLS == 0)
            return;
        if (thread == 0)
        {
            var seen = poll();
            [loop]
            for (uint polls = 1; seen > 0 && polls < POLLS; polls++)
                seen = poll();
            let next = unfinished + SPACING;
            if (seen != 0)
                spirv_asm { %old:$$int = OpAtomicSMin $next QueueFamily Relaxed $(int(-1)); };
            spirv_asm { OpMemoryBarrier QueueFamily Acquire|UniformMemory|MakeVisible; };
        }
        joinWorkgroup();
    }

    [ForceInline]
    public void signal(uint thread)
    {
        if (!SIGNALS)
            return;
        joinWorkgroup();
        let next = unfinished + SPACING;
        if (thread == 0)
            spirv_asm { OpCapability VulkanMemoryModel; %old:$$int = OpAtomicIDecrement $next QueueFamily Release|UniformMemory|MakeAvailable; };
    }

    int poll()
    {
        return spirv_asm { OpCapability VulkanMemoryModel; result:$$int = OpAtomicLoad $unfinished QueueFamily Volatile; };
    }
}
