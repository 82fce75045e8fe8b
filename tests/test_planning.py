import json
import math
import os
import re
from types import SimpleNamespace

import jax
import pytest

from input_pipeline.io.errors import UserError
from pangu_jax import load_config, planning
from pangu_jax.planning import (
    hardware_named,
    hardware_of,
    peak_tokens_per_second,
    plan_for,
    plan_for_hardware,
)
from partitioning.plan import Plan
from tests.commands import refused, succeeds


@pytest.fixture(autouse=True)
def no_memory_share(monkeypatch):
    environment = {k: v for k, v in os.environ.items() if k not in planning.MEMORY_SHARE_VARIABLES}
    monkeypatch.setattr(os, "environ", environment)


def cards(kind, count, gib, capability="9.0", platform="gpu", a_host=8):
    """Stand-ins, with the attributes of JAX's devices that the planner reads."""
    return [
        SimpleNamespace(
            platform=platform,
            device_kind=kind,
            compute_capability=capability,
            process_index=n // a_host,
            slice_index=n // a_host,
            memory_stats=lambda: {"bytes_limit": int(gib * 2**30)},
        )
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("kind", "platform", "name"),
    [
        ("Tesla T4", "gpu", "t4"),
        ("Tesla V100-SXM2-16GB", "gpu", "v100"),
        ("NVIDIA A100-SXM4-40GB", "gpu", "a100"),
        ("NVIDIA H100 80GB HBM3", "gpu", "h100"),
        ("NVIDIA H200", "gpu", "h200"),
        ("NVIDIA T400 4GB", "gpu", "NVIDIA T400 4GB"),
        ("TPU v4", "tpu", "v4"),
        ("TPU v5 lite", "tpu", "v5e"),
        ("TPU v5", "tpu", "v5p"),
        ("TPU v6 lite", "tpu", "v6e"),
    ],
)
def test_devices_are_recognised_and_keep_their_own_memory(kind, platform, name):
    hardware = hardware_of(cards(kind, 4, 11.5, platform=platform))
    assert (hardware.name, hardware.memory_gib, hardware.chips_per_server) == (name, 11.5, 4)


def test_hosts_whose_limits_differ_a_little_see_the_same_hardware():
    assert hardware_of(cards("NVIDIA H200", 16, 128.51)) == hardware_of(cards("NVIDIA H200", 16, 128.58))


def test_350m_gets_microbatches_on_three_quarters_of_a_16_gb_card():
    config = load_config("350m")
    plans = [plan_for(config, cards("Tesla T4", 1, gib, "7.5")) for gib in (70, 0.75 * 14.5)]
    assert plans[0].microbatches < plans[1].microbatches


@pytest.mark.parametrize("count", [1, 6, 8])
def test_cpu_devices_get_plain_data_parallelism(count):
    config = load_config("tiny", {"train.batch_size": 24})
    assert plan_for(config, jax.devices()[:count]) == Plan(data=count, recompute="selective")


def test_a_cpu_takes_microbatches_of_2048_tokens():
    config = load_config("350m", {"model.num_layers": 2, "train.batch_size": 32})
    assert plan_for(config, jax.devices()[:1]).microbatches == 16


def test_a_plan_that_was_set_whole_is_tried_if_it_is_only_just_over():
    plan = Plan(microbatches=8, recompute="full")
    config = load_config("350m", {f"parallel.{name}": value for name, value in vars(plan).items()})
    needed = planning.search_for(config, hardware_named("h100"), 1).least_memory().memory_gib
    assert plan_for(config, cards("NVIDIA H100", 1, needed / 1.1)) == plan
    with pytest.raises(UserError, match="do not fit"):
        plan_for(config, cards("NVIDIA H100", 1, needed / 1.2))


def test_no_ascend_plan_is_one_that_mindspore_refuses():
    for name in ("ascend910", "ascend910b"):
        for plan in planning.search_for(load_config("200b"), hardware_named(name), 2048).plans():
            assert plan.microbatches >= plan.pipeline
    config = load_config("tiny", {"parallel.pipeline": 4, "parallel.microbatches": 2, "model.num_layers": 4})
    with pytest.raises(UserError, match=r"parallel.pipeline can be one of \[1, 2\]"):
        plan_for_hardware(config, "ascend910", 8)


