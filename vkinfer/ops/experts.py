"""The linear layers of the experts that a mixture has chosen for each token.

One token's experts are multiplied as one matrix, in one dispatch, which on a GPU also chooses them. A few tokens may
each go that way too. Many tokens' choices are sorted by expert first.
"""

from dataclasses import dataclass, replace
from itertools import product

from vkinfer.gpu.commands import Dispatch
from vkinfer.gpu.kernel import kernel
from vkinfer.ops import epilogues
from vkinfer.ops.arithmetic import divide_up, power_of_two_from
from vkinfer.ops.epilogues import Epilogue
from vkinfer.ops.few_rows import FewRows, FewTile, SplitTile
from vkinfer.ops.formats import GROUP
from vkinfer.ops.matmul import Matmul
from vkinfer.ops.matvec import Selection, matvec
from vkinfer.ops.norm import Norm
from vkinfer.ops.rotate import rotated
from vkinfer.ops.routing import Router, Routing
from vkinfer.ops.staging import Input, Order, operand_for
from vkinfer.ops.step import Rows, Step
from vkinfer.ops.weights import Experts
from vkinfer.ops.workspace import Workspace


@dataclass(frozen=True)
class FewChoices:
    """Experts that each have only a few tokens, as when several sequences decode. The time is that of reading them."""

    matmul: Matmul

    def default(self, workspace: Workspace) -> SplitTile:
        steps = divide_up(self.matmul.columns, 4 * GROUP)
        return SplitTile(1, self.matmul.tokens, 4 if steps >= 8 else 2)

    def candidates(self, workspace: Workspace) -> list[SplitTile]:
        return [SplitTile(height, self.matmul.tokens, warps) for height, warps in product((1, 2, 4), (1, 2, 4, 8))]


def into_experts(
    step: Step, name: str, x: Rows, experts: Experts, routing: Routing, epilogue: Epilogue, norm: Norm | None = None
) -> None:
    """Takes each token through a linear layer of each of its experts. The epilogue gets a row for each choice."""
    epilogue = epilogue.after("ExpertBiased", experts.biases, routing.chosen, sizes=(experts.rows,))
    epilogue = epilogue.after("ExpertScaled", experts.scales, routing.chosen)
    input = Input(name, *rotated(step, x, norm, experts.rotation))
    if routing.by_token:
        kind = "Routed" if routing.pending else "Stacked"
        _as_one_matrix(step, input, experts, routing, epilogue, f"{kind}<{experts.parameters}, {routing.used}>")
    else:
        _by_expert(step, input, experts, routing, epilogue)


def out_of_experts(step: Step, name: str, hidden: Rows, experts: Experts, routing: Routing, epilogue: Epilogue) -> None:
    """Takes each choice's row, already weighted, through its expert's last layer.

    The epilogue gets each token's sum.
    """
    hidden, _ = rotated(step, hidden, None, experts.rotation, routing.used)
    sizes = experts.rows, routing.used
    epilogue = epilogue.after("MixtureBiased", experts.biases, routing.chosen, routing.weights, sizes=sizes)
    if routing.by_token:
        joined = Input(name, Rows(hidden.buffer, routing.tokens, routing.used * hidden.stride), None)
        slang_type = f"Joined<{experts.parameters}, {routing.used}, {experts.columns}>"
        return _as_one_matrix(step, joined, experts, routing, epilogue, slang_type)
    results, threads = step.rows("expert results", routing.choices, experts.rows), step.threads(128)
    _by_expert(step, Input(name, hidden, None), experts, routing, epilogues.store(results))
    variant = kernel(
        "sum_choices", THREADS=threads, Epilogue=epilogue.slang_type, USED=routing.used, WIDTH=experts.rows
    )
    groups = (divide_up(experts.rows, 2 * threads), routing.tokens)
    dispatch = Dispatch(variant, groups, (step.batch, results.buffer, *epilogue.arguments))
    step.add("sum choices", dispatch, bytes=results.buffer.size)


def _as_one_matrix(
    step: Step, input: Input, experts: Experts, routing: Routing, epilogue: Epilogue, slang_type: str
) -> None:
    rows = experts.rows * (1 if slang_type.startswith("Joined") else routing.used)
    router, routing.pending = routing.pending or Router((routing.chosen,), {}), None
    arguments = (experts.address, *router.arguments)
    selection = Selection(experts.format, rows, experts.bytes_each, slang_type, arguments, (*router.constants.items(),))
    _add(step, input, experts, routing, *matvec(step, input, [selection], epilogue))


def _by_expert(step: Step, input: Input, experts: Experts, routing: Routing, epilogue: Epilogue) -> None:
    workspace, each = step.workspace, power_of_two_from(divide_up(routing.choices, routing.experts))
    operand, decoding = operand_for([experts.format], workspace.capabilities), step.narrowed or not step.shape.prompts
    problem = Matmul((experts.format,), operand, experts.rows, experts.columns, max(each, 32), routing.busy)
    tile: FewTile
    if decoding and each <= 8 and workspace.fragments is not None:
        tile = step.tile(input.layer, FewChoices(replace(problem, tokens=max(2 * each, 8))))
    elif decoding and each <= 4 and not workspace.capabilities.cpu:  # a matmul's tile would be nearly empty
        tile = step.tile(input.layer, FewRows(replace(problem, tokens=max(2 * each, 4))))
    else:
        tile = step.tile(input.layer, problem)
    grouping = routing.grouping(step, tile.tokens)
    order = Order(grouping.places, routing.used, routing.choices // input.rows.count, grouping.count * tile.tokens)
    launch = tile.launch(step, replace(input, order=order), problem)
    tiling = f"ByExpert<{experts.parameters}>", (experts.address, grouping.tiles, grouping.choices)
    _add(
        step, input, experts, routing, launch.dispatch(experts.format, experts.rows, grouping.count, *tiling, epilogue)
    )


def _add(step: Step, input: Input, experts: Experts, routing: Routing, *dispatches: Dispatch) -> None:
    flops = 2 * routing.choices * experts.rows * experts.columns
    step.add(f"{input.layer} {experts.format.name}", *dispatches, bytes=routing.busy * experts.bytes_each, flops=flops)
