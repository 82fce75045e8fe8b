"""The seconds of one instruction: its arithmetic or its memory traffic, whichever takes longer."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from partitioning.compiled.hlo import ArrayType, Computation, Instruction, Module, groups_of, numbers
from partitioning.planner.hardware import Hardware
from partitioning.planner.links import link_of

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "after-all"}
READS_A_PART = {"slice", "dynamic-slice", "gather"}
UPDATES_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # and which operand is the update
# Attention's work in each of its kernels, in forward passes.
ATTENTION_PASSES = {"flash_output_kernel": 1, "flash_query_kernel": 1.1, "flash_key_kernel": 1.4}


@dataclass(frozen=True)
class Rates:
    """Shares of a chip's peaks. `benchmarks.planner.replay` fits the first three to an H100's steps."""

    matmul: float = 0.68
    memory: float = 0.64
    kernel_start_seconds: float = 1.6e-6
    # Of attention's FLOPs with nothing masked, on documents of 400 tokens.
    flash_attention: float = 0.645
    cudnn_attention: float = 0.255
    # Four published H100 runs gain 1.28 to 1.43 times from float8, 1.34 on average. With 76% of a step in
    # matmuls, that makes a product 1.5 times as fast, and not the 2 of the data sheet.
    float8_speedup: float = 1.5


class Cost(NamedTuple):
    kind: str  # matmul, attention or memory
    seconds: float


class Roofline:
    def __init__(self, module: Module, hardware: Hardware, chips: int, rates: Rates) -> None:
        self.module, self.hardware, self.chips, self.rates = module, hardware, chips, rates

    def kernel(self, computation: Computation, x: Instruction) -> Cost:
        if x.opcode in FREE:
            return Cost("memory", 0.0)
        operands = [array for operand in computation.operands(x) for array in operand.results]
        kind, arithmetic = self._arithmetic(computation, x, operands)
        if x.opcode == "custom-call":
            moved = sum(
                array.bytes for array in operands + x.results if array.dtype not in ("s8", "u8")
            )  # workspace
        else:
            callees = self.module.callees(x)
            moved = _traffic(self.module.computations[callees[0]]) if callees else _alone(computation, x)
        traffic = moved / (self.hardware.memory_bandwidth * 1e9 * self.rates.memory)
        return Cost(kind, self.rates.kernel_start_seconds + max(arithmetic, traffic))

    def transfer_seconds(self, operands: list[ArrayType], collective: Instruction) -> float:
        size, groups = sum(array.bytes for array in operands), groups_of(collective)
        members, kind = groups.shape[1], collective.opcode.removesuffix("-start")
        if members == 1:
            return 0.0
        distances = abs(groups[:, 1] - groups[:, 0])
        stride = int(distances[distances > 0].min())  # a permute may leave some where they are
        if kind == "collective-permute":  # as slow as its furthest pair
            return link_of(self.hardware, int(distances.max()) // stride + 1, stride, self.chips).send(size)
        link = link_of(self.hardware, members, stride, self.chips)
        if kind == "all-to-all":  # each piece goes straight to its chip, through the sender's own port
            return link.send(size * (1 - 1 / members)) + link.hops_seconds
        return {
            "all-gather": link.gather(size * members),
            "reduce-scatter": link.gather(size),
            "all-reduce": 2 * link.gather(size),
        }[kind]

    def _arithmetic(
        self, computation: Computation, x: Instruction, operands: list[ArrayType]
    ) -> tuple[str, float]:
        target = x.attribute("custom_call_target")
        if x.opcode == "dot" or target.startswith("__cublas"):
            summed = math.prod(
                operands[0].shape[n] for n in numbers(x.attribute("lhs_contracting_dim(?:s|ensions)"))
            )
            width = operands[0].bytes // math.prod(operands[0].shape)
            peak = self.hardware.peak_flops(max(width, 2)) * (self.rates.float8_speedup if width == 1 else 1)
            return "matmul", 2 * math.prod(x.results[0].shape) * summed / (peak * self.rates.matmul)
        if target.startswith("mosaic") and (
            name := re.search("|".join(ATTENTION_PASSES), x.attribute("op_name"))
        ):
            return "attention", self._attention(
                operands[0], ATTENTION_PASSES[name[0]] / self.rates.flash_attention
            )
        if "fmha" in target:
            return "attention", self._attention(
                operands[0], (2.5 if "Backward" in target else 1) / self.rates.cudnn_attention
            )
        fused = [self.module.computations[name] for name in self.module.callees(x)]
        dots = [(inner, dot) for inner in fused for dot in inner if dot.opcode in ("dot", "fusion")]
        seconds = sum(
            self._arithmetic(inner, dot, inner.operands(dot)[0].results)[1]
            for inner, dot in dots
            if dot.operands
        )
        return "matmul" if seconds else "memory", seconds

    def _attention(self, queries_BTHK: ArrayType, passes: float) -> float:
        return (
            passes * 4 * math.prod(queries_BTHK.shape) * queries_BTHK.shape[1] / self.hardware.peak_flops(2)
        )


def _alone(computation: Computation, x: Instruction) -> int:
    reads = sum(_read(computation, operand, [x]) for operand in computation.operands(x))
    return reads + _written(computation, x)


@lru_cache(2**14)
def _traffic(fused: Computation) -> int:
    """Bytes that a fusion reads and writes. What it makes on the way stays in registers."""
    reads = sum(
        _read(fused, x, [user for user in fused if x.name in user.operands])
        for x in fused
        if x.opcode == "parameter"
    )
    return reads + _written(fused, fused.root)


def _read(computation: Computation, x: Instruction, users: list[Instruction]) -> int:
    whole, parts = _size(x), 0
    for user in users:
        if user.opcode == "bitcast":
            parts += _read(computation, user, [each for each in computation if user.name in each.operands])
        elif user.operands[0] != x.name or user.opcode not in (*READS_A_PART, *UPDATES_IN_PLACE):
            return whole
        elif user.opcode in READS_A_PART:
            parts += _size(user)
    return min(whole, parts) if users else whole


def _written(computation: Computation, x: Instruction) -> int:
    operands = computation.operands(x)
    if x.opcode in UPDATES_IN_PLACE:
        return _size(operands[UPDATES_IN_PLACE[x.opcode]])
    if x.opcode in ("tuple", "bitcast"):
        return sum(_written(computation, operand) for operand in operands)
    return _size(x)


def _size(x: Instruction) -> int:
    return sum(array.bytes for array in x.results)
