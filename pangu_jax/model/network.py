"""PanGu-α: `embed`, one uniform `layer` repeated, and `head`.

The model names logical axes and nothing of a mesh. Under tensor parallelism it sees its own share of the
heads, the feed-forward width and the vocabulary, and between blocks its own share of the sequence.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike, DTypeLike

from pangu_jax.config import ModelConfig
from pangu_jax.kernels.choice import KEPT, Kernels
from pangu_jax.kernels.xla.norm import layer_norm
from pangu_jax.model.collectives import Collectives, OneDevice
from pangu_jax.model.dropout import Dropout, Site

INIT_STD = 0.02

# Cheaper to work out again in the backward pass than to store step by step.
cheap = partial(jax.checkpoint, prevent_cse=False)


class Layout(NamedTuple):
    """Where each token of a packed row stands."""

    positions: Array  # [B, T], from 0 in each document
    segments: Array  # [B, T], equal within a document and rising along the row
    dropout_keys: Array | None = None  # [B, 2]; None turns dropout off


class Module(nn.Module):
    config: ModelConfig
    dtype: DTypeLike = jnp.float32
    kernels: Kernels = Kernels()
    collectives: Collectives = OneDevice()

    def weight(self, name: str, axes: tuple[str, ...], init: Callable[..., Array]) -> Any:
        """Declares a weight by its logical axes. Unlike `param`, it accepts one shard of that weight."""
        c = self.config
        sizes = {"embed": c.hidden_size, "heads": c.hidden_size, "mlp": c.ffn_size}
        sizes |= {"vocab": c.vocab_size, "position": c.seq_len}

        def create() -> nn.Partitioned:
            return nn.Partitioned(init(self.make_rng("params"), [sizes[axis] for axis in axes]), axes)

        return self.variable("params", name, create).value

    @nn.nowrap
    def part(self, kind: type["Module"], **fields: Any) -> Any:
        return kind(self.config, self.dtype, self.kernels, self.collectives, **fields)


class LayerNorm(Module):
    @nn.compact
    def __call__(self, x_BTD: Array) -> Array:
        scale_D = self.weight("scale", ("embed",), nn.initializers.ones)
        bias_D = self.weight("bias", ("embed",), nn.initializers.zeros)
        return layer_norm(self.kernels.norm_gradients, x_BTD, scale_D, bias_D)


class Linear(Module):
    axes: tuple[str, str] = ("embed", "heads")

    @nn.compact
    def __call__(self, x: Array) -> Array:
        onto_residual = self.axes[1] == "embed"
        std = INIT_STD * (2 * self.config.num_layers) ** -0.5 if onto_residual else INIT_STD
        y = self.kernels.matmul(x, self.weight("kernel", self.axes, nn.initializers.normal(std)))
        if onto_residual:  # each shard holds one term of the sum over heads, or over the feed-forward width
            y = self.collectives.reduce_scatter(y)
        bias = self.weight("bias", self.axes[1:], nn.initializers.zeros)
        # Narrowed, so that a GPU's matmul can add it; but spread first, so that its gradient sums in float32.
        return checkpoint_name(y + jnp.broadcast_to(bias, y.shape).astype(y.dtype), KEPT)


class Block(Module):
    """The weights of one layer."""

    def setup(self) -> None:
        self.attention_norm = self.part(LayerNorm)
        self.query, self.key, self.value = self.part(Linear), self.part(Linear), self.part(Linear)
        self.attention_out = self.part(Linear, axes=("heads", "embed"))
        self.ffn_norm = self.part(LayerNorm)
        self.ffn_up = self.part(Linear, axes=("embed", "mlp"))
        self.ffn_down = self.part(Linear, axes=("mlp", "embed"))


class PanGu(Module):
    def setup(self) -> None:
        normal = nn.initializers.normal(INIT_STD)
        self.word_embedding = self.weight("word_embedding", ("vocab", "embed"), normal)
        self.position_embedding = self.weight("position_embedding", ("position", "embed"), normal)
        self.query_embedding = self.weight("query_embedding", ("position", "embed"), normal)
        self.final_norm = self.part(LayerNorm)
        self.block = self.part(Block)

    @nn.nowrap
    def using(self, shared: dict[str, Any], block: dict[str, Any] | None = None) -> "PanGu":
        """The model with the weights that all layers share and, to run a layer, that layer's own."""
        return self.bind({"params": {**shared, "block": block or {}}})

    def __call__(self, ids_BT: Array, layout: Layout) -> Array:
        """One layer between `embed` and `head`, which is all it takes to declare every weight."""
        return self.head(self.layer(self.embed(ids_BT, layout), layout, self.config.num_layers - 1))

    def embed(self, ids_BT: Array, layout: Layout) -> Array:
        # A shard answers for its own part of the vocabulary, and with zeros for the rest.
        own_BT = ids_BT - self.collectives.index() * len(self.word_embedding)
        words_BTD = self.word_embedding.at[own_BT].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x_BTD = self.collectives.reduce_scatter(words_BTD.astype(self.dtype))
        x_BTD += self.position_embedding[self.collectives.split_sequence(layout.positions)].astype(self.dtype)
        return self._dropout(x_BTD, layout, 0, Site.EMBEDDING)

    def layer(self, x_BTD: Array, layout: Layout, index: ArrayLike, is_top: bool | None = None) -> Array:
        """A caller who knows `is_top` while tracing spares the other layers the Query layer's work."""
        top = index == self.config.num_layers - 1 if is_top is None else is_top
        x_BTD, *qkv = self.before_attention(x_BTD, layout, top)
        first_head = self.collectives.index() * qkv[0].shape[2]
        rate = self.config.attention_dropout
        dropout = Dropout.at(rate, layout.dropout_keys, index, Site.ATTENTION_WEIGHTS, offset=first_head)
        attended_BTHK = self.kernels.attention(*qkv, layout.segments, dropout)
        return self.after_attention(x_BTD, attended_BTHK, layout, index)

    def before_attention(self, x_BTD: Array, layout: Layout, is_top: ArrayLike) -> tuple[Array, ...]:
        """The residual stream, and the queries, keys and values [B, T, H, K]. A decoder caches these."""
        block, if_top = self.block, partial(_where, is_top)
        if self.config.final_norm == "before_query":
            x_BTD = if_top(self.final_norm(x_BTD), x_BTD)
        normed_BTD = self.collectives.all_gather(block.attention_norm(x_BTD))
        # The top layer asks with a learned vector for the position, not with the hidden state.
        asking_BTD = if_top(self.query_embedding[layout.positions].astype(self.dtype), normed_BTD)
        qkv = block.query(asking_BTD), block.key(normed_BTD), block.value(normed_BTD)
        return x_BTD, *(y.reshape(*y.shape[:2], -1, self.config.head_size) for y in qkv)

    def after_attention(self, x_BTD: Array, attended_BTHK: Array, layout: Layout, index: ArrayLike) -> Array:
        block = self.block
        branch_BTD = block.attention_out(attended_BTHK.reshape(*attended_BTHK.shape[:2], -1))
        x_BTD += self._dropout(branch_BTD, layout, index, Site.ATTENTION_OUT)
        normed_BTD = self.collectives.all_gather(block.ffn_norm(x_BTD))
        branch_BTD = block.ffn_down(cheap(jax.nn.gelu)(block.ffn_up(normed_BTD)))
        return x_BTD + self._dropout(branch_BTD, layout, index, Site.FFN_OUT)

    def head(self, x_BTD: Array) -> Array:
        """The vectors that the word embedding turns into logits; see `vocabulary.py`."""
        if self.config.final_norm == "after_query":
            x_BTD = self.final_norm(x_BTD)
        return self.collectives.all_gather(x_BTD)

    def _dropout(self, x_BTD: Array, layout: Layout, index: ArrayLike, site: Site) -> Array:
        first_position = self.collectives.index() * x_BTD.shape[1]
        dropout = Dropout.at(self.config.dropout, layout.dropout_keys, index, site, offset=first_position)
        return x_BTD if dropout is None else cheap(Dropout.activations)(dropout, x_BTD)


def _where(condition: ArrayLike, chosen: Array, other: Array) -> Array:
    if isinstance(condition, bool):  # then the side that is not taken has no backward pass either
        return chosen if condition else other
    return jnp.where(condition, chosen, other)


def hidden_states(model: PanGu, weights: dict[str, Any], ids_BT: Array, layout: Layout) -> Array:
    """The whole network up to the logits, over layers stacked in their natural order."""
    shared = weights["shared"]

    def run_layer(x_BTD: Array, layer: tuple[dict[str, Any], Array]) -> tuple[Array, None]:
        block, index = layer
        return model.using(shared, block).layer(x_BTD, layout, index), None

    x_BTD = model.using(shared).embed(ids_BT, layout)
    x_BTD, _ = jax.lax.scan(run_layer, x_BTD, (weights["layers"], jnp.arange(model.config.num_layers)))
    return model.using(shared).head(x_BTD)
