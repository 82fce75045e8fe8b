"""`doctor` passes a sound job, and names the cause of each planted fault."""

import re
import shutil
import socket
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec

import jax
import pytest

from pangu_jax import load_config
from pangu_jax.doctor import gradients, setup, speeds
from pangu_jax.doctor.run import SMALL
from pangu_jax.training.compile_only import compile_step
from partitioning import executor, sharded_loss
from partitioning.plan import Plan, Workload
from partitioning.planner.hardware import HARDWARE
from partitioning.planner.links import link_of
from tests.commands import ROOT, command_line, environment, here

slow = pytest.mark.slow
SYNTHETIC = "--config=tiny", "--config.data.sources=synthetic"


@slow
def test_it_passes_under_srun_on_eight_devices_and_its_flags_feed_the_planner(slurm, tmp_path):
    doctor = command_line("doctor", f"--workdir={tmp_path}/runs/a", "--timeout=900")
    printed = slurm.output("srun", "--nodes=2", *doctor, JAX_NUM_CPU_DEVICES="4")
    checks = re.findall(r"^(\w+) +(\w+) ", printed, re.M)
    names = "launch", "versions", "devices", "workdir", "kernels", "training", "matmul", "links"
    assert checks == [("ok", name) for name in names], printed
    assert "8 × cpu" in printed and "data=2 tensor=2 pipeline=2" in printed
    assert "within a server" in printed and "between servers" in printed
    assert not (tmp_path / "runs").exists()
    assert "Memory a chip" in here("plan", "--config=tiny", *printed.splitlines()[-1].split())


