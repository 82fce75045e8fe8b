"""MaxText's GPT-3 block, as a peer of `train_step.py`: one training step for each line that it reads.

    yes | head -6 | PYTHON benchmarks/training/train_step_maxtext.py --shape=small

PYTHON has MaxText 0.2.7. Each answer is the step's seconds and the peak memory so far in KiB. Any argument
of the form KEY=VALUE changes one of MaxText's settings.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from train_step import SEQ_LEN, SHAPES, VOCAB_SIZE, serve

NO_CLOUD = {
    "DECOUPLE_GCLOUD": "TRUE",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "HF_HUB_OFFLINE": "1",
}
ALONE = {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "dataset_type": "synthetic",
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
}
GPT3 = {
    "decoder_block": "gpt3",
    "mlp_activations": "[gelu]",
    "fused_qkv": True,
    "logits_via_embedding": True,
    "normalize_embedding_logits": False,
    "enable_dropout": False,
    "dtype": "float32",
}
# Faster here than unrolled layers, separate Q, K and V, or either kind of recomputation.
FASTEST = {"attention": "dot_product", "remat_policy": "none", "scan_layers": True}


def maxtext_step(shape: str, changes: list[str], scratch: str) -> Callable[[], float]:
    import jax
    import maxtext
    from flax import nnx
    from maxtext.trainers.pre_train import train
    from maxtext.utils import sharding, train_utils

    layers, hidden, heads, batch = SHAPES[shape]
    sizes = {
        "base_num_decoder_layers": layers,
        "base_emb_dim": hidden,
        "base_mlp_dim": 4 * hidden,
        "base_num_query_heads": heads,
        "base_num_kv_heads": heads,
        "head_dim": hidden // heads,
        "vocab_size": VOCAB_SIZE,
        "max_target_length": SEQ_LEN,
        "trainable_position_size": SEQ_LEN,
        "per_device_batch_size": batch,
    }
    output = {"run_name": "peer", "base_output_directory": scratch, "jax_cache_dir": scratch}
    settings = ALONE | GPT3 | FASTEST | sizes | output | dict(change.split("=", 1) for change in changes)
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    config, recorder = train.initialize(["", str(base), *(f"{key}={x}" for key, x in settings.items())])

    # What its own loop does, without the logging between steps.
    _, _, shardings, _, mesh, _, _, loader, *_, state = train_utils.setup_train_loop(config, recorder)
    model, state = nnx.split(state)
    weight_shardings, shardings = sharding.maybe_update_params_sharding_with_opt(config, shardings)
    compiled, _ = train_utils.jit_train_and_eval_step(
        config, model, mesh, state, shardings, train.train_step, params_shardings=weight_shardings
    )
    rows = loader.load_next_batch()

    def step() -> float:
        nonlocal state
        with jax.set_mesh(mesh), train.logical_axis_rules(config.logical_axis_rules):
            state, metrics = jax.block_until_ready(compiled(state, rows))
        return float(metrics["scalar"]["learning/loss"])

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="small")
    args, others = parser.parse_known_args()  # so that `train_step.py` can pass on all of its own flags
    os.environ.update(NO_CLOUD, JAX_PLATFORMS="cpu")
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from pangu_jax.huge_pages import restart_with_huge_pages

    restart_with_huge_pages()  # as our side does
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.redirect_stdout(sys.stderr):
            step = maxtext_step(args.shape, [x for x in others if "=" in x and x[0] != "-"], scratch)
        serve(step)


if __name__ == "__main__":
    main()
