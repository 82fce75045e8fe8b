"""A private cluster of two nodes for the real launchers.

It lives in Linux namespaces of its own. So its only network is loopback, it reads no site's config, and
everything in it ends with its first process.
"""

import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

NODES, GPUS_A_NODE = ("node1", "node2"), 4
NAMESPACES = ["--net", "--uts", "--mount", "--pid"]
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
FIRST_PROCESS = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with only 127.0.0.1, Slurm resolves no IPv4 name
hostname node1
mount --bind hosts /etc/hosts
echo ready
cat >/dev/null
"""
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MessageTimeout=60
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 NodeAddr=127.0.0.1 Port=6821 CPUs=8 Gres=gpu:{gpus}
NodeName=node2 NodeAddr=127.0.0.1 Port=6822 CPUs=8 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def wait_until(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.2)


class Cluster:
    def __init__(self, folder, first_process):
        self.folder, self._first_process = folder, psutil.Process(first_process)
        self._enter = ["nsenter", f"--target={first_process}", *NAMESPACES, f"--wd={folder}"]

    def processes(self):
        """The daemons, and all that they have started."""
        return self._first_process.children(recursive=True)

    def command(self, *words):
        return [*self._enter, *map(str, words)]

    def environment(self, **variables):
        outside = {name: x for name, x in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        return outside | OPEN_MPI | {"SLURM_CONF": str(self.folder / "slurm.conf")} | variables

    def run(self, *words, **variables):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 900}
        return subprocess.run(self.command(*words), env=self.environment(**variables), **options)

    def output(self, *words, **variables):
        result = self.run(*words, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def start_slurm(self):
        require("munged", "mungekey", "slurmctld", "slurmd", "srun")
        folder = self.folder
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder, gpus=GPUS_A_NODE))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/nvidia[0-{GPUS_A_NODE - 1}]\n")
        for number in range(GPUS_A_NODE):  # Slurm wants a device file for each
            (folder / f"nvidia{number}").symlink_to(os.devnull)
        self.output("mungekey", f"--keyfile={folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        self.output("munged", "--force", f"--socket={folder}/munge.socket", *files)
        self.output("slurmctld")
        for node in NODES:
            self.output("slurmd", "-N", node)
        wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t").stdout == "2 idle\n", 300)


@contextmanager
def private_cluster(folder):
    require("unshare", "nsenter", "ip")
    (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")
    unshare = ["unshare", *NAMESPACES, "--mount-proc", "--kill-child", "bash", "-c", FIRST_PROCESS]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(unshare, cwd=folder, text=True, **pipes) as keeper:
        try:
            if keeper.stdout.readline() != "ready\n":
                pytest.skip(f"needs the right to make namespaces: {keeper.stderr.read().strip()}")
            yield Cluster(folder, int(Path(f"/proc/{keeper.pid}/task/{keeper.pid}/children").read_text()))
        finally:
            keeper.kill()
