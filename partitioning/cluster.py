"""Joining a launcher's processes into one JAX program."""

import logging
import os
import socket
import threading

import jax

from input_pipeline.io.errors import UserError
from partitioning.gpus import assign_gpus, visible_gpus
from partitioning.hosts import decide_on_first_host, place_in_job, require_same
from partitioning.launchers import ALONE, Launch, find_launch

HEARTBEAT_SECONDS = 60
JOIN_SECONDS = 300

logger = logging.getLogger(__name__)


def join_cluster(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    tpu_pod: bool = False,
) -> None:
    """Call before any other use of JAX. A lone process looks up no address. A second call only checks."""
    flags = coordinator, num_processes, process_id, tpu_pod
    if not jax.distributed.is_initialized() and (launch := find_launch(os.environ, *flags)):
        connect(launch)
        claim_gpus()
    check_devices()


def connect(launch: Launch, seconds: int = JOIN_SECONDS) -> None:
    host, _, port = (launch.coordinator or "").rpartition(":")
    is_loopback = host == "localhost" or host.startswith("127.")  # else JAX listens on every interface
    if launch.process_id == 0:
        logger.info(
            "waiting for %d processes (%s) at %s", launch.num_processes, launch.launcher, launch.coordinator
        )
        try:
            socket.create_server((host if is_loopback else "", int(port))).close()
        except OSError as error:
            raise UserError(
                f"process 0 cannot listen on port {port} ({os.strerror(error.errno or 0)}); "
                "choose another with --coordinator=HOST:PORT"
            ) from None
    jax.config.update("jax_enable_preemption_service", False)  # the training loop handles SIGTERM
    deadline = threading.Timer(seconds, _give_up, (launch, seconds))
    deadline.start()
    try:
        jax.distributed.initialize(
            launch.coordinator,
            launch.num_processes,
            launch.process_id,
            cluster_detection_method="deactivate" if launch.num_processes else None,
            initialization_timeout=seconds + 30,
            heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
            coordinator_bind_address=launch.coordinator if is_loopback else None,
        )
    except ValueError as error:
        raise UserError(f"JAX finds no TPU pod here; is this a Cloud TPU machine? ({error})") from None
    except RuntimeError as error:
        raise UserError(
            f"this process cannot join the others that {launch.launcher} started; train before any other "
            f"use of JAX, or set {ALONE}=1 to train alone ({error})"
        ) from None
    finally:
        deadline.cancel()
    require_same("version of JAX", jax.__version__)


def _give_up(launch: Launch, seconds: int) -> None:
    """XLA's own time-out aborts with a stack dump, and nothing can interrupt its wait."""
    logger.error(
        "error: the processes did not all meet at %s within %d s. Check that every one was started, that "
        "this is process 0's host, and that no firewall closes the port.",
        launch.coordinator or "the pod's first worker",
        seconds,
    )
    os._exit(1)


def claim_gpus() -> None:
    """Leaves JAX only this process's share of the GPUs. One that the user has named stands."""
    platforms, named = platforms_asked_for(), jax.config.values["jax_cuda_visible_devices"]
    uses_gpus = not platforms or {"cuda", "gpu"} & set(platforms.split(","))
    allowed = {
        str(ordinal): uuid
        for ordinal, uuid in enumerate(visible_gpus() if uses_gpus else [])
        if named == "all" or str(ordinal) in named.split(",")
    }
    process_id, _ = place_in_job()
    if places := decide_on_first_host(list(allowed.values()), assign_gpus)[process_id]:
        jax.config.update("jax_cuda_visible_devices", ",".join(list(allowed)[place] for place in places))


def platforms_asked_for() -> str | None:
    return jax.config.values["jax_platforms"]


def check_devices() -> None:
    if jax.process_count() > 1 and not jax.distributed.is_initialized():  # a TPU finds its peers by itself
        raise UserError(
            f"this host is one of {jax.process_count()} in a TPU pod, and they could not save a checkpoint "
            "together; pass --tpu_pod"
        )
    require_same("number of devices", f"{jax.local_device_count()} × {jax.local_devices()[0].device_kind}")
