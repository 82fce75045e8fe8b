"""Times and logs each step, and stops a run whose loss is no longer finite."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax

from input_pipeline.io.errors import UserError
from pangu_jax.config import Config
from pangu_jax.planning import peak_tokens_per_second
from pangu_jax.storage.run_folder import RunFolder
from pangu_jax.training.metrics import MetricsFiles
from pangu_jax.training.progress import Progress
from pangu_jax.training.step import Metrics


class Monitor:
    """Reads each step's figures one step late, so that the devices always have the next one queued."""

    def __init__(self, run: RunFolder, config: Config, resumed_step: int) -> None:
        self._run, self._config = run, config
        self._reports = jax.process_index() == 0  # every host checks; one reports
        if self._reports:
            self._files = MetricsFiles(run, resumed_step)
            peak = peak_tokens_per_second(config, jax.devices())
            self._progress = Progress(resumed_step, config.train.steps or 0, peak)
        self._pending: tuple[dict[str, Any], Any] | None = None
        self.restart_timer()

    def record(self, step: int, learning_rate: float, metrics: Metrics | None) -> None:
        """`metrics` is None for a skipped step."""
        self.flush()
        self._pending = (
            {"step": step, "loss": None, "grad_norm": None, "learning_rate": learning_rate},
            metrics,
        )

    def flush_if_ready(self) -> None:
        """A CPU may run the next step synchronously, and that time must not count toward this one."""
        if self._pending and self._pending[1] and self._pending[1].loss.is_ready():
            self.flush()

    def flush(self, validate: Callable[[], float | None] | None = None) -> float | None:
        """Waits for the last step, checks it, and reports it with the loss that `validate()` gives."""
        if self._pending is None:
            return None
        (line, metrics), self._pending = self._pending, None
        metrics = jax.device_get(metrics)
        seconds = time.perf_counter() - self._started
        tokens = 0 if metrics is None else self._config.train.batch_size * self._config.model.seq_len
        line["tokens_per_second"] = tokens / seconds
        if metrics is not None:
            line |= {"loss": float(metrics.loss), "grad_norm": float(metrics.grad_norm)}
            self._check(line, "loss")
            if metrics.loss_scale > 1:  # an overflow only lowers the scale
                line["loss_scale"] = float(metrics.loss_scale)
            else:
                self._check(line, "grad_norm")
        if validate and (loss := validate()) is not None:
            line["validation_loss"] = loss
            self._check(line, "validation_loss")
        self.restart_timer()
        if self._reports:
            self._files.write(line)
            self._progress.show(line, seconds)
        return line.get("validation_loss")

    def make_durable(self) -> None:
        if self._reports:
            self._files.make_durable()

    def close(self) -> None:
        if self._reports:
            self._progress.close()
            self._files.make_durable()

    def restart_timer(self) -> None:
        self._started = time.perf_counter()

    def _check(self, line: dict[str, Any], name: str) -> None:
        if math.isfinite(line[name]):
            return
        skip = ",".join(map(str, sorted({*self._config.train.skip_steps, line["step"]})))
        raise UserError(
            f"{name} is {line[name]} at step {line['step']}, so the run stopped without saving it.\n"
            "To go back to the last checkpoint and pass over that batch, run the same command with "
            f"--config.train.skip_steps={skip}; --resume_from=STEP goes further back.\n"
            "If it happens again, start a new --workdir with a lower optimizer.learning_rate, "
            f"and --config.train.init_from={self._run.path} to keep the saved weights."
        )
