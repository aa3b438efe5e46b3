// The one reduction that every kernel uses.
module reduce;

import common.subgroup;

public interface IOperator
{
    static vector<T, N> combine<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> a, vector<T, N> b);
}

public struct Sum : IOperator
{
    public static vector<T, N> combine<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> a, vector<T, N> b)
    {
        return a + b;
    }
}

public struct Max : IOperator
{
    public static vector<T, N> combine<T : __BuiltinFloatingPointType, let N : int>(vector<T, N> a, vector<T, N> b)
    {
        return max(a, b);
    }
}

/// The value of the thread whose number is this one's XOR `mask`, which is below SPAN. Where SPAN exceeds
/// SUBGROUP_SIZE, the whole workgroup must make the call.
[ForceInline]
public vector<T, N> exchange<let SPAN : uint, T : __BuiltinFloatingPointType, let N : int>(
    vector<T, N> value, uint mask, uint thread, __ref groupshared vector<T, N> scratch[THREADS])
{
    if (SPAN == 1)
        return value;
    if (SPAN <= SUBGROUP_SIZE)
        return shuffleXor(value, mask);
    scratch[thread] = value;
    GroupMemoryBarrierWithGroupSync();
    let other = scratch[thread ^ mask];
    GroupMemoryBarrierWithGroupSync();
    return other;
}

/// In each group of TO consecutive threads, combines the values of those whose numbers are equal modulo FROM.
/// Each of them gets the result. FROM and TO are powers of two, and TO divides THREADS.
///
/// Where TO exceeds SUBGROUP_SIZE, the whole workgroup must make the call, and `scratch` is free again afterwards.
/// Otherwise `scratch` is never touched, and costs no shared memory.
[ForceInline]
public vector<T, N> reduce<Operator : IOperator, let FROM : uint, let TO : uint, T : __BuiltinFloatingPointType, let N : int>(
    vector<T, N> value, uint thread, __ref groupshared vector<T, N> scratch[THREADS])
{
    var result = value;
    [ForceUnroll]
    for (uint mask = FROM; mask < TO && mask < SUBGROUP_SIZE; mask *= 2)
        result = Operator.combine(result, shuffleXor(result, mask));
    if (TO <= SUBGROUP_SIZE || TO == FROM)
        return result;

    if (SUBGROUP_SIZE == 1)
    {
        // The same butterfly, with shared memory in place of the shuffle.
        [ForceUnroll]
        for (uint mask = FROM; mask < TO; mask *= 2)
            result = Operator.combine(result, exchange<TO>(result, mask, thread, scratch));
        return result;
    }

    // One partial result is left in every `stride` threads. The lanes of a subgroup that want the same total
    // divide these among them, and shuffle once more.
    let stride = FROM > SUBGROUP_SIZE ? FROM : SUBGROUP_SIZE;
    let partials = TO / stride;
    let readers = stride / FROM < partials ? stride / FROM : partials;
    let first = thread / TO * TO + thread % FROM + thread / FROM % readers * stride;
    scratch[thread] = result;
    GroupMemoryBarrierWithGroupSync();
    result = scratch[first];
    [ForceUnroll]
    for (uint partial = readers; partial < partials; partial += readers)
        result = Operator.combine(result, scratch[first + partial * stride]);
    GroupMemoryBarrierWithGroupSync();
    [ForceUnroll]
    for (uint mask = FROM; mask < FROM * readers; mask *= 2)
        result = Operator.combine(result, shuffleXor(result, mask));
    return result;
}

/// Sums each of COUNT values over every TO consecutive threads, and gives a thread the sum of number `thread % COUNT`.
/// In each of the first rounds a thread hands half of its values to a neighbour, which saves most of the shuffles.
[ForceInline]
public float2 reduceEach<let TO : uint, let COUNT : int>(float2 values[COUNT], uint thread, __ref groupshared float2 scratch[THREADS])
{
    var left = values;
    [ForceUnroll]
    for (uint mask = 1; mask < COUNT; mask *= 2)
    {
        let odd = (thread & mask) != 0;
        [ForceUnroll]
        for (uint i = 0; i < COUNT / 2; i++)
        {
            if (i < COUNT / (2 * mask))
                left[i] = (odd ? left[2 * i + 1] : left[2 * i]) + exchange<COUNT>(odd ? left[2 * i] : left[2 * i + 1], mask, thread, scratch);
        }
    }
    return reduce<Sum, COUNT, TO>(left[0], thread, scratch);
}

/// `reduce` for a scalar.
[ForceInline]
public T reduce<Operator : IOperator, let FROM : uint, let TO : uint, T : __BuiltinFloatingPointType>(
    T value, uint thread, __ref groupshared vector<T, 1> scratch[THREADS])
{
    return reduce<Operator, FROM, TO, T, 1>(vector<T, 1>(value), thread, scratch).x;
}
