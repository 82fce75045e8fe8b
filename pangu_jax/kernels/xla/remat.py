"""Selective remat (activation recomputation): store what matmuls and attention give, and redo the rest."""

from typing import Any

import jax

MATMUL_OUTPUT, ATTENTION_OUTPUT = "matmul_output", "attention_output"  # for `checkpoint_name`


def selective_policy(primitive: Any, *args: Any, **params: Any) -> bool:
    is_named = jax.checkpoint_policies.save_only_these_names(MATMUL_OUTPUT, ATTENTION_OUTPUT)
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")  # its residuals cannot be named
    return is_cudnn or is_named(primitive, *args, **params)
