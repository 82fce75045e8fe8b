"""What Muon adds to a step: Newton-Schulz rounds on whole matrices, and the traffic that makes them whole."""

import math
from collections.abc import Mapping

from partitioning.plan import Plan
from partitioning.planner.links import Link
from partitioning.planner.program import FLOAT32, Program, is_sharded
from partitioning.rules import DATA, TENSOR


def seconds(program: Program, plan: Plan, links: Mapping[str, Link], flop_rate: float) -> float:
    hidden, widths = program.work.hidden_size, program.matrix_widths
    layers, turns = program.work.num_layers // plan.pipeline, _turns(program, plan)
    trades = program.software.muon_turns is None
    # A round is a Gram matrix, its square (which the runner does not split), and their mix times the matrix.
    square = 2 * hidden**3 / (plan.tensor if trades else 1)
    flops = sum(4 * hidden**2 * width / plan.tensor + square for width in widths)
    gram_bytes = (2 + trades) * program.number_bytes * hidden**2
    a_round = flops / flop_rate + len(widths) * links[TENSOR].gather(gram_bytes)

    layer_bytes = FLOAT32 * program.weights(plan).matrices
    if is_sharded(plan):
        moved = 2 * layer_bytes * (turns if trades else layers)  # there and back
    else:
        moved = layer_bytes * (layers - turns)
    return turns * program.muon_rounds * a_round + links[DATA].gather(moved)


def scratch_bytes(program: Program, plan: Plan) -> float:
    """The momentum of every layer's largest matrix, and the buffers of one round."""
    hidden, narrow = program.work.hidden_size, program.number_bytes
    matrix = hidden * max(program.matrix_widths) / plan.tensor
    held = program.work.num_layers // plan.pipeline
    if is_sharded(plan):
        gathered = program.software.muon_turns
        held = min(held, plan.data, gathered) if gathered else _turns(program, plan)
    return 2 * FLOAT32 * held * matrix + (FLOAT32 + 2 * narrow) * (matrix + hidden**2)


def _turns(program: Program, plan: Plan) -> int:
    """How many layers one chip works on."""
    layers, most = program.work.num_layers // plan.pipeline, program.software.muon_turns
    if is_sharded(plan):
        return math.ceil(layers / min(plan.data, most or plan.data))
    return layers if most else layers // math.gcd(layers, plan.data)
