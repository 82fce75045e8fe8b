"""What a train step compiled for a GPU must look like. Each check yields the faults that it finds."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from pangu_jax import Config
from pangu_jax.planning import hardware_named, program_of
from partitioning.compiled import summary
from partitioning.compiled.hlo import Module
from partitioning.plan import Plan
from partitioning.planner.program import FLOAT32, Program, uses_fsdp

NARROW = 2  # bytes of a bfloat16
SLACK = 1.01  # for the loss, the gradient norm and other scalars


class Need(NamedTuple):
    """As often as it stands in the program. A loop's body counts once."""

    kind: str
    in_loop: bool
    result_bytes: float
    times: int = 1


def faults(config: Config, plan: Plan, module: Module) -> list[str]:
    program = program_of(config, hardware_named("h100"))
    found = [*attention_faults(module), *matmul_faults(module), *storage_faults(program, plan, module)]
    if plan.pipeline > 1 and plan.tensor > 1 and uses_fsdp(plan):
        found += collective_faults(needs(program, plan), summary.collectives(module))
    return found


def attention_faults(module: Module) -> Iterator[str]:
    if all(f"flash_{name}_kernel" in module.text for name in ("output", "query", "key")):
        return
    calls = [call for call in summary.library_calls(module) if "cudnn$fmha" in call[0]]
    backward = [results for name, results in calls if "Backward" in name]
    if len(backward) != 1 or len(calls) == 1:
        yield "attention is not fused, forward and backward"
    elif sum(len(array.shape) == 4 for array in backward[0]) > 3:
        yield "attention computes a gradient for its mask, as it does before jax 0.11"


def matmul_faults(module: Module) -> Iterator[str]:
    products = summary.matmul_operands(module)
    if wide := [factors for factors in products if {factor.dtype for factor in factors} != {"bf16"}]:
        yield f"{len(wide)} of {len(products)} matmuls are not bfloat16, such as that of {wide[0]}"
    elif not products:
        yield "no matmul was found"


def storage_faults(program: Program, plan: Plan, module: Module) -> Iterator[str]:
    work, tokens = program.work, program.microbatch_tokens(plan)
    vocabulary = math.ceil(work.vocab_size / plan.tensor)
    a_block = min(tokens, program.software.logit_rows or tokens) * vocabulary
    scores = tokens * program.scores_per_token(plan)
    for array in summary.stored_arrays(module):
        size = math.prod(array.shape)
        if array.shape.count(work.seq_len) > 1 and size == scores:
            yield f"attention scores are stored: {array}"
        elif {vocabulary, work.vocab_size} & set(array.shape):
            is_table = size <= vocabulary * work.hidden_size and work.hidden_size in array.shape
            if size > a_block and not is_table:
                yield f"more than a block of logits is stored: {array}"


def needs(program: Program, plan: Plan) -> list[Need]:
    """Of a plan with a pipeline, tensor parallelism and a sharded optimizer."""
    whole, owned = program.weights(plan), program.sharded_weights(plan)
    layers, tokens = program.work.num_layers // plan.pipeline, program.microbatch_tokens(plan)
    stream, vectors = NARROW * tokens * program.work.hidden_size, layers * (whole.layer - whole.matrices)
    found = [
        # Two of each forward and two back for a layer, which gathers its two inputs again; and a pair each
        # for the embedding and the loss.
        Need("all-gather", True, stream, 8),
        Need("reduce-scatter", True, stream / plan.tensor, 6),
        Need("collective-permute", True, stream / plan.tensor, 2),
        Need("all-reduce", True, 2 * FLOAT32 * tokens, 2),  # each token's largest logit, and its two sums
        # Once a step: weights are gathered, gradients scattered, and those of copies summed.
        Need("all-gather", False, NARROW * layers * whole.matrices + FLOAT32 * (vectors + whole.shared)),
        Need("reduce-scatter", False, FLOAT32 * (layers * owned.layer + owned.shared)),
        Need("all-reduce", False, FLOAT32 * (owned.shared + vectors)),
    ]
    matrices = len(program.matrix_widths)
    if rounds := program.muon_rounds * matrices:
        gram, turns = program.work.hidden_size**2, math.ceil(layers / plan.data)
        found += [
            Need("all-to-all", False, 2 * FLOAT32 * turns * whole.matrices),
            Need("reduce-scatter", True, NARROW * gram / plan.tensor, rounds),
            Need("all-gather", True, NARROW * gram, 2 * rounds),
            Need("all-reduce", True, FLOAT32 * matrices, matrices),  # their norms, which XLA may join
        ]
    return found


def collective_faults(needed: list[Need], found: list[summary.Collective]) -> Iterator[str]:
    """XLA joins and splits those that run once a step, so only their bytes are compared."""
    for kind, in_loop in sorted({(x.kind, x.in_loop) for x in found}):
        sent, due = ([x for x in side if (x.kind, x.in_loop) == (kind, in_loop)] for side in (found, needed))
        name = f"{kind} {'in a loop' if in_loop else 'once a step'}"
        if not in_loop:
            size, most = (sum(x.result_bytes * x.times for x in side) for side in (sent, due))
            if size > SLACK * most:
                yield f"{name}: {size:,} bytes, where {most:,.0f} are needed"
            continue
        for size in {x.result_bytes for x in sent}:
            times, most = (sum(x.times for x in side if x.result_bytes >= size) for side in (sent, due))
            if times > most:
                yield f"{name}: {times} of {size:,} bytes or more, where {most} are needed"
