"""Devices in a grid, placed so that the axis that talks most has the fastest links."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from input_pipeline.io.errors import UserError
from partitioning.plan import Plan, divisors
from partitioning.rules import MESH_AXES, mesh_shape


def build_mesh(plan: Plan, devices: Sequence[Any]) -> Mesh:
    return Mesh(device_grid(plan, devices), MESH_AXES)


def device_grid(plan: Plan, devices: Sequence[Any]) -> np.ndarray:
    shape = tuple(mesh_shape(plan).values())
    if devices[0].platform == "tpu":
        return _tpu_grid(shape, devices)
    # Launchers number processes server by server and rack by rack. With tensor the fastest-changing axis and
    # data the slowest, a tensor group shares a server, a pipeline has neighbours, and data crosses racks.
    in_order = sorted(devices, key=lambda device: (device.process_index, device.id))
    return np.reshape(in_order, shape)


def _tpu_grid(shape: tuple[int, ...], devices: Sequence[Any]) -> np.ndarray:
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    # Slices talk over the data-centre network: data crosses it first, and the pipeline only if it must.
    data, stages, tensor = shape
    across_data = divisors(data, slices)[-1]
    across_stages = slices // across_data
    if stages % across_stages:
        raise UserError(
            f"parallel.data={data} × parallel.pipeline={stages} must be a multiple of the {slices} TPU "
            f"slices, or parallel.tensor={tensor} would cross the network between them"
        )
    within = (data // across_data, stages // across_stages, tensor)
    across = (across_data, across_stages, 1)
    return mesh_utils.create_hybrid_device_mesh(within, across, devices, allow_split_physical_axes=True)
