"""One rank's compiled step and its share of the training state."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import mindspore as ms
import numpy as np

from .cluster import Cluster
from .errors import RunnerError
from .folder import Progress
from .layout import Shape
from .plan import RunPlan
from .rows import Rows
from .step import DataParallelStep, ShardedStep, step_settings


class Result(NamedTuple):
    loss: float  # right only on the last stage
    grad_norm: float  # before clipping
    is_finite: bool


class Trainer:
    def __init__(self, plan: RunPlan, cluster: Cluster) -> None:
        self.plan, self.cluster = plan, cluster
        self.progress = Progress(loss_scale=plan.recipe.first_loss_scale)
        stage = plan.stage_of_rank(cluster.rank)
        with ms.nn.utils.no_init_parameters():
            self.graph = (
                ShardedStep(plan, cluster.rank) if plan.parallel.shards_weights else DataParallelStep(plan)
            )
        blank = np.zeros((plan.recipe.batch_size, plan.model.seq_len), np.int32)
        self.graph.set_train()
        self.graph.compile(*self.inputs(Rows(*[blank] * len(Rows._fields)), None, 1.0))
        shapes = plan.model.parameters()
        # Where this rank's shard of each of its weights lies in the whole.
        self.regions = {
            name: (shapes[name], layout.region(shapes[name], cluster.rank))
            for name, layout in plan.layouts(stage).items()
        }
        self.parameters = {parameter.name: parameter for parameter in self.graph.get_parameters()}
        self.state = {kept: self.parameters[kept] for name in self.regions for kept in plan.state_names(name)}

    def start(self, shard_of: Callable[[str, Shape, tuple[slice, ...]], np.ndarray]) -> None:
        """From first weights, with empty moments."""
        self._fill((name, shard_of(name, *place)) for name, place in self.regions.items())

    def load(self, arrays: Mapping[str, np.ndarray], progress: Progress) -> None:
        """Moments that `arrays` lacks become zero."""
        self._fill(
            (name, arrays[name] if name in arrays else np.zeros(parameter.shape, np.float32))
            for name, parameter in self.state.items()
        )
        self.progress = progress

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: parameter.asnumpy() for name, parameter in self.state.items()}

    def update(self, rows: Rows, keys: np.ndarray | None, learning_rate: float) -> Result:
        """An overflow leaves weights and moments as they are. In float16 it also halves the loss scale."""
        before, recipe = self.progress, self.plan.recipe
        result = self.run(rows, keys, learning_rate)
        self.progress = dataclasses.replace(before, updates=before.updates + result.is_finite)
        if recipe.dtype == "float16":
            calm_steps = before.calm_steps + 1 if result.is_finite else 0
            factor = 2 if calm_steps == recipe.steps_before_doubling else 1 if result.is_finite else 0.5
            self.progress = dataclasses.replace(
                self.progress,
                loss_scale=max(before.loss_scale * factor, 1.0),
                calm_steps=calm_steps % recipe.steps_before_doubling,
            )
        return result

    def run(self, rows: Rows, keys: np.ndarray | None = None, learning_rate: float | None = None) -> Result:
        """Without `keys` there is no dropout, and without a learning rate no update."""
        recipe = self.plan.recipe
        scale = self.progress.loss_scale if recipe.dtype == "float16" else 1.0
        for name, value in step_settings(recipe, learning_rate, self.progress.updates + 1, scale).items():
            _store(self.parameters[name], np.array([value]))
        loss, norm, is_finite = (x.asnumpy().item() for x in self.graph(*self.inputs(rows, keys, scale)))
        return Result(loss / scale, norm, is_finite)

    def inputs(self, rows: Rows, keys: np.ndarray | None, scale: float) -> list[ms.Tensor]:
        weights = (rows.weights * (scale / max(rows.weights.sum(), 1))).astype(np.float32)
        keys = np.zeros_like(rows.ids) if keys is None else keys
        fields = [rows.ids, rows.targets, rows.positions, rows.segments, weights, keys]
        if not self.plan.parallel.shards_weights:
            fields = [np.split(field, self.cluster.size)[self.cluster.rank] for field in fields]
        return [ms.Tensor(field) for field in fields]

    def _fill(self, shards: Iterable[tuple[str, np.ndarray]]) -> None:
        for name, shard in shards:
            parameter = self.state[name]
            if shard.shape != parameter.shape:
                raise RunnerError(
                    f"on rank {self.cluster.rank}, {name} has shape {list(shard.shape)}, but MindSpore "
                    f"compiled it as {list(parameter.shape)}; a run changes its plan by import and export"
                )
            _store(parameter, shard)
        self.graph.init_parameters_data()


def _store(parameter: ms.Parameter, values: np.ndarray) -> None:
    """A graph that has run does not notice `set_data`, so a parameter that has memory is written in place."""
    tensor = ms.Tensor(np.ascontiguousarray(values, np.float32))
    if parameter.has_init:
        parameter.set_data(tensor, parameter.sliced)
    else:
        ms.ops.assign(parameter, tensor)
