"""A parallel plan, the sizes that it divides, and the rules that make it valid."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Literal

from input_pipeline.io.errors import UserError

Recompute = Literal["none", "selective", "full"]
# A ring rounds its sum at each chip. Past this many, terms that agree are lost beside their own sum.
MOST_16_BIT_TERMS = 128
LEAST_MESSAGE = 750_000  # weights from each chip; for fewer, a ring's latency is a large part of its time


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The sizes of one training step."""

    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    seq_len: int
    vocab_size: int
    batch_size: int

    @property
    def layer_flops(self) -> int:
        """Forward FLOPs of one token in one layer. By convention, masked attention is counted in full."""
        return 4 * self.hidden_size * (2 * self.hidden_size + self.ffn_size + self.seq_len)

    @property
    def head_flops(self) -> int:
        return 2 * self.hidden_size * self.vocab_size

    @property
    def step_flops(self) -> int:
        """Useful work: a forward pass, a backward pass at twice its cost, and no recomputation."""
        return 3 * (self.num_layers * self.layer_flops + self.head_flops) * self.batch_size * self.seq_len


@dataclass(frozen=True, kw_only=True)
class Plan:
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    microbatches: int = 1  # a step, for each data shard
    interleave: int = 1  # chunks of layers a stage (virtual pipeline stages)
    optimizer_shard: bool = False  # ZeRO: weights and optimizer state are split over `data`
    recompute: Recompute = "none"  # remat, or activation checkpointing

    @property
    def chips(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def is_sharded(self) -> bool:
        return self.optimizer_shard and self.data > 1

    @property
    def gathers_layer_by_layer(self) -> bool:
        """Whether sharded weights are gathered at each use, as in FSDP. A pipeline gathers once a step."""
        return self.is_sharded and self.pipeline == 1

    @property
    def reduces_in_16_bits(self) -> bool:
        """Whether a run in bfloat16 sums its matrices' gradients over `data` in that type too."""
        return self.is_sharded or self.data <= MOST_16_BIT_TERMS  # see `scatter_gradient`

    def lanes(self, batch_size: int) -> int:
        """Unrolled, a microbatch goes in two halves, to hide tensor collectives; see `lanes.py`."""
        return 2 if self.tensor > 1 and batch_size // (self.data * self.microbatches) % 2 == 0 else 1

    def unrolls(self, num_layers: int, most_unrolled_layers: int) -> bool:
        """Whether a stage's layers are written out, and not looped over; see `unrolled.py`."""
        return num_layers // self.pipeline <= most_unrolled_layers

    def __str__(self) -> str:
        return " ".join(f"{name}={str(value).lower()}" for name, value in asdict(self).items())

    def check(self, work: Workload, chips: int) -> None:
        if problem := next(self.problems(work, chips), None):
            raise UserError(problem)

    def problems(self, work: Workload, chips: int) -> Iterator[str]:
        split = {"num_heads": work.num_heads, "ffn_size": work.ffn_size, "seq_len": work.seq_len}
        yield from _must_divide("tensor", self.tensor, {f"model.{n}": size for n, size in split.items()})
        yield from _must_divide("pipeline", self.pipeline, {"model.num_layers": work.num_layers})
        if self.pipeline == 1 and self.interleave > 1:
            yield f"parallel.interleave={self.interleave} needs parallel.pipeline above 1; choose 1"
        stage_layers = {"the layers of a stage": work.num_layers // self.pipeline}
        yield from _must_divide("interleave", self.interleave, stage_layers)
        yield from _must_divide("data", self.data, {"train.batch_size": work.batch_size})
        shard_rows = {"the rows of a data shard": work.batch_size // self.data}
        yield from _must_divide("microbatches", self.microbatches, shard_rows)
        if self.optimizer_shard:
            for problem in _must_divide("data", self.data, {"model.hidden_size": work.hidden_size}):
                yield f"with parallel.optimizer_shard=true, {problem}, or set it to false"
        if self.chips != chips:
            others = self.tensor * self.pipeline
            fix = (
                f"parallel.data={chips // others} would"
                if chips % others == 0
                else (f"tensor × pipeline must be one of {divisors(chips)} to")
            )
            yield (
                f"parallel.data={self.data} × parallel.tensor={self.tensor} × "
                f"parallel.pipeline={self.pipeline} is {self.chips} devices, but there are {chips}; {fix} fit"
            )


def bucket_size(layer_shard: int) -> int:
    """Layers that FSDP gathers in one message, if a chip owns `layer_shard` weights of each."""
    return -(-LEAST_MESSAGE // layer_shard)


def divisors(*sizes: int) -> list[int]:
    return [n for n in range(1, min(sizes) + 1) if all(size % n == 0 for size in sizes)]


def _must_divide(field: str, value: int, sizes: dict[str, int]) -> Iterator[str]:
    for name, size in sizes.items():
        if size % value:
            yield (
                f"parallel.{field}={value} does not divide {name} ({size}); "
                f"choose one of {divisors(*sizes.values())}"
            )
