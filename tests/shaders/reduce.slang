// Reduces the input over spans within and across subgroups, with both operators, as [span][operator][thread][4].
import common.reduce;
import common.subgroup;
import common.words;

interface ISubject
{
    static float4 run<Operator : IOperator, let FROM : uint, let TO : uint>(float4 value, uint thread);
}

groupshared float4 floatVectors[THREADS];
groupshared float1 floatScalars[THREADS];
groupshared half4 halfVectors[THREADS];
groupshared half1 halfScalars[THREADS];

struct FloatVector : ISubject
{
    static float4 run<Operator : IOperator, let FROM : uint, let TO : uint>(float4 value, uint thread)
    {
        return reduce<Operator, FROM, TO>(value, thread, floatVectors);
    }
}

struct FloatScalar : ISubject
{
    static float4 run<Operator : IOperator, let FROM : uint, let TO : uint>(float4 value, uint thread)
    {
        return float4(reduce<Operator, FROM, TO>(value.x, thread, floatScalars), 0, 0, 0);
    }
}

struct HalfVector : ISubject
{
    static float4 run<Operator : IOperator, let FROM : uint, let TO : uint>(float4 value, uint thread)
    {
        return reduce<Operator, FROM, TO>(half4(value), thread, halfVectors);
    }
}

struct HalfScalar : ISubject
{
    static float4 run<Operator : IOperator, let FROM : uint, let TO : uint>(float4 value, uint thread)
    {
        return float4(reduce<Operator, FROM, TO>(half(value.x), thread, halfScalars), 0, 0, 0);
    }
}

extern static const bool HALVES;
extern static const bool VECTORS;
/// A subgroup's size, or a stand-in where subgroups are off. THREADS is four times as much.
extern static const uint UNIT;

struct Arguments
{
    float* input;
    float* output;
};
[vk::push_constant] Arguments arguments;

void both<Subject : ISubject, let FROM : uint, let TO : uint>(inout uint slot, uint thread)
{
    let value = load4(arguments.input + 4 * thread);
    store4(arguments.output + 4 * (slot++ * THREADS + thread), Subject.run<Sum, FROM, TO>(value, thread));
    store4(arguments.output + 4 * (slot++ * THREADS + thread), Subject.run<Max, FROM, TO>(value, thread));
}

/// In the order of `spans` in the test.
void every<Subject : ISubject>(uint thread)
{
    uint slot = 0;
    both<Subject, 1, 1>(slot, thread);
    both<Subject, 1, 4>(slot, thread);
    both<Subject, 2, UNIT>(slot, thread);
    both<Subject, 1, 2 * UNIT>(slot, thread);
    both<Subject, 2, 2 * UNIT>(slot, thread);
    both<Subject, 1, 4 * UNIT>(slot, thread);
    both<Subject, UNIT / 2, 4 * UNIT>(slot, thread);
    both<Subject, UNIT, 2 * UNIT>(slot, thread);
    both<Subject, 2 * UNIT, 4 * UNIT>(slot, thread);
    both<Subject, 2 * UNIT, 2 * UNIT>(slot, thread);
}

[numthreads(THREADS, 1, 1)]
void main(uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    if (HALVES && VECTORS)
        every<HalfVector>(thread);
    else if (HALVES)
        every<HalfScalar>(thread);
    else if (VECTORS)
        every<FloatVector>(thread);
    else
        every<FloatScalar>(thread);
}
