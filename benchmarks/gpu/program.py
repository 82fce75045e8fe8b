"""What a train step compiled for a GPU must look like. Each check yields the faults that it finds."""

import math
from collections.abc import Iterator

from pangu_jax import Config
from pangu_jax.planning import hardware_named, program_of
from partitioning.compiled import summary
from partitioning.compiled.hlo import Module
from partitioning.plan import Plan
from partitioning.planner.program import Program


def faults(config: Config, plan: Plan, module: Module) -> list[str]:
    program = program_of(config, hardware_named("h100"))
    vocabulary = math.ceil(config.model.vocab_size / plan.tensor)
    in_float8 = config.train.dtype == "float8"
    return [
        *attention_faults(module),
        *matmul_faults(module, in_float8, vocabulary),
        *storage_faults(program, plan, module),
    ]


def attention_faults(module: Module) -> Iterator[str]:
    if all(f"flash_{name}_kernel" in module.text for name in ("output", "query", "key")):
        return
    calls = [call for call in summary.library_calls(module) if "cudnn$fmha" in call[0]]
    backward = [results for name, results in calls if "Backward" in name]
    if len(backward) != 1 or len(calls) == 1:
        yield "attention is not fused, forward and backward"
    elif sum(len(array.shape) == 4 for array in backward[0]) > 3:
        yield "attention computes a gradient for its mask, as it does before jax 0.11"


def matmul_faults(module: Module, in_float8: bool, vocabulary: int) -> Iterator[str]:
    products = summary.matmul_operands(module)
    if not products:
        yield "no matmul was found"
    for factors in products:
        # In float8, only the loss's products stay wider.
        of_layer = in_float8 and not any(vocabulary in factor.shape for factor in factors)
        types = {factor.dtype[:2] for factor in factors}
        if types != {"f8" if of_layer else "bf"}:
            yield f"a matmul is not in {'float8' if of_layer else 'bfloat16'}: {factors}"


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
