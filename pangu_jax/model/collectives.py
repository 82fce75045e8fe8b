"""What the shards of one layer exchange. `partitioning` supplies the real thing."""

from typing import Protocol

from jax import Array


class Collectives(Protocol):
    """Each default is what one device does. The sequence is axis 1."""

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
