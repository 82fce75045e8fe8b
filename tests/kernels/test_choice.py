"""Which kernels each device gets, and what is said when a faster one is missed."""

import jax
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax.config import ModelConfig
from pangu_jax.kernels.choice import Target, decoding_kernels, training_kernels


@pytest.fixture(autouse=True)
def a_jax_for_hopper(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))


def for_training(target, **sizes):
    return training_kernels(target, ModelConfig(**sizes), target.fastest_dtype)


@pytest.mark.parametrize(
    "generation, sizes, attention, advice",
    [
        (7, {}, "blocked", None),
        (8, {}, "cuDNN", None),
        (8, {"seq_len": 1001}, "blocked", "an even model.seq_len"),
        (9, {}, "Hopper flash", None),
        (9, {"seq_len": 1000}, "cuDNN", "model.seq_len in multiples of 64"),
        (9, {"hidden_size": 24 * 16}, "cuDNN", "head size in multiples of 16"),
        (9, {"attention_dropout": 0.1}, "blocked", "model.attention_dropout=0"),
        (10, {}, "cuDNN", None),
    ],
)
def test_only_hopper_gets_hoppers_attention_and_only_in_whole_tiles(generation, sizes, attention, advice):
    kernels = for_training(Target.nvidia(generation), **sizes)
    assert kernels.attention_name == attention
    assert advice in kernels.missed if advice else kernels.missed is None


@pytest.mark.parametrize("platform, fused", [("cpu", "CPU flash"), ("gpu", "cuDNN"), ("tpu", "splash")])
def test_attention_dropout_never_reaches_a_kernel_that_cannot_apply_it(platform, fused):
    assert for_training(Target(platform, True)).attention_name == fused
    assert for_training(Target(platform, True), attention_dropout=0.1).attention_name == "blocked"


def test_a_card_without_bfloat16_gets_float16():
    assert Target.nvidia(7).fastest_dtype == "float16"


@pytest.mark.parametrize("version", [(0, 10, 2), (1, 0, 0)])
def test_hopper_under_another_jax_says_how_to_get_its_kernels(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    training = for_training(Target.nvidia(9))
    decoding = decoding_kernels(Target.nvidia(9), ModelConfig(), 10**9, True, 1)
    assert (training.attention_name, decoding.attention_name) == ("cuDNN", "paged")
    assert "pip install" in training.missed and "pip install" in decoding.missed


def test_the_switch_gives_xla_alone_on_every_device(monkeypatch):
    monkeypatch.setenv("PANGU_KERNELS", "xla")
    cpu = Target("cpu", False, int16_is_faster=True)
    for target in cpu, Target("tpu", True), Target.nvidia(8), Target.nvidia(9):
        training = training_kernels(target, ModelConfig(), target.training_dtype(ModelConfig(), None))
        decoding = decoding_kernels(target, ModelConfig(), 10**9, True, 1)
        assert (training.attention_name, training.matmul_name, training.missed) == ("blocked", "XLA", None)
        assert (decoding.attention_name, decoding.matmul_name, decoding.missed) == ("paged", "XLA", None)
    with pytest.raises(UserError, match="PANGU_KERNELS=xla is set"):
        cpu.training_dtype(ModelConfig(), "int16")
    monkeypatch.setenv("PANGU_KERNELS", "fast")
    with pytest.raises(UserError, match="must be auto or xla"):
        Target("cpu", False)
