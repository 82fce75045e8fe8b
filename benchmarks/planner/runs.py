"""Published training runs, in the planner's terms. Sources are named in docs/planner.md."""

from dataclasses import dataclass, replace

from pangu_jax.config import Config, ModelConfig, TrainConfig
from pangu_jax.planning import hardware_named, program_of, workload_of
from partitioning.plan import Plan, divisors
from partitioning.planner.hardware import Hardware
from partitioning.planner.program import Program, Software
from partitioning.planner.search import Estimate

# What each trainer did, from its options at the time. Nothing here is fitted.
MEGATRON_2021 = Software(
    attention="plain", sequence_parallel=False, minimal_remat=False, overlap="none", gradient_bytes=2
)
MEGATRON_2022 = replace(MEGATRON_2021, fuses_accumulation=True, overlap="backward")
MEGATRON_2022_SPLIT = replace(MEGATRON_2022, sequence_parallel=True)
MEGATRON_CORE = Software(minimal_remat=False, fuses_accumulation=True, overlap="all", gathers_once=True)
LLM_FOUNDRY = Software(minimal_remat=False, overlap="all", gradient_bytes=2)


@dataclass(frozen=True)
class Run:
    name: str
    hardware: str
    software: Software
    config: Config
    plans: tuple[Plan, ...]  # several where the source leaves a setting out; the fastest that fits is taken
    seconds: float

    @property
    def program(self) -> Program:
        return replace(program_of(self.config, hardware_named(self.hardware)), software=self.software)

    def predicted(self, hardware: Hardware | None = None) -> float:
        program, hardware = self.program, hardware or hardware_named(self.hardware)
        estimates = [Estimate(program, hardware, plan) for plan in self.plans]
        return min(estimates, key=lambda estimate: (not estimate.fits, estimate.time.total)).time.total


def _gpt(heads: int, hidden: int, layers: int, batch: int, seq: int, vocab: int) -> Config:
    sizes = {"num_heads": heads, "hidden_size": hidden, "ffn_size": 4 * hidden, "num_layers": layers}
    model = ModelConfig(**sizes, seq_len=seq, vocab_size=vocab)
    return Config(model=model, train=TrainConfig(batch_size=batch))


def _a100(name: str, software: Software, recompute: str, sizes: tuple[int, ...], seconds: float) -> Run:
    heads, hidden, layers, tensor, pipeline, chips, batch, rows, interleave = sizes
    data = chips // (tensor * pipeline)
    mesh = Plan(data=data, tensor=tensor, pipeline=pipeline)
    plan = replace(mesh, microbatches=batch // (data * rows), interleave=interleave, recompute=recompute)
    return Run(name, "a100", software, _gpt(heads, hidden, layers, batch, 2048, 51_200), (plan,), seconds)


def _h100(name: str, sizes: tuple[int, ...], tflops: float) -> Run:
    heads, hidden, layers, tensor, pipeline, batch = sizes
    config = _gpt(heads, hidden, layers, batch, 4096, 131_072)
    plan = Plan(data=48, tensor=tensor, pipeline=pipeline, optimizer_shard=True)
    plans = tuple(
        replace(plan, microbatches=microbatches, interleave=interleave)
        for microbatches in divisors(batch // plan.data)
        for interleave in (divisors(layers // pipeline) if pipeline > 1 else [1])
    )
    seconds = workload_of(config).step_flops / (tflops * 1e12 * plan.chips)
    return Run(name, "h100", MEGATRON_CORE, config, plans, seconds)


def _mpt(name: str, hardware: str, sizes: tuple[int, ...], recompute: str, tokens_per_second: int) -> Run:
    heads, hidden, layers, seq, rows, microbatches = sizes
    config = _gpt(heads, hidden, layers, 8 * rows * microbatches, seq, 50_368)
    plan = Plan(data=8, microbatches=microbatches, optimizer_shard=True, recompute=recompute)
    return Run(name, hardware, LLM_FOUNDRY, config, (plan,), rows * microbatches * seq / tokens_per_second)


# Heads, hidden, layers, tensor, pipeline, GPUs, batch, rows a microbatch, interleave; then seconds a step.
SC21 = [
    _a100(name, MEGATRON_2021, "full", sizes, seconds)
    for name, sizes, seconds in (
        ("1.7B", (24, 2304, 24, 1, 1, 32, 512, 16, 1), 3.53),
        ("3.6B", (32, 3072, 30, 2, 1, 64, 512, 16, 1), 3.70),
        ("7.5B", (32, 4096, 36, 4, 1, 128, 512, 16, 1), 3.70),
        ("18B", (48, 6144, 40, 8, 1, 256, 1024, 8, 1), 9.40),
        ("39B", (64, 8192, 48, 8, 2, 512, 1536, 4, 1), 14.45),
        ("76B", (80, 10240, 60, 8, 4, 1024, 1792, 2, 3), 16.06),
        ("146B", (96, 12288, 80, 8, 8, 1536, 2304, 2, 2), 24.82),
        ("310B", (128, 16384, 96, 8, 16, 1920, 2160, 1, 2), 37.61),
        ("530B", (128, 20480, 105, 8, 35, 2520, 2520, 1, 3), 54.08),
        ("1T", (160, 25600, 128, 8, 64, 3072, 3072, 1, 1), 102.63),
    )
]
# The same columns; then seconds with full recomputation, and with selective.
SELECTIVE_RECOMPUTATION = [
    run
    for name, sizes, full, selective in (
        ("22B", (64, 6144, 48, 8, 1, 8, 4, 4, 1), 1.42, 1.10),
        ("175B", (96, 12288, 96, 8, 8, 64, 64, 1, 3), 18.13, 13.75),
        ("530B", (128, 20480, 105, 8, 35, 280, 280, 1, 3), 49.05, 37.83),
        ("1T", (160, 25600, 128, 8, 64, 512, 512, 1, 1), 94.42, 71.49),
    )
    for run in (
        _a100(f"{name} full", MEGATRON_2022, "full", sizes, full),
        _a100(f"{name} selective", MEGATRON_2022_SPLIT, "selective", sizes, selective),
    )
]
# Heads, hidden, layers, tensor, pipeline, batch; then TFLOP/s a GPU.
MEGATRON_H100 = [
    _h100("1.7B", (16, 2048, 24, 1, 1, 192), 408.8),
    _h100("7.1B", (32, 4096, 30, 2, 1, 192), 465.9),
    _h100("16B", (48, 6144, 32, 4, 1, 192), 489.1),
    _h100("70B", (64, 8192, 84, 8, 2, 384), 419.7),
    _h100("177B", (96, 12288, 96, 8, 6, 1152), 432.8),
    _h100("462B", (144, 18432, 112, 8, 16, 3072), 459.9),
]
# Heads, hidden and layers (GPT-3's, which give the published weight counts), sequence, rows a microbatch,
# microbatches; then tokens a second a GPU. The 8-bit row is left out: the planner has no such type.
MPT = [
    _mpt("355M on A100", "a100", (16, 1024, 24, 1024, 64, 2), "none", 64_813),
    _mpt("759M", "h100", (12, 1536, 24, 1024, 48, 2), "none", 78_581),
    _mpt("1.3B", "h100", (16, 2048, 24, 1024, 18, 4), "none", 48_910),
    _mpt("2.7B", "h100", (20, 2560, 32, 1024, 20, 6), "none", 27_046),
    _mpt("13B", "h100", (40, 5120, 40, 1024, 40, 3), "full", 5_502),
    _mpt("13B at 2,048", "h100", (40, 5120, 40, 2048, 2, 1), "none", 4_792),
]
