"""A self-check's first step with dropout on one CPU, and figures on the masks. Usage: dropout.py EXPORT"""

import dataclasses
import json
import sys
from pathlib import Path

import mindspore as ms
import numpy as np

sys.path.insert(0, sys.argv[1])

from runner import cluster, data, layers, plan, trainer

place = Path(sys.argv[1]) / "self_check"
split = plan.RunPlan.read(place / "run_plan.json")
recipe = dataclasses.replace(split.recipe, dtype="float32")
alone = dataclasses.replace(split, parallel=plan.Parallel(), recipe=recipe)
compiled, weights = trainer.Trainer(alone, cluster.join(alone, "CPU")), np.load(place / "weights.npz")
compiled.start(lambda name, *_: weights[name])
result = compiled.run(data.read_rows(place / "rows.npz"), data.dropout_keys(alone, 1))

keys = np.concatenate([data.dropout_keys(alone, step) for step in range(100)]).reshape(-1, 1)
ones = ms.Tensor(np.ones((len(keys), 64), np.float32))
masks = np.hstack(
    [layers.Dropout(0.1, (0, site), (1, 64), (1, 1))(ones, ms.Tensor(keys)).asnumpy() for site in (1, 2)]
)
found = {
    "step": {"loss": result.loss, "grad_norm": result.grad_norm},
    "tokens": len(masks),
    "dropped": float((masks == 0).mean()),
    "mean": float(masks.mean()),
    "typical_correlation": float(np.sqrt(np.mean(np.corrcoef(masks.T)[np.triu_indices(128, 1)] ** 2))),
}
(place / "dropout.json").write_text(json.dumps(found))
