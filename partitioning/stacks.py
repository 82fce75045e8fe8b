"""Between the stacked, padded and sharded arrays that a step uses, and one plain tensor a layer.

A host only ever touches the slices that its own devices hold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from partitioning.placement import Placement
from partitioning.rules import WeightSpec

Index = tuple[slice, ...]


class Blocks(NamedTuple):
    """One host's share of a tensor, which all hosts together cut into a regular grid."""

    shape: tuple[int, ...]
    block_shape: tuple[int, ...]
    own: list[tuple[Index, np.ndarray]]

    def fill(self, tensor: Any) -> None:
        """From anything that can be sliced."""
        for place, block in self.own:
            block[...] = tensor[place]


class HostShards:
    """This host's shards of one weight in its own memory. `tensors` has views of them, to be filled."""

    def __init__(self, placement: Placement, spec: WeightSpec, dtype: DTypeLike) -> None:
        self._shape, self._sharding = spec.padded_shape(placement.plan), placement.sharding(spec)
        self._shards: dict[tuple[int, ...], np.ndarray] = {}
        self.tensors = _no_blocks(placement, spec)
        for index in self._sharding.addressable_devices_indices_map(self._shape).values():
            if _corner(index) not in self._shards:  # devices that hold the same shard share one read
                shard = self._shards[_corner(index)] = np.zeros(spec.shard_shape(placement.plan), dtype)
                for layer, place, block in _views(placement, spec, index, shard):
                    self.tensors[layer].own.append((place, block))

    def to_devices(self) -> Array:
        """The host's copy is given up."""
        shards, self._shards, self.tensors = self._shards, {}, []
        return jax.make_array_from_callback(self._shape, self._sharding, lambda at: shards[_corner(at)])


def assemble(placement: Placement, spec: WeightSpec, tensors: Sequence[Any], dtype: DTypeLike) -> Array:
    """One weight on the devices, from its tensors in natural order."""
    shards = HostShards(placement, spec, dtype)
    for target, tensor in zip(shards.tensors, tensors, strict=True):
        target.fill(tensor)
    return shards.to_devices()


def copy_to_host(placement: Placement, spec: WeightSpec, weight: Array) -> list[Blocks]:
    """The reverse of `assemble`. Of several copies of a shard, only the first is taken."""
    tensors = _no_blocks(placement, spec)
    for shard in weight.addressable_shards:
        if shard.replica_id == 0:
            values = np.asarray(shard.data)
            if shard.device.platform == "cpu":  # a view of the buffer that the next step overwrites
                values = values.copy()
            for layer, place, block in _views(placement, spec, shard.index, values):
                tensors[layer].own.append((place, block))
    return tensors


def _no_blocks(placement: Placement, spec: WeightSpec) -> list[Blocks]:
    shape, block_shape = spec.shape[spec.stacked :], spec.shard_shape(placement.plan)[spec.stacked :]
    return [Blocks(shape, block_shape, []) for _ in range(spec.shape[0] if spec.stacked else 1)]


def _corner(index: Any) -> tuple[int, ...]:
    return tuple(part.start or 0 for part in index)


def _views(
    placement: Placement, spec: WeightSpec, index: Any, shard: np.ndarray
) -> list[tuple[int, Index, Any]]:
    """For each layer in a shard: its index, where its values belong in its tensor, and those less padding."""
    place = tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, spec.shape, strict=True))
    unpadded: Any = (*(slice(part.stop - part.start) for part in place), ...)  # a view, even of a scalar
    real = shard[unpadded]
    if not spec.stacked:
        return [(0, place, real)]
    return [(layer, place[1:], real[at, ...]) for at, layer in enumerate(placement.layer_order[place[0]])]
