"""Compiles inference graphs on the stand-in libraries. Usage: compile_decoder.py EXPORT (prefill|decode)...

It needs no weights, and writes the finished graphs without them.
"""

import sys
from pathlib import Path

import mindspore as ms
import numpy as np
import simulation
from mindspore.graph.api import _cell_graph_executor

export = Path(sys.argv[1])
sys.path.insert(0, str(export))

from runner import cluster  # noqa: E402
from runner.inference import decoder, plan  # noqa: E402

exported = plan.InferencePlan.read(export / "inference.json")
cluster.use_device("Ascend")
assert (simulation.CHIP, simulation.jit_level()) == (exported.hardware, "O0")
model = decoder.Decoder(exported, min(exported.streams_that_fit("float16"), plan.DEFAULT_STREAMS), "float16")
for name in sys.argv[2:]:
    shape = {"prefill": (1, model.chunk), "decode": (model.slots, 1)}[name]
    model.graph.compile(*(ms.Tensor(np.zeros(shape, np.int32)) for _ in range(4)))
    finished = _cell_graph_executor._get_func_graph_proto(
        model.graph, model.graph.compile_phase, "mind_ir", incremental=True
    )
    (export / f"{name}.mindir").write_bytes(finished)
