"""The measured matmul rate and link bandwidths, and the planner's fields that follow from them."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from input_pipeline.io.errors import UserError
from partitioning.hosts import decide_on_first_host
from partitioning.planner.hardware import HARDWARE, Hardware

# For a CPU, and for an accelerator, which needs more to reach its peak.
MATRIX_SIDES, GATHERED_BYTES = (512, 8192), (2**22, 2**28)
REPEATS = 5
STRAGGLER = 0.7  # of the median rate. Every step waits for the slowest device.
LINKS = {  # by mesh axis, slowest first
    "cluster_bandwidth": "between racks",
    "rack_bandwidth": "between servers",
    "server_bandwidth": "within a server",
}


def matmul_tflops(dtype: Any) -> list[float]:
    """Of each device in the job. A device whose product is wrong is refused."""
    own = [_time_matmul(device, dtype) for device in jax.local_devices()]

    def combine(by_host: list[list[tuple[float, bool]]]) -> list[float]:
        for host, devices in enumerate(by_host):
            for number, (_, is_right) in enumerate(devices):
                if not is_right:
                    raise UserError(f"device {number} of host {host} multiplies matrices wrongly")
        return [rate for devices in by_host for rate, _ in devices]

    return decide_on_first_host(own, combine)


def _time_matmul(device: Any, dtype: Any) -> tuple[float, bool]:
    side = MATRIX_SIDES[device.platform != "cpu"]
    # Small whole numbers: their sums are exact in any number type, and the chip draws a realistic power.
    matrix = np.random.default_rng(0).integers(-3, 4, (side, side), np.int8)
    x = jax.device_put(matrix, device).astype(dtype)
    seconds, probe = _median_seconds(partial(_square, x)), np.arange(side) % 7 + 1.0
    expected = np.einsum("ij,j", matrix, np.einsum("ij,j", matrix, probe))
    return 2 * side**3 / seconds / 1e12, np.array_equal(np.einsum("ij,j", _square(x), probe), expected)


@jax.jit
def _square(x: Array) -> Array:
    return jnp.dot(x, x, preferred_element_type=jnp.float32)


def stragglers(tflops: list[float]) -> list[int]:
    least = STRAGGLER * statistics.median(tflops)
    return [device for device, rate in enumerate(tflops) if rate < least]


def link_bandwidths(hardware: Hardware) -> dict[str, float]:
    """One-way GB/s a chip, in all-gathers on all chips at once, for each kind of link that the job has."""
    devices = sorted(jax.devices(), key=lambda x: (getattr(x, "slice_index", 0), x.process_index, x.id))
    server = np.gcd(hardware.chips_per_server, len(devices))
    servers = len(devices) // server
    rack = hardware.servers_per_rack
    rack = rack if rack > 1 and servers % rack == 0 else servers
    mesh = Mesh(np.reshape(devices, (-1, rack, server)), tuple(LINKS))
    own = {axis: _time_all_gather(mesh, axis) for axis in reversed(LINKS) if mesh.shape[axis] > 1}
    return decide_on_first_host(own, lambda by_host: {axis: min(x[axis] for x in by_host) for axis in own})


def _time_all_gather(mesh: Mesh, axis: str) -> float:
    size, spec = mesh.shape[axis], PartitionSpec(mesh.axis_names)
    numbers = GATHERED_BYTES[jax.default_backend() != "cpu"] // 4 // size
    x = jnp.ones((mesh.size, numbers), jnp.float32, device=NamedSharding(mesh, spec))
    gather = jax.shard_map(partial(lax.all_gather, axis_name=axis), mesh=mesh, in_specs=spec, out_specs=spec)
    return 4 * numbers * (size - 1) / _median_seconds(partial(jax.jit(gather), x)) / 1e9


def _median_seconds(work: Callable[[], Array]) -> float:
    times = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        work().block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])  # the first compiles


def planner_fields(
    hardware: Hardware, tflops: float, number_bytes: int, speedup: float, links: dict[str, float]
) -> dict[str, float]:
    """With these, the planner's rates are the measured ones. It multiplies its matmul rate by `speedup`."""
    share = tflops * 1e12 / speedup / hardware.peak_flops(number_bytes)
    fields = {"matmul_efficiency": share}
    if hardware.name not in HARDWARE or share > 1:  # the table's peaks are not this chip's
        peaks = {"tflops": hardware.tflops * share, "float32_tflops": hardware.float32_tflops * share}
        fields = peaks | {"matmul_efficiency": 1}
    fields |= {name: rate / hardware.link_efficiency for name, rate in links.items()}
    return fields | {"chips_per_server": hardware.chips_per_server, "memory_gib": hardware.memory_gib}
