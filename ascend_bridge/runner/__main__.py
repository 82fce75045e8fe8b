"""`python3 -m runner JOB`, in an export's folder."""

import argparse
import io
import logging
import signal
import sys
import threading
from pathlib import Path

from . import flags, folder
from .errors import RunnerError
from .plan import RunPlan
from .signals import stop_on_signal

EXPORT = Path(__file__).resolve().parents[1]


def main() -> None:
    args = flags.parse()
    if args.job in ("generate", "score"):
        _infer(args)
    elif not (EXPORT / folder.PLAN).exists():
        raise RunnerError(f"{EXPORT} has no {folder.PLAN}, so it can only generate and score")
    elif args.job == "launch":
        from .launch import launch

        launch(EXPORT, sys.argv[2:])
    else:
        _run_rank(args, stop_on_signal() if args.job == "train" else None)


def _infer(args: argparse.Namespace) -> None:
    from .inference import commands

    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly under `| head`
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # results are Chinese, whatever the locale
    (commands.generate if args.job == "generate" else commands.score_texts)(EXPORT, args)


def _run_rank(args: argparse.Namespace, stop: threading.Event | None) -> None:
    from .cluster import join
    from .loop import train
    from .self_check import self_check
    from .trainer import Trainer

    place = EXPORT / folder.SELF_CHECK if args.job == "check" else EXPORT
    plan = RunPlan.read(place / folder.PLAN)
    cluster = join(plan, args.device, args.untested_version)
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
