"""Runs in MindSpore's environment, on the stand-in libraries: compiles one rank of an export for Ascend.

Usage: compile_rank.py EXPORT PLAN_FOLDER OUT. It writes MindSpore's own strategy file, and for the
self-check also the finished graph, and what the runner gives that graph at each step.
"""

import json
import pickle
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import simulation
from mindspore.communication import GlobalComm
from mindspore.graph.api import _cell_graph_executor

export, place, out = map(Path, sys.argv[1:])
sys.path.insert(0, str(export))

from runner import cluster, data, plan, step, trainer  # noqa: E402

GlobalComm.CHECK_ENVS = False  # it looks for a Python package that comes with CANN
run_plan = plan.RunPlan.read(place / "run_plan.json")
member = cluster.join(run_plan, "Ascend")
assert run_plan.hardware == simulation.CHIP
strategy = {"save_file": str(out / f"strategy_{member.rank}.json"), "only_trainable_params": False}
ms.set_auto_parallel_context(strategy_ckpt_config=strategy)
compiled = trainer.Trainer(run_plan, member)

if (place / "weights.npz").exists():
    graph, weights = compiled.graph, np.load(place / "weights.npz")
    compiled.start(lambda name, _, region: weights[name][region])
    finished = _cell_graph_executor._get_func_graph_proto(graph, graph.compile_phase, "mind_ir")
    (out / f"graph_{member.rank}.mindir").write_bytes(finished)
    rows, scale = data.read_rows(place / "rows.npz"), 4.0
    rate = json.loads((place / "expected.json").read_text())["learning_rate"]
    given = {
        "start": {p.name: p.asnumpy().copy() for p in graph.get_parameters() if not p.has_init},
        "scale": scale,
        "inputs": [x.asnumpy() for x in compiled.inputs(rows, None, scale)],
        "dropout_inputs": [x.asnumpy() for x in compiled.inputs(rows, data.dropout_keys(run_plan, 1), scale)],
        "settings": [step.step_settings(run_plan.recipe, rate, count, scale) for count in (1, 2, 3)],
    }
    (out / f"given_{member.rank}.pickle").write_bytes(pickle.dumps(given))
