"""Log-probabilities in the decoder's float16, and in training's plain float16. Usage: overflow.py EXPORT

It takes `ids` and each set of weights from `cases/*.npz` in the export, and adds its results there.
"""

import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np

export = Path(sys.argv[1])
sys.path.insert(0, str(export))

from runner import cluster, model, plan  # noqa: E402
from runner.inference import decoder, scaled  # noqa: E402
from runner.inference.plan import InferencePlan  # noqa: E402

cluster.use_device("CPU")
exported = InferencePlan.read(export / "inference.json")
recipe = plan.ForwardRecipe(dtype="float16", dropout=0, attention_dropout=0, seed=0, norm_epsilon=1e-5)
shape = {"fused_attention": False, "model": exported.model, "parallel": plan.Parallel()}
found = {}
for case in sorted(export.glob("cases/*.npz")):
    weights = dict(np.load(case))
    ids = weights.pop("ids").tolist()
    safe = decoder.Decoder(exported, 1, "float16")
    safe.load(weights.__getitem__)
    naive = model.PanGu(plan.ModelPlan(**shape, recipe=recipe))
    for parameter in naive.get_parameters():
        parameter.set_data(ms.Tensor(weights[parameter.name]))
    inputs, targets, positions = (
        ms.Tensor([x], ms.int32) for x in (ids[:-1], ids[1:], [*range(len(ids) - 1)])
    )
    loss = naive(inputs, targets, positions, 0 * inputs, ms.ops.ones(inputs.shape), 0 * inputs)
    found[case.stem] = {"safe": safe.prefill(0, ids).tolist(), "naive_loss": loss.asnumpy().item()}

# The largest sum that there can be: every product has the same sign, and the largest weight.
left, right = np.full((2, 20480), 3e30, np.float32), ms.ops.ones((20480, 2), ms.float16)
found["worst"] = scaled.ScaledMatMul(ms.ops.MatMul())(ms.Tensor(left), right).asnumpy()[0, 0].item()
(export / "found.json").write_text(json.dumps(found))
