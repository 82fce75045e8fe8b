"""One step of the model over a batch, as a pure function."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from pangu_jax.config import ModelConfig
from pangu_jax.inference.backend import Backend
from pangu_jax.inference.batch import Batch, Counts
from pangu_jax.inference.loading import partition_specs
from pangu_jax.kernels.choice import Kernels
from pangu_jax.kernels.xla.matrix import Embedding, Matrix
from pangu_jax.kernels.xla.paged_attention import Cache, View
from pangu_jax.model.collectives import Collectives, OneDevice
from pangu_jax.model.network import Layout, PanGu
from pangu_jax.model.prompt_vectors import VECTORS, add_prompt_vectors
from pangu_jax.model.weights import Weights
from partitioning.rules import AXIS_RULES, TENSOR

CACHE_AXES = PartitionSpec(None, AXIS_RULES["heads"])


class WholeSequence(Collectives):
    """Tensor parallelism for steps too short to split: every shard keeps every token."""

    def index(self) -> Array:
        return lax.axis_index(TENSOR)

    def reduce_scatter(self, x: Array) -> Array:
        return lax.psum(x, TENSOR)


@dataclass(frozen=True)
class Forward:
    config: ModelConfig
    backend: Backend
    mesh: Any

    def __call__(self, weights: Weights, cache: Cache, batch: Batch, counts: Counts) -> tuple[Array, Cache]:
        """The wanted logits [W, V], and the cache with this batch's keys and values."""
        if self.mesh.size == 1:
            logits_WV, cache = self._shard(OneDevice(), weights, cache, batch, counts)
        else:
            logits_WV, cache = jax.shard_map(
                lambda *arguments: self._shard(WholeSequence(), *arguments),
                mesh=self.mesh,
                in_specs=(
                    partition_specs(self.config, weights),
                    CACHE_AXES,
                    PartitionSpec(),
                    PartitionSpec(),
                ),
                out_specs=(PartitionSpec(None, AXIS_RULES["vocab"]), CACHE_AXES),
                check_vma=False,
            )(weights, cache, batch, counts)
        return logits_WV[:, : self.config.vocab_size], cache

    def _shard(
        self, collectives: Collectives, weights: Weights, cache: Cache, batch: Batch, counts: Counts
    ) -> tuple[Array, Cache]:
        model = PanGu(self.config, kernels=Kernels(matmul=lambda x, m: m.times(x)), collectives=collectives)
        words = weights["shared"]["word_embedding"].select(0, counts.wanted)
        shared = weights["shared"] | {"word_embedding": Embedding(words)}
        layout = Layout(batch.positions_N[None], jnp.zeros_like(batch.positions_N[None]))
        view = View(batch.places_N, counts.tokens, batch.cells_S, batch.until_S, counts.keys)
        sight = self.backend.look(view, cache)
        is_real_N = jnp.arange(len(batch.ids_N)) < counts.tokens
        cells_N = jnp.where(is_real_N, batch.cells_S[batch.places_N], cache.keys.shape[2])

        def layer(index: ArrayLike, rows: Array) -> PanGu:
            block = jax.tree.map(
                lambda w: w.select(index, rows) if isinstance(w, Matrix) else w[index],
                weights["layers"],
                is_leaf=lambda w: isinstance(w, Matrix),
            )
            return model.using(shared, block)

        def run_layer(index: Array, state: tuple[Array, Cache]) -> tuple[Array, Cache]:
            (x, cache), bound = state, layer(index, counts.tokens)
            x, q, k, v = bound.before_attention(x, layout, False)
            cache = cache.store(index, cells_N, k[0], v[0])
            attended = self.backend.attend(q[0], cache, index, sight)
            return bound.after_attention(x, attended[None], layout, 0), cache

        top = self.config.num_layers - 1
        x = model.using(shared).embed(batch.ids_N[None], layout)
        x = add_prompt_vectors(model, weights.get(VECTORS), x, batch.ids_N[None])
        x, cache = lax.fori_loop(0, top, run_layer, (x, cache), unroll=self.backend.layers_a_turn)

        # Every token gives the Query layer a key and a value, but only the wanted ones ask.
        _, _, k, v = layer(top, counts.tokens).before_attention(x, layout, True)
        cache = cache.store(top, cells_N, k[0], v[0])
        bound = layer(top, counts.wanted)
        layout = Layout(layout.positions[:, batch.wanted_W], layout.segments[:, batch.wanted_W])
        view = view._replace(places_N=batch.places_N[batch.wanted_W], queries=counts.wanted)
        x, q, _, _ = bound.before_attention(x[:, batch.wanted_W], layout, True)
        attended = self.backend.attend(q[0], cache, top, self.backend.look(view, cache))
        x = bound.after_attention(x, attended[None], layout, top)
        return words.times(bound.head(x)[0]), cache