def test_the_peak_rate_is_the_chips_flops_over_a_tokens():
    config = load_config("2.6b")
    a_token = 3 * (24 * 32 * 2560**2 + 4 * 32 * 1024 * 2560 + 2 * 2560 * 40_000)
    assert peak_tokens_per_second(config, cards("NVIDIA H100", 8, 70)) == pytest.approx(8 * 989e12 / a_token)
    assert peak_tokens_per_second(config, cards("NVIDIA L40S", 8, 40)) is None
    assert peak_tokens_per_second(config, jax.devices()) is None


def test_the_users_share_of_gpu_memory_stands():
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.5"
    planning.claim_gpu_memory()
    assert "XLA_CLIENT_MEM_FRACTION" not in os.environ  # JAX refuses to start with both
    assert hardware_named("H100").memory_gib == pytest.approx(39.55)


def test_plan_prints_json_and_draws(tmp_path):
    flags = "--config=200b", "--hardware=ascend910", "--chips=2048", "--config.parallel.tensor=8"
    result = json.loads(
        succeeds("plan", *flags, "--search", "--json", f"--picture={tmp_path}/计划.svg").stdout
    )
    assert Plan(**result["parallel"]).chips == 2048 and result["fits"]
    assert result["memory_gib"] == pytest.approx(sum(result["memory_parts_gib"].values()))
    assert result["chip_hours"] == pytest.approx(2048 * 260_000 * result["step_seconds"] / 3600)
    seconds = [row["step_seconds"] for row in result["ranking"]]
    assert seconds == sorted(seconds) and seconds[0] == result["step_seconds"] and 0 < result["mfu"] < 1
    assert (tmp_path / "计划.svg").read_text().startswith("<svg")


def test_plan_describes_a_cluster_of_ones_own_and_finds_its_size():
    text = succeeds(
        "plan", "--config=13b", "--hardware=a100", "--config.hardware.memory_gib=37", "--search"
    ).stdout
    for part in (
        "on 8 × a100",
        "of 37.0 (fits)",
        "MFU",
        "chip-hours",
        "The largest loss",
        "--config.parallel.data=",
    ):
        assert part in text


def test_plan_says_when_nothing_fits():
    result = succeeds("plan", "--config=200b", "--hardware=h100", "--chips=8", "--json", "--search")
    assert json.loads(result.stdout)["fits"] is False
    assert "smallest cluster" in result.stderr


def test_200b_is_refused_here_before_any_data_is_read(tmp_path):
    message = refused("--config=configs/200b.py", f"--workdir={tmp_path}/run")
    assert "smallest cluster" in message and "× h100" in message and "tiny" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--hardware=h1000", "choose one of ascend910"),
        ("--hardware=h100 --chips=0", "whole number"),
        ("--hardware=h100 --config.hardware.rack_bandwith=5", "did you mean hardware.rack_bandwidth"),
        ("--hardware=h100 --config.hardware.tflops=0", "must be above 0"),
        ("--hardware=h100 --chips=8 --config.parallel.tensor=3", "parallel.tensor can be one of [1, 2, 4]"),
        ("--hardware=v5p --compile", "no compiler"),
        ("--picture=plan.png", ".svg"),
    ],
)
def test_plan_refuses_bad_flags(flags, cause):
    assert cause in refused("plan", "--config=tiny", *flags.split())


@pytest.mark.slow
def test_plan_compiles_for_devices_that_are_not_here():
    flags = "--config=tiny", "--hardware=cpu", "--chips=4", "--config.parallel.pipeline=2"
    result = json.loads(succeeds("plan", *flags, "--compile", "--json").stdout)
    assert result["compiled_memory_gib"] == pytest.approx(result["memory_gib"], rel=0.05)
    assert {"collective-permute", "all-reduce"} <= {
        collective["kind"] for collective in result["collectives"]
    }


@pytest.mark.slow
def test_plan_compiles_for_the_device_that_is_here():
    assert (
        "Compiled: " in succeeds("plan", "--config=tiny", "--compile", devices=-1).stdout
    )  # -1 is JAX's default


@pytest.mark.slow
@pytest.mark.parametrize("devices", [6, 8])
def test_tiny_picks_a_plan_and_trains(tmp_path, devices):
    result = succeeds("--config=tiny", f"--workdir={tmp_path}/run", "--stop_at=10", devices=devices)
    mesh = re.search(r"plan: data=(\d+) tensor=(\d+) pipeline=(\d+)", result.stderr)
    assert math.prod(map(int, mesh.groups())) == devices
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert len(losses) == 10 and losses[-1] < losses[0]
