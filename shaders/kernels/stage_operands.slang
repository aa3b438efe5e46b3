// Stages a linear layer's input in device memory, as floats or as int8, with each row's norm factor.
// A workgroup for each row.
import common.activations;
import common.counters;
import common.operands;
import common.order;
import common.subgroup;

extern struct Dependency : IDependency = Barriers;
extern struct Operand : IOperand;

struct Arguments
{
    Dependency dependency;
    Order order;
    Input input;
    uint* staged;
    float* factors;
};
[vk::push_constant] Arguments arguments;

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID, uint localIndex: SV_GroupIndex)
{
    let thread = threadIndex(localIndex);
    let item = Order.item(workgroup);
    if (!arguments.order.has(item))
        return arguments.dependency.signal(thread);
    arguments.dependency.wait(thread);
    let source = arguments.order.source(item);
    let row = arguments.order.target(item);
    float squares = 0;
    for (uint first = 0; first < OCTETS; first += THREADS)
    {
        let octet = first + thread;
        let group = DevicePieces(arguments.staged, Operand.PIECES, row, octet / 4);
        Operand.stage(group, arguments.input.load(source, octet).weighted(squares), octet < OCTETS, thread);
    }
    let factor = Input.factor(squares, thread);
    if (thread == 0)
        arguments.factors[row] = factor;
    arguments.dependency.signal(thread);
}
