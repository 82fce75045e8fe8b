"""PanGu-α in PyTorch, built from the parts that Transformers' own decoders use.

B is batch, T query position, S key position, D model, H heads, K head size.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel
from transformers.activations import ACT2FN
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GenericForSequenceClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.import_utils import is_tracing
from transformers.utils.output_capturing import capture_outputs

from .configuration_pangu import PanguAlphaConfig

# Transformers 5 has had both names for the KV cache.
CACHE = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


def eager_attention(
    module: "Attention",
    q_BHTK: Tensor,
    k_BHSK: Tensor,
    v_BHSK: Tensor,
    mask: Tensor | None,
    dropout: float,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    scores_BHTS = (q_BHTK * module.scaling) @ k_BHSK.mT
    if mask is not None:
        lowest = torch.finfo(scores_BHTS.dtype).min
        scores_BHTS = scores_BHTS.where(mask, lowest) if mask.dtype == torch.bool else scores_BHTS + mask
    weights_BHTS = nn.functional.dropout(scores_BHTS.softmax(-1, torch.float32).to(v_BHSK.dtype), dropout)
    return (weights_BHTS @ v_BHSK).transpose(1, 2), weights_BHTS


class Attention(nn.Module):
    def __init__(self, config: PanguAlphaConfig, layer_idx: int) -> None:
        super().__init__()
        # The attention back ends read these attributes by name.
        self.config, self.layer_idx, self.is_causal = config, layer_idx, True
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.scaling = self.head_dim**-0.5
        self.q_proj, self.k_proj, self.v_proj, self.c_proj = (
            nn.Linear(config.hidden_size, config.hidden_size) for _ in range(4)
        )

    def forward(
        self, x_BTD: Tensor, query_BTD: Tensor, mask: Tensor | None, cache: Cache | None, **kwargs: Any
    ) -> tuple[Tensor, Tensor | None]:
        projected = self.q_proj(query_BTD), self.k_proj(x_BTD), self.v_proj(x_BTD)
        q, k, v = (y.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for y in projected)
        if cache is not None:
            k, v = cache.update(k, v, self.layer_idx)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention)
        dropout = self.config.attention_dropout if self.training else 0.0
        out_BTHK, weights_BHTS = attend(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **kwargs)
        return self.c_proj(out_BTHK.reshape(*x_BTD.shape[:-1], -1)), weights_BHTS


class MLP(nn.Module):
    def __init__(self, config: PanguAlphaConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.hidden_size, config.intermediate_size)
        self.act = ACT2FN[config.activation_function]
        self.c_proj = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x_BTD: Tensor) -> Tensor:
        return self.c_proj(self.act(self.c_fc(x_BTD)))


class Block(GradientCheckpointingLayer):
    def __init__(self, config: PanguAlphaConfig, layer_idx: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = (nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon) for _ in range(2))
        self.attn, self.mlp = Attention(config, layer_idx), MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self, x_BTD: Tensor, query_BTD: Tensor | None, mask: Tensor | None, cache: Cache | None, **kwargs: Any
    ) -> Tensor:
        normed_BTD = self.ln_1(x_BTD)
        query_BTD = normed_BTD if query_BTD is None else query_BTD
        x_BTD = x_BTD + self.drop(self.attn(normed_BTD, query_BTD, mask, cache, **kwargs)[0])
        return x_BTD + self.drop(self.mlp(self.ln_2(x_BTD)))


class PanguAlphaPreTrainedModel(PreTrainedModel):
    config_class = PanguAlphaConfig
    base_model_prefix = "transformer"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    _can_record_outputs = {"hidden_states": Block, "attentions": Attention}  # noqa: RUF012
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = _can_compile_fullgraph = True


class PanguAlphaModel(PanguAlphaPreTrainedModel):
    _input_embed_layer = "wte"

    def __init__(self, config: PanguAlphaConfig) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.hidden_size)
        self.wpe, self.wqe = (
            nn.Embedding(config.max_position_embeddings, config.hidden_size) for _ in range(2)
        )
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.ln_f = nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon)
        self.gradient_checkpointing = False
        self.post_init()

    @merge_with_config_defaults
    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        x_BTD = self.wte(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        # Sequences packed into one row are kept apart only without a KV cache, so training makes none.
        if cache is None and use_cache and not (self.training and torch.is_grad_enabled()):
            cache = DynamicCache(config=self.config)
        if position_ids is None:
            position_ids = _default_positions(x_BTD, attention_mask, cache)
        if not is_tracing() and position_ids.max() >= (limit := self.config.max_position_embeddings):
            raise ValueError(f"the text is longer than the model's {limit} positions")
        mask = create_causal_mask(
            self.config, x_BTD, attention_mask, position_ids=position_ids, **{CACHE: cache}
        )
        kwargs |= {"cache": cache, "position_ids": position_ids}

        *blocks, query_layer = self.h
        norm_first = self.config.final_norm == "before_query"
        x_BTD = self.drop(x_BTD + self.wpe(position_ids).to(x_BTD.device))
        for block in blocks:
            x_BTD = block(x_BTD, None, mask, **kwargs)
        # The Query layer's queries are learned vectors for the positions, not the hidden states.
        query_BTD = self.wqe(position_ids).expand_as(x_BTD)
        x_BTD = query_layer(self.ln_f(x_BTD) if norm_first else x_BTD, query_BTD, mask, **kwargs)
        return BaseModelOutputWithPast(x_BTD if norm_first else self.ln_f(x_BTD), cache)


class PanguAlphaForCausalLM(PanguAlphaPreTrainedModel, GenerationMixin):
    _tied_weights_keys = {"lm_head.weight": "transformer.wte.weight"}  # noqa: RUF012

    def __init__(self, config: PanguAlphaConfig) -> None:
        super().__init__(config)
        self.transformer = PanguAlphaModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        inputs = input_ids, attention_mask, position_ids, past_key_values if cache is None else cache
        out = self.transformer(*inputs, inputs_embeds, use_cache=use_cache, return_dict=True, **kwargs)
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(out.last_hidden_state[:, kept])
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss, logits, out.get(CACHE), out.hidden_states, out.attentions)


class PanguAlphaForSequenceClassification(GenericForSequenceClassification, PanguAlphaPreTrainedModel):
    base_model_prefix = "transformer"

    def __init__(self, config: PanguAlphaConfig) -> None:
        # The generic constructor would load the backbone through AutoModel, and ask to trust this code again.
        PanguAlphaPreTrainedModel.__init__(self, config)
        self.transformer, self.num_labels = PanguAlphaModel(config), len(config.id2label or ())
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)
        self.post_init()


def _default_positions(x_BTD: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> Tensor:
    """Padding takes no position, so a padded row gives what it would give alone."""
    past, length = 0 if cache is None else cache.get_seq_length(), x_BTD.shape[1]
    steps_T = torch.arange(length, device=x_BTD.device) + past
    if attention_mask is None or attention_mask.dim() != 2:
        return steps_T[None]
    return (attention_mask.long().cumsum(-1) - 1).clamp(min=0)[:, steps_T]
