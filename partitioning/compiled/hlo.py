"""XLA's optimised HLO, parsed from its text. Instructions stand in the order in which they run."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "collective-permute", "all-to-all")
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^\s+(ROOT )?(%\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](?:\{([\d,]*))?")
_NAME = re.compile(r"%[\w.-]+")


class ArrayType(NamedTuple):
    dtype: str  # as XLA writes it: bf16, f32
    shape: tuple[int, ...]
    bytes: int
    layout: tuple[int, ...]  # its axes, from the one that varies fastest in memory


@dataclass(frozen=True, eq=False)
class Instruction:
    name: str
    type: str
    opcode: str
    arguments: str  # the names of its operands, or a constant's value, or a parameter's number
    attributes: str

    @cached_property
    def operands(self) -> list[str]:
        return _NAME.findall(self.arguments)

    @cached_property
    def results(self) -> list[ArrayType]:
        """The arrays of a nested tuple, in order. Those of an asynchronous start begin with its operands."""
        found = [
            (name, int(bits or 8), numbers(x), numbers(y)) for name, bits, x, y in _ARRAY.findall(self.type)
        ]
        return [
            ArrayType(name, shape, bits * math.prod(shape) // 8, order) for name, bits, shape, order in found
        ]

    def attribute(self, name: str) -> str:
        """From the instruction or its backend config, less any brackets or quotes. Empty if it is absent."""
        found = re.search(
            rf'\b{name}(?:=|":)(?:\{{(.*?)\}}(?=,\s|$)|\[(.*?)\]|"(.*?)"|([^,\s}}]+))', self.attributes
        )
        return next(filter(None, found.groups()), "") if found else ""


@dataclass(frozen=True, eq=False)
class Computation:
    instructions: dict[str, Instruction]
    root: Instruction

    def operands(self, instruction: Instruction) -> list[Instruction]:
        return [self.instructions[name] for name in instruction.operands]

    def __iter__(self) -> Iterator[Instruction]:
        return iter(self.instructions.values())


class Module:
    def __init__(self, text: str) -> None:
        self.text, self.computations = text, dict[str, Computation]()
        for is_entry, name, body in _COMPUTATION.findall(text):
            rows = _INSTRUCTION.findall(body)
            instructions = {row[1]: Instruction(*row[1:]) for row in rows}
            root = next(row[1] for row in rows if row[0])
            self.computations[name] = Computation(instructions, instructions[root])
            if is_entry:
                self.entry = name

    @classmethod
    def of(cls, compiled: Any) -> "Module":
        """`as_text` leaves out large constants, and a pipeline's schedule is one."""
        from jaxlib._hlo import HloPrintOptions

        options = HloPrintOptions()
        options.print_large_constants = True
        return cls(compiled.runtime_executable().hlo_modules()[0].to_string(options))

    def callees(self, instruction: Instruction) -> list[str]:
        """A loop's condition and body, a conditional's branches in order, or what is called or fused."""
        if instruction.opcode == "while":
            names = ["condition", "body"]
        elif instruction.opcode == "conditional":
            names = ["branch_computations", "false_computation", "true_computation"]
        else:
            names = ["to_apply" if instruction.opcode == "call" else "calls"]
        return [callee for name in names for callee in _NAME.findall(instruction.attribute(name))]

    def collective(self, instruction: Instruction) -> Instruction | None:
        """The collective that an instruction runs or starts, which may be wrapped in a computation."""
        if instruction.opcode == "async-start":
            return self.collective(self.computations[self.callees(instruction)[0]].root)
        return instruction if instruction.opcode.removesuffix("-start") in COLLECTIVES else None

    def walk(
        self, name: str | None = None, in_loop: bool = False
    ) -> Iterator[tuple[Computation, Instruction, bool]]:
        """Every instruction outside a fusion, with whether it is in a loop."""
        computation = self.computations[name or self.entry]
        for instruction in computation:
            yield computation, instruction, in_loop
            if instruction.opcode in ("while", "conditional", "call"):
                for callee in self.callees(instruction):
                    yield from self.walk(callee, in_loop or instruction.opcode == "while")


def groups_of(collective: Instruction) -> np.ndarray:
    """[groups, members] of chips. For a permute, each source and its target."""
    text = collective.attributes
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{\{(.*?)\}\}", text):
        return np.array([numbers(group) for group in listed[1].split("},{")])
    if iota := re.search(r"replica_groups=\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        shape, source, order = (numbers(x or "") for x in iota.groups())
        return (
            np.arange(math.prod(source)).reshape(source).transpose(order or range(len(source))).reshape(shape)
        )
    mesh = re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", text)
    if not mesh:
        return np.zeros((1, 1), int)
    # A group spans some axes of a mesh. `'axis':(a)b` is the b chips that follow a factor a of that axis.
    parts = {
        name: (int(a or 1), int(b or 0)) for name, a, b in re.findall(r"'(\w+)'(?::\((\d+)\)(\d+))?", mesh[2])
    }
    factors = []
    for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1]):
        before, within = parts.get(name, (1, 1))
        factors += [before, within or int(size), int(size) // before // (within or int(size))]
    spanned = range(1, len(factors), 3)
    chips = np.moveaxis(np.arange(math.prod(factors)).reshape(factors), spanned, range(-len(spanned), 0))
    return chips.reshape(-1, math.prod(factors[1::3]))


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"-?\d+", text)))
