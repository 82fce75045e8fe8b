"""Which implementation of each heavy operation a device runs, and in which number type."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
from jax import Array

from input_pipeline.io.errors import UserError
from pangu_jax.config import DType, ModelConfig
from pangu_jax.kernels.xla import attention, log_sum_exp, norm
from pangu_jax.kernels.xla import matmul as products
from pangu_jax.kernels.xla.blocked_attention import BLOCKED_RESIDUALS, blocked_attention

KEPT = "matmul_output"
WIDE = 256  # from this hidden size, our own CPU kernels repay the seconds that they take to compile
HOPPER_JAX = (0, 11, 2), (0, 13)  # Mosaic GPU changes between releases; under others, cuDNN and XLA serve
HOPPER_HEADS = range(16, 129, 16)  # sizes that the kernels of `hopper/` take
MOST_UNROLLED = 64  # layers; the compile takes longer with each
# XLA's own matmuls are no faster and take long to tune, and to join two matmuls it copies their factors.
CUBLAS_ALONE = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain definitions."""

    attention: Callable[..., Array] = attention.plain_attention
    matmul: Callable[[Array, Any], Array] = products.plain_matmul
    product: products.Product = products.plain_product
    norm_gradients: norm.Gradients = norm.gradients
    log_sum_exp: Callable[[Array], Array] = log_sum_exp.in_two_passes
    logit_rows: int = 4096  # tokens whose logits exist at one time
    numbers_at_once: int = 0  # of Muon's matrices; one small matrix would leave most of a GPU idle


@dataclass(frozen=True)
class Target:
    """What the choice of kernels depends on. It can describe a chip that is not here."""

    platform: str  # cpu, gpu or tpu
    has_bfloat16: bool
    int16_is_faster: bool = False  # with AVX2, but not AVX-512, whose floats are as fast
    is_hopper: bool = False  # an H100 or H200, under a JAX that can build the kernels of `hopper/`

    @classmethod
    def of(cls, device: Any) -> "Target":
        if device.platform == "cpu":
            about = Path("/proc/cpuinfo")
            flags = about.read_text() if about.exists() else ""
            return cls("cpu", "avx512_bf16" in flags, "avx2" in flags and "avx512f" not in flags)
        if device.platform == "tpu":
            return cls("tpu", True)
        major = device.compute_capability.partition(".")[0]  # NVIDIA's is a number
        return cls.nvidia(int(major)) if major.isdigit() else cls("gpu", False)

    @classmethod
    def nvidia(cls, generation: int) -> "Target":
        """Ampere is 8, and Hopper 9."""
        oldest, too_new = HOPPER_JAX
        return cls(
            "gpu", generation >= 8, is_hopper=generation == 9 and oldest <= jax.__version_info__ < too_new
        )

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return CUBLAS_ALONE if self.is_hopper else None

    @property
    def most_unrolled_layers(self) -> int:
        return MOST_UNROLLED if self.is_hopper else 0

    @property
    def fastest_dtype(self) -> DType:
        if self.has_bfloat16:
            return "bfloat16"
        return "float16" if self.platform == "gpu" else "float32"

    def training_dtype(self, config: ModelConfig, asked: DType | None) -> DType:
        if asked == "int16" and self.platform != "cpu":
            raise UserError(f"train.dtype=int16 is for CPUs; on a {self.platform.upper()}, leave it unset")
        return asked or (
            "int16" if self.int16_is_faster and config.hidden_size >= WIDE else self.fastest_dtype
        )


def activation_dtype(dtype: DType) -> DType:
    """With int16, only the operands of matrix products are integers."""
    return "float32" if dtype == "int16" else dtype


def training_kernels(target: Target, config: ModelConfig, dtype: DType) -> Kernels:
    if target.platform == "cpu":
        return _cpu_kernels(config, dtype)
    if target.platform == "tpu":
        fused, fits = attention.splash_attention, config.seq_len % attention.SPLASH_TILE == 0
        return Kernels(fused if fits and not config.attention_dropout else blocked_attention)
    return _gpu_kernels(target, config, dtype)


def _gpu_kernels(target: Target, config: ModelConfig, dtype: DType) -> Kernels:
    attend: Callable[..., Array] = blocked_attention
    if target.has_bfloat16 and dtype != "float32" and not config.attention_dropout:
        if target.is_hopper and config.head_size in HOPPER_HEADS and config.seq_len % 64 == 0:
            attend = attention.hopper_attention
        elif config.head_size in range(8, 129, 8) and config.seq_len % 2 == 0:
            attend = attention.cudnn_attention
    matmul = partial(products.matmul_by, products.plain_product)
    kernels = Kernels(attend, matmul, log_sum_exp=log_sum_exp.in_one_pass, numbers_at_once=2**25)
    if target.is_hopper:
        from pangu_jax.kernels.hopper.norm import gradients

        return replace(kernels, norm_gradients=gradients)
    return kernels


def _cpu_kernels(config: ModelConfig, dtype: DType) -> Kernels:
    attend: Callable[..., Array] = blocked_attention
    product: products.Product = products.cpu_product
    if dtype == "int16":
        from pangu_jax.kernels.cpu.int16_product import int16_product

        product = int16_product
    whole_lanes = config.head_size % 16 == config.seq_len % 16 == 0
    if config.hidden_size >= WIDE and whole_lanes and not config.attention_dropout:
        attend = attention.flash_attention
    return Kernels(attend, partial(products.matmul_by, product), product, logit_rows=512)


def keep_products(primitive: Any, *args: Any, **params: Any) -> bool:
    """The policy of selective recomputation: store what matmuls and attention give, and redo the rest."""
    named = jax.checkpoint_policies.save_only_these_names(KEPT, BLOCKED_RESIDUALS, attention.SPLASH_RESIDUALS)
    return primitive.name.startswith("dot_product_attention_fwd") or named(primitive, *args, **params)
