"""What a compiled program holds, sends and multiplies."""

from collections import Counter
from typing import Any, NamedTuple

from partitioning.compiled.hlo import ArrayType, Module, groups_of


class Collective(NamedTuple):
    kind: str
    group_size: int  # chips that take part; 2 for a send
    result_bytes: int
    in_loop: bool  # if not, it runs once a step
    times: int = 1  # how often it stands in the program


def memory_gib(compiled: Any) -> float:
    sizes = compiled.memory_analysis()
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (held + sizes.temp_size_in_bytes) / 2**30


def collectives(module: Module) -> list[Collective]:
    """Largest first."""
    counts: Counter[Collective] = Counter()
    for _, x, in_loop in module.walk():
        if collective := module.collective(x):
            sizes = [array.bytes for array in collective.results]
            if collective.opcode.endswith("-start") and collective.type.startswith("(("):
                sizes = sizes[len(collective.operands) :]
            kind = collective.opcode.removesuffix("-start")
            counts[Collective(kind, groups_of(collective).shape[1], sum(sizes), in_loop)] += 1
    found = (collective._replace(times=times) for collective, times in counts.items())
    return sorted(found, key=lambda collective: -collective.result_bytes)


def matmul_operands(module: Module) -> list[list[ArrayType]]:
    """The two factors of each matrix product, whether XLA or cuBLAS runs it."""
    return [
        [factor.results[0] for factor in computation.operands(x)[:2]]
        for computation in module.computations.values()
        for x in computation
        if x.opcode == "dot" or x.attribute("custom_call_target").startswith("__cublas")
    ]


def library_calls(module: Module) -> list[tuple[str, list[ArrayType]]]:
    """The name and the results of each."""
    return [
        (x.attribute("custom_call_target"), x.results)
        for _, x, _ in module.walk()
        if x.opcode == "custom-call"
    ]


def stored_arrays(module: Module) -> set[ArrayType]:
    """Those that reach memory. What is made inside a fusion stays in registers."""
    return {array for _, x, _ in module.walk() for array in x.results}
