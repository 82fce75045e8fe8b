"""The training loop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

import jax
import numpy as np

from input_pipeline.dataset.rows import Rows
from input_pipeline.dataset.training_data import TrainingData
from pangu_jax.storage.checkpoint_writer import CheckpointWriter
from pangu_jax.training.monitor import Monitor
from pangu_jax.training.optimizer import learning_rate
from pangu_jax.training.saved_state import to_tensors
from pangu_jax.training.step import Trainer, TrainState
from partitioning.hosts import Ballot


def run_steps(
    trainer: Trainer,
    state: TrainState,
    data: TrainingData,
    steps: range,
    monitor: Monitor,
    writer: CheckpointWriter,
) -> tuple[int, TrainState]:
    """Trains until the last of `steps` or a signal, saves, and returns the step and state reached."""
    config, placement = trainer.config, trainer.placement
    train, seq_len = config.train, config.model.seq_len
    assert train.steps is not None
    batches = data.read_ahead(
        train.seed, steps, train.batch_size, seq_len, placement.own_rows(train.batch_size)
    )
    validation_rows = data.validation_rows(seq_len, train.eval_rows)
    ballot, next_save = Ballot(placement.mesh), time.monotonic() + train.checkpoint_minutes * 60

    with closing(batches), _stop_on_signal() as signalled:
        for step, rows in zip(steps, batches, strict=True):
            monitor.catch_up_if_ready()
            rate, metrics = learning_rate(config.optimizer, step, train.steps), None
            if step not in train.skip_steps:
                state, metrics = trainer.step(state, placement.put_rows(rows, train.batch_size), step, rate)
            monitor.record(step, rate, metrics)

            validation = None
            if len(validation_rows.ids) and (step % train.eval_every == 0 or step == train.steps):
                validation = monitor.catch_up(partial(validation_loss, trainer, state, validation_rows))

            stop, overdue = ballot.any(signalled.is_set(), time.monotonic() > next_save)
            if stop or overdue or step % train.checkpoint_every == 0 or step == steps[-1]:
                monitor.catch_up()  # raises if the loss is not finite
                monitor.make_durable()
                writer.wait()  # so that the host never holds two copies
                writer.save(step, to_tensors(trainer, state), validation)
                next_save = time.monotonic() + train.checkpoint_minutes * 60
                monitor.restart_clock()
            if stop:
                break
    return step, state


def validation_loss(trainer: Trainer, state: TrainState, rows: Rows) -> float:
    size, placement = trainer.config.train.batch_size, trainer.placement
    padded = jax.tree.map(lambda x: np.pad(x, ((0, -len(x) % size), (0, 0))), rows)  # with weight 0
    total = 0.0
    for first in range(0, len(rows.ids), size):
        own = Rows(*(x[first:][placement.own_rows(size)] for x in padded))
        total += float(trainer.summed_loss(state.weights, placement.put_rows(own, size)))
    return total / max(float(rows.weights.sum()), 1)


@contextmanager
def _stop_on_signal() -> Iterator[threading.Event]:
    """SIGTERM or Ctrl-C asks for a save and a stop. A second Ctrl-C does not wait for it."""
    signalled = threading.Event()

    def handle(number: int, _: object) -> None:
        if signalled.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        signalled.set()

    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
