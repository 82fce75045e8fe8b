"""What Muon adds to a step: Newton-Schulz rounds on whole matrices, and the traffic that makes them whole."""

import math
from collections.abc import Mapping

from partitioning.plan import Plan
from partitioning.planner.links import Link
from partitioning.planner.program import FLOAT32, Program
from partitioning.rules import DATA, TENSOR


def seconds(program: Program, plan: Plan, links: Mapping[str, Link], flop_rate: float) -> float:
    hidden, widths = program.work.hidden_size, program.matrix_widths
    layers, own_layers = program.work.num_layers // plan.pipeline, _layers_per_chip(program, plan)
    uses_all_to_all = program.software.muon_gather_size is None
    # A round has three matmuls: the Gram matrix, its square (which the runner does not split), the update.
    square = 2 * hidden**3 / (plan.tensor if uses_all_to_all else 1)
    flops = sum(4 * hidden**2 * width / plan.tensor + square for width in widths)
    gram_bytes = (2 + uses_all_to_all) * program.dtype_bytes * hidden**2
    round_seconds = flops / flop_rate + len(widths) * links[TENSOR].gather(gram_bytes)

    layer_bytes = FLOAT32 * program.weights(plan).matrices
    if plan.is_sharded:
        moved = 2 * layer_bytes * (own_layers if uses_all_to_all else layers)  # there and back
    else:
        moved = layer_bytes * (layers - own_layers)
    return own_layers * program.muon_rounds * round_seconds + links[DATA].gather(moved)


def scratch_bytes(program: Program, plan: Plan) -> float:
    """The momentum of every layer's largest matrix, and the buffers of one round."""
    hidden, dtype_bytes = program.work.hidden_size, program.dtype_bytes
    matrix = hidden * max(program.matrix_widths) / plan.tensor
    held = program.work.num_layers // plan.pipeline
    if plan.is_sharded:
        gathered = program.software.muon_gather_size
        held = min(held, plan.data, gathered) if gathered else _layers_per_chip(program, plan)
    return 2 * FLOAT32 * held * matrix + (FLOAT32 + 2 * dtype_bytes) * (matrix + hidden**2)


def _layers_per_chip(program: Program, plan: Plan) -> int:
    """How many layers one chip works on."""
    layers, gather_size = program.work.num_layers // plan.pipeline, program.software.muon_gather_size
    if plan.is_sharded:
        return math.ceil(layers / min(plan.data, gather_size or plan.data))
    return layers if gather_size else layers // math.gcd(layers, plan.data)
