"""The collectives among the tensor-parallel shards of one layer. `partitioning` supplies the real ones."""

from typing import Protocol

from jax import Array


class Collectives(Protocol):
    """Each default is what one device does. Splits, gathers and scatters are along axis 1, the sequence."""

    def index(self) -> Array | int:
        return 0

    def split_sequence(self, x: Array) -> Array:
        return x

    def all_gather(self, x: Array) -> Array:
        return x

    def reduce_scatter(self, x: Array) -> Array:
        return x

    def sum(self, x: Array) -> Array:
        return x

    def max(self, x: Array) -> Array:
        return x


class OneDevice(Collectives):
    pass
