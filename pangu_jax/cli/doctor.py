"""Check in about a minute whether a job will work, under the launcher that will start it.

It takes the flags of `train`, and needs none. It trains a small model on the whole mesh, and measures the
matmul rate and the links for the planner.
"""

import argparse
import os

from input_pipeline.io.errors import UserError
from pangu_jax.cli._flags import add_config, add_hosts, count
from pangu_jax.config.files import config_name, load_config

TAKES_OVERRIDES = True
DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--workdir", metavar="RUN", help="the run folder (default: runs/<config name>)")
    parser.add_argument(
        "--timeout",
        type=lambda text: count(text, DAY),
        default=180,
        metavar="SECONDS",
        help="after which a check counts as hung (default: %(default)s)",
    )
    add_hosts(parser)


def run(args: argparse.Namespace) -> None:
    from pangu_jax.doctor.run import examine
    from partitioning.launchers import find_launch

    if args.overrides and not args.config:
        raise UserError(f"--config.{next(iter(args.overrides))} needs a --config to change")
    config = load_config(args.config, args.overrides) if args.config else None
    workdir = args.workdir or (f"runs/{config_name(args.config)}" if args.config else None)
    launch = find_launch(os.environ, args.coordinator, args.num_processes, args.process_id, args.tpu_pod)
    examine(launch, config, workdir, args.timeout)
