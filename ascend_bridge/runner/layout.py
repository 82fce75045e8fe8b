"""Which part of a tensor each rank holds, in the terms of MindSpore's strategy files."""

import math
from dataclasses import dataclass
from functools import cache

Shape = tuple[int, ...]
WHOLE = -1  # in a tensor map: this axis is not split
ALL_REPLICAS = -1  # as a shard size


@dataclass(frozen=True)
class Layout:
    """The tensor split comes first. Optimizer sharding (ZeRO) then splits axis 0 among the replicas."""

    mesh: Shape  # of one pipeline stage
    tensor_map: Shape  # for each axis, the mesh axis that splits it, counted from the right
    shard_step: int = 0  # rank distance between replicas
    shard_size: int = 0  # replicas that axis 0 is split over; 0 without an optimizer shard

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh)

    @property
    def cuts(self) -> Shape:
        """Shards along each axis."""
        splits = self._splits()
        return (splits[0] * self._shards(), *splits[1:]) if splits else ()

    @property
    def copies(self) -> int:
        """Ranks of a stage that hold the same shard."""
        return self.ranks // math.prod(self.cuts)

    def block(self, rank: int) -> Shape:
        """The index along each axis of the shard that `rank` holds."""
        index = [0] * len(self.tensor_map)
        replica, replicas = 0, 1
        for mesh_axis, size in enumerate(reversed(self.mesh)):
            rank, coordinate = divmod(rank, size)
            if mesh_axis in self.tensor_map:
                index[self.tensor_map.index(mesh_axis)] = coordinate
            else:
                replica += coordinate * replicas
                replicas *= size
        if self.shard_size:
            index[0] = index[0] * self._shards() + replica % self._shards()
        return tuple(index)

    def shard_shape(self, shape: Shape) -> Shape:
        return tuple(size // cut for size, cut in zip(shape, self.cuts, strict=True))

    def region(self, shape: Shape, rank: int) -> tuple[slice, ...]:
        """Where the shard of `rank` lies in a whole tensor of `shape`."""
        sizes = self.shard_shape(shape)
        return tuple(slice(i * size, (i + 1) * size) for i, size in zip(self.block(rank), sizes, strict=True))

    @cache  # noqa: B019 (there are few layouts, and equal ones share an entry)
    def distinct_regions(self, shape: Shape) -> list[tuple[int, tuple[slice, ...]]]:
        """One rank for each shard, and where that shard goes."""
        first_holders = {self.block(rank): rank for rank in reversed(range(self.ranks))}
        return [(rank, self.region(shape, rank)) for rank in sorted(first_holders.values())]

    def _splits(self) -> Shape:
        return tuple(1 if axis == WHOLE else self.mesh[-1 - axis] for axis in self.tensor_map)

    def _shards(self) -> int:
        if self.shard_size == ALL_REPLICAS:
            return self.ranks // math.prod(self._splits())
        return self.shard_size or 1