def two_hosts(*flags, second_flags=(), folders=(None, None), hosts=2, **second_variables):
    """The errors of a launch by hand that must fail, where the second host differs from the first."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    with ExitStack() as stack:
        processes = []
        for rank in range(hosts):
            own = second_flags if rank else ()
            line = command_line("doctor", "--timeout=900", *flags, *place, f"--process_id={rank}", *own)
            env = environment() | (second_variables if rank else {})
            options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
            processes.append(
                stack.enter_context(subprocess.Popen(line, env=env, cwd=folders[rank], **options))
            )
            stack.callback(processes[-1].kill)
        errors = [process.communicate(timeout=1000)[1] for process in processes]
    for process, error in zip(processes, errors, strict=True):
        assert process.returncode == 1 and "Traceback" not in error, error
    return errors


@slow
def test_a_stale_plugin_and_a_missing_device_on_one_host(tmp_path):
    (record := tmp_path / "jax_cuda12_plugin-0.7.2.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: jax-cuda12-plugin\nVersion: 0.7.2\n")
    for error in two_hosts(PYTHONPATH=str(tmp_path), JAX_NUM_CPU_DEVICES="2"):
        assert "on host 1, jax-cuda12-plugin is 0.7.2, but jaxlib is" in error and "[cuda12]" in error
        assert "the same number of devices, but host 0 has 1 × cpu and host 1 2 × cpu" in error


@slow
def test_folders_that_one_host_cannot_see(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    shutil.unpack_archive(ROOT / "tests/formats/version-1.zip", first)
    second.mkdir()
    for error in two_hosts("--config=tiny", "--config.data.sources=data", folders=(first, second)):
        assert "host 1 cannot see what host 0 writes in runs/tiny" in error
        assert re.search("on host 1, .*data: no such file or folder", error)


@slow
def test_a_host_that_never_starts():
    assert "did not all meet at 127.0.0.1:" in two_hosts("--timeout=1", hosts=1)[0]


def failure(*flags, devices=1):
    with pytest.raises(SystemExit) as ended:
        here("doctor", "--timeout=900", *flags, devices=devices)
    return ended.value.code


@pytest.fixture(autouse=True)
def away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_gpus_that_jax_does_not_use(monkeypatch):
    monkeypatch.setattr(setup, "visible_gpus", lambda: ["a", "b"])
    monkeypatch.setattr(setup.cluster, "platforms_asked_for", lambda: None)
    assert "the driver shows 2 GPUs, but JAX would train on the CPU" in failure()


def test_a_plan_that_does_not_suit_the_devices():
    assert re.search("plan: .*parallel.tensor=3", failure(*SYNTHETIC, "--config.parallel.tensor=3"))


def test_a_device_that_multiplies_wrongly(monkeypatch):
    square = speeds._square
    monkeypatch.setattr(speeds, "_square", lambda x: square(x).at[3, 5].add(jax.devices()[1] in x.devices()))
    monkeypatch.setattr(gradients, "check_gradients", lambda *_: "left out")
    assert "device 1 of host 0 multiplies matrices wrongly" in failure(devices=2)


@slow
@pytest.mark.parametrize(
    "dtype, module, name, fault",
    [
        ("float32", sharded_loss, "sum_over_copies", lambda plan, spec, gradient: gradient),
        ("float16", executor.Stage, "_send", lambda self, x, direction: x),
    ],
    ids=["a sum is left out", "a send is lost"],
)
def test_wrong_gradients(monkeypatch, dtype, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    flags = f"--config.train.dtype={dtype}", "--config.parallel.pipeline=2"
    assert re.search(
        r"the gradient of \S+ in step \d is off one device's", failure(*SYNTHETIC, *flags, devices=2)
    )


@slow
def test_sound_gradients_in_16_bits_pass():
    flags = "--config.train.dtype=bfloat16", "--config.parallel.pipeline=2"
    assert "3 steps in bfloat16" in here("doctor", "--timeout=900", *SYNTHETIC, *flags, devices=2)


@pytest.mark.parametrize(
    "name, plan",
    [
        ("200b", Plan(data=16, tensor=8, pipeline=16, microbatches=32, interleave=4, optimizer_shard=True)),
        ("2.6b", Plan(data=512, microbatches=2, optimizer_shard=True)),
        ("13b", Plan(data=3, tensor=5, pipeline=4, optimizer_shard=True)),
    ],
)
def test_the_small_model_keeps_the_jobs_mesh_and_head_size(name, plan):
    job = load_config(name)
    config, small = gradients.shrunk(job, plan)
    model = {field: getattr(config.model, field, None) for field in Workload.__annotations__}
    small.check(Workload(**model | {"batch_size": config.train.batch_size}), plan.chips)
    assert (small.tensor, small.pipeline) == (plan.tensor, plan.pipeline)
    assert config.model.head_size == job.model.head_size and config.model.hidden_size <= 2048


@slow
@pytest.mark.skipif(not find_spec("jax_plugins"), reason="needs the cuda extra, though no GPU")
@pytest.mark.parametrize(
    "job, plan",
    [
        (SMALL, gradients.plan_with_every_axis(8)),
        (load_config("200b"), Plan(data=2, tensor=8, pipeline=2, microbatches=4, optimizer_shard=True)),
    ],
    ids=["no config", "200b"],
)
def test_the_small_model_compiles_for_h100s_with_the_jobs_attention(job, plan):
    job = replace(job, train=replace(job.train, dtype="bfloat16"))
    assert "mosaic_gpu" in compile_step(*gradients.shrunk(job, plan), "h100").program.as_text()


@pytest.mark.parametrize("tflops", [600, 2000])
def test_with_the_printed_fields_the_planner_counts_on_what_was_measured(tflops):
    fields = speeds.planner_fields(HARDWARE["h100"], tflops, 2, 1.4, {"server_bandwidth": 300})
    hardware = replace(HARDWARE["h100"], **fields)
    assert hardware.peak_flops(2) * hardware.matmul_efficiency * 1.4 == pytest.approx(tflops * 1e12)
    assert link_of(hardware, 8, 1, 8).ring_rate == pytest.approx(300e9)


def test_a_slow_device_stands_out():
    assert speeds.stragglers([700, 690, 350, 705]) == [2]
