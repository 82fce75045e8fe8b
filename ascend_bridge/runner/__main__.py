"""`python -m runner check`, then `python -m runner train`, in an export's folder. `launch.sh` does both."""

import argparse
import logging
import sys
from pathlib import Path

from . import folder
from .cluster import join
from .errors import RunnerError
from .loop import train
from .plan import RunPlan
from .self_check import require_tested_version, self_check
from .trainer import Trainer

EXPORT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m runner", description=__doc__)
    parser.add_argument("job", choices=("check", "train"))
    parser.add_argument("--device", choices=("Ascend", "CPU"), default="Ascend")
    parser.add_argument(
        "--stop_at", type=int, metavar="STEP", help="save and stop; the schedule is unchanged"
    )
    parser.add_argument("--untested_version", action="store_true", help="accept any version of MindSpore")
    args = parser.parse_args()
    if not args.untested_version:
        require_tested_version()
    place = EXPORT / folder.SELF_CHECK if args.job == "check" else EXPORT
    plan = RunPlan.read(place / folder.PLAN)
    cluster = join(plan, args.device)
    logger = logging.getLogger(__package__)
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO if cluster.reports else logging.WARNING)
    logger.propagate = False
    if args.job == "check":
        self_check(place, Trainer(plan, cluster))
    else:
        train(place, Trainer(plan, cluster), args.stop_at)


if __name__ == "__main__":
    try:
        main()
    except (RunnerError, OSError) as error:
        sys.exit(f"error: {error}")
