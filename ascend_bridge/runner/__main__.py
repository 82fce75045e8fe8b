"""The runner's command line. Run it in an export's folder."""

import argparse
import logging
import sys
import threading
from pathlib import Path

from . import folder
from .errors import RunnerError
from .plan import RunPlan
from .signals import stop_on_signal

EXPORT = Path(__file__).resolve().parents[1]
TRAINING_JOBS = {
    "launch": "run `check` and then `train` on this host's chips, as launch.sh does",
    "check": "one rank of the self-check",
    "train": "one rank of training",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m runner", description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for name, meaning in TRAINING_JOBS.items():
        job = jobs.add_parser(name, help=meaning, description=meaning)
        job.add_argument(
            "--stop_at", type=int, metavar="STEP", help="save and stop; the schedule is unchanged"
        )
    for job in jobs.choices.values():
        job.add_argument("--device", choices=("Ascend", "CPU"), default="Ascend")
        job.add_argument("--untested_version", action="store_true", help="accept any version of MindSpore")
    args = parser.parse_args()
    if args.job == "launch":
        from .launch import launch

        launch(EXPORT, sys.argv[2:])
    else:
        _run_rank(args, stop_on_signal() if args.job == "train" else None)


def _run_rank(args: argparse.Namespace, stop: threading.Event | None) -> None:
    from .cluster import join
    from .loop import train
    from .self_check import require_tested_version, self_check
    from .trainer import Trainer

    if not args.untested_version:
        require_tested_version()
    place = EXPORT / folder.SELF_CHECK if args.job == "check" else EXPORT
    plan = RunPlan.read(place / folder.PLAN)
    cluster = join(plan, args.device)
    logger = logging.getLogger(__package__)
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if cluster.is_reporter else logging.WARNING)
    logger.propagate = False
    if stop is None:
        self_check(place, Trainer(plan, cluster))
    elif not cluster.any(stop.is_set()):  # before the long compile
        train(place, Trainer(plan, cluster), args.stop_at, stop)


if __name__ == "__main__":
    try:
        main()
    except (RunnerError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
