"""What XLA must be told, so that the collectives of a step run beside its matmuls."""

from typing import Any

import jax

# As MaxText sets them for large runs on v4 to v6e.
TPU = {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
    "xla_enable_async_all_gather": "true",
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
}
NEWEST_TPU = 6


def overlap_options(platform: str, generation: int) -> dict[str, Any]:
    """For a step on several chips."""
    if platform != "gpu":
        return TPU if platform == "tpu" and generation <= NEWEST_TPU else {}
    options: dict[str, Any] = {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        # Whatever `overlapped` sends at once should travel as one message.
        "xla_gpu_all_gather_combine_threshold_bytes": 2**33,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 2**33,
        # The scheduler counts what a loop carries twice, and overlaps nothing once it thinks memory is short.
        "xla_gpu_memory_limit_slop_factor": 250,
    }
    if (0, 12, 2) <= jax.__version_info__ < (0, 13):  # these are new, and XLA refuses a name that it lacks
        # A stream for NVLink, so that nothing there queues behind a send.
        options["xla_gpu_collective_domain_assignment"] = "scale_up_fabric"
        # So that a small collective can start during a large one. Their stream keeps them in one order.
        options["xla_gpu_experimental_parallel_collective_overlap_limit"] = 2
    return options
