"""Imports a model laid out as the released 2.6B, beside MindSpore's own converter.

    python benchmarks/ports/import_released.py --strategy=pangu_alpha_2.6B_ckpt_strategy.ckpt --scratch=DIR

The weights are random, in float32: 512 rank files without moments, and the three tables as `.npy`. All 32
layers need 21 GB of disk. MindSpore holds every rank in memory, so give it fewer with `--layers`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from etils import epath

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT))

from ascend_bridge.ckpt import open_weights  # noqa: E402
from ascend_bridge.released import TABLE_FILES  # noqa: E402
from ascend_bridge.runner.layout import Layout  # noqa: E402
from ascend_bridge.runner.shape import ModelShape  # noqa: E402
from ascend_bridge.strategy import read_strategy, stage_file  # noqa: E402
from pangu_jax.ports.mindspore import BEFORE_QUERY  # noqa: E402
from pangu_jax.storage.model_folder import open_model  # noqa: E402
from tests.ports.checkpoints import ckpt_bytes  # noqa: E402

RANKS, CHECKED_RANKS = 512, (0, 9, 511)
MINDSPORE = ROOT / ".venv-mindspore/bin/python"
CUT = """
import sys, mindspore as ms
whole, strategy, out, *ranks = sys.argv[1:]
for rank in ranks:
    ms.parallel.convert_checkpoint_by_rank(int(rank), {0: whole}, f"{out}/cut_{rank}.ckpt", None, strategy)
"""
GATHER = """
import sys, mindspore as ms
ranks, strategy, out = sys.argv[1:]
ms.parallel.convert_checkpoints(ranks, out, "whole", strategy, None)
"""


class Release:
    """Each tensor follows from its name, so nothing is kept to compare with."""

    def __init__(self, layers: int, strategy: Path, scratch: Path) -> None:
        shape = ModelShape(
            num_layers=layers,
            hidden_size=2560,
            ffn_size=10240,
            num_heads=32,
            seq_len=1024,
            vocab_size=40_000,
            final_norm="before_query",
        )
        self.names, self.scratch = BEFORE_QUERY.names(layers), scratch
        self.shapes = {
            self.names[ours]: size for ours, size in shape.parameters().items()
        }  # Q, K, V are square
        self.released_strategy, self.ranks = strategy, scratch / "ranks"
        released = read_strategy(epath.Path(strategy))
        self.layouts: dict[str, Layout] = {name: released[name].layout for name in self.shapes}
        self.strategy = strategy if layers == 32 else scratch / "fewer_layers.ckpt"

    def tensor(self, name: str) -> np.ndarray:
        return np.random.default_rng(zlib.crc32(name.encode())).random(self.shapes[name], np.float32)

    def write(self) -> None:
        self.scratch.mkdir(parents=True)
        self.ranks.mkdir()
        if self.strategy != self.released_strategy:
            self.strategy.write_bytes(stage_file(0, self.layouts))
        for name, layout in self.layouts.items():
            whole = self.tensor(name)
            if name in TABLE_FILES:
                np.save(self.ranks / TABLE_FILES[name], whole)
                continue
            for rank in range(RANKS):
                with (self.ranks / f"filerted_{rank}.ckpt").open("ab") as file:
                    file.write(ckpt_bytes({name: whole[layout.region(whole.shape, rank)]}))

    def check_against_mindspores_cut(self) -> None:
        """Of the Query layer and the final norm, which have every layout that the rank files do."""
        names = [name for name in self.shapes if name not in TABLE_FILES and ".blocks." not in name]
        (whole := self.scratch / "whole.ckpt").write_bytes(ckpt_bytes({n: self.tensor(n) for n in names}))
        measure(MINDSPORE, "-c", CUT, whole, self.released_strategy, self.scratch, *CHECKED_RANKS)
        for rank in CHECKED_RANKS:
            theirs = open_weights(epath.Path(self.scratch / f"cut_{rank}.ckpt"))
            ours = open_weights(epath.Path(self.ranks / f"filerted_{rank}.ckpt"))
            assert all(np.array_equal(ours.read(name), theirs.read(name)) for name in names), rank

    def ours(self) -> dict[str, float]:
        flags = f"--source={self.ranks}", f"--strategy={self.strategy}", f"--out={self.scratch / 'model'}"
        return measure(
            sys.executable, ROOT / "main.py", "import", "--from=mindspore", "--num_heads=32", *flags
        )

    def check_ours(self) -> None:
        weights = open_model(self.scratch / "model").weights
        for ours, theirs in self.names.items():
            expected = self.tensor(theirs)
            assert np.array_equal(
                weights[ours], expected.T if BEFORE_QUERY.is_transposed(ours) else expected
            ), ours

    def mindspores(self) -> dict[str, float]:
        """It only joins the ranks: it neither reads the tables nor transposes."""
        for rank in range(RANKS):
            (link := self.scratch / f"linked/rank_{rank}/piece.ckpt").parent.mkdir(parents=True)
            link.hardlink_to(self.ranks / f"filerted_{rank}.ckpt")
        return measure(
            MINDSPORE, "-c", GATHER, self.scratch / "linked", self.strategy, self.scratch / "theirs"
        )

    def check_mindspores(self) -> None:
        gathered = open_weights(epath.Path(self.scratch / "theirs/rank_0/whole0.ckpt"))
        assert all(np.array_equal(gathered.read(n), self.tensor(n)) for n in self.shapes.keys() - TABLE_FILES)


def measure(*command: object) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return {
        "seconds": round(time.perf_counter() - started, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss * 1024e-9, 2),
    }


def main() -> None:
    jobs = ["write", "check_against_mindspores_cut", "ours", "check_ours", "mindspores", "check_mindspores"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", type=Path, required=True, help="the released 2.6B strategy file")
    parser.add_argument("--scratch", type=Path, required=True, help="a new folder")
    parser.add_argument("--layers", type=int, default=32, choices=range(2, 33), metavar="2..32")
    parser.add_argument("--only", nargs="+", choices=jobs, help="run just these, and keep the files")
    args = parser.parse_args()
    release = Release(args.layers, args.strategy.resolve(), args.scratch.resolve())
    for job in args.only or jobs:
        print(json.dumps({"job": job, "layers": args.layers, **(getattr(release, job)() or {})}), flush=True)
    if not args.only:
        shutil.rmtree(release.scratch)


if __name__ == "__main__":
    main()
