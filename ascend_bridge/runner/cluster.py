"""Joining the other ranks, and telling MindSpore's compiler the plan."""

import os
from dataclasses import dataclass

import mindspore as ms
import numpy as np
from mindspore import communication, ops
from mindspore._c_expression import MSContext

from .errors import RunnerError
from .plan import ASCEND_910, ASCEND_910B, RunPlan

TESTED_VERSIONS = ("2.10.0",)


@dataclass(frozen=True)
class Cluster:
    rank: int
    size: int

    @property
    def is_reporter(self) -> bool:
        """One rank logs and commits checkpoints. Under a pipeline only the last stage knows the loss."""
        return self.rank == self.size - 1

    def any_of_each(self, *flags: bool) -> list[bool]:
        """For each flag, whether some rank raises it. Every rank waits here for the others."""
        if self.size == 1:
            return list(flags)
        return (ops.AllReduce()(ms.Tensor(np.array(flags, np.float32))).asnumpy() > 0).tolist()

    def any(self, flag: bool) -> bool:
        return self.any_of_each(flag)[0]

    def all_equal(self, number: int) -> bool:
        """Whether all ranks hold the same 32-bit number."""
        bits = [bool(number >> place & 1) for place in range(32)]
        return not self.any(self.any_of_each(*bits) != bits)


def use_device(device: str, untested_version: bool = False) -> None:
    if ms.__version__ not in TESTED_VERSIONS and not untested_version:
        raise RunnerError(
            f"MindSpore {ms.__version__} is untested; install {' or '.join(TESTED_VERSIONS)}, "
            "or pass --untested_version to rely on the self-check alone"
        )
    try:
        ms.set_device(device)
    except RuntimeError as error:
        raise RunnerError(f"MindSpore cannot use {device} here: {str(error).splitlines()[0]}") from None
    # The first 910 would get O2, the deprecated GE back end.
    ms.set_context(mode=ms.GRAPH_MODE, jit_config={"jit_level": "O0"})


def _require_chip(hardware: str) -> None:
    """Only the first 910 saturates and lacks bfloat16. Later chips run the 910B's program."""
    chip = MSContext.get_instance().get_ascend_soc_version()
    if (right := ASCEND_910 if chip == ASCEND_910 else ASCEND_910B) != hardware:
        raise RunnerError(
            f"this export is for {hardware}, but the chip is {chip}; export again with --hardware={right}"
        )


def join(plan: RunPlan, device: str, untested_version: bool = False) -> Cluster:
    parallel = plan.parallel
    if device == "CPU" and (
        parallel.shards_weights or plan.recipe.dtype == "bfloat16" or plan.fused_attention
    ):
        raise RunnerError(
            "on a CPU, MindSpore runs only data parallelism, without bfloat16 or fused attention"
        )
    use_device(device, untested_version)
    if device == "Ascend":
        _require_chip(plan.hardware)
    started = int(os.environ.get("MS_WORKER_NUM") or os.environ.get("RANK_SIZE") or 1)
    if started != parallel.chips:
        raise RunnerError(f"the plan has {parallel.chips} ranks, but {started} started; use launch.sh")
    if parallel.chips == 1:
        return Cluster(0, 1)
    communication.init()
    if parallel.shards_weights:
        ms.set_auto_parallel_context(
            parallel_mode="semi_auto_parallel",
            device_num=parallel.chips,
            full_batch=True,
            gradients_mean=False,
            pipeline_stages=parallel.pipeline,
            enable_parallel_optimizer=parallel.shards_optimizer,
            parallel_optimizer_config={"parallel_optimizer_threshold": 0},
        )
    if parallel.pipeline > 1:
        ms.set_auto_parallel_context(
            pipeline_config={"pipeline_interleave": True, "pipeline_scheduler": "1f1b"}
        )
    return Cluster(communication.get_rank(), parallel.chips)
