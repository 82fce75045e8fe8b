"""Flags that mean the same in every command."""

import argparse
from contextlib import suppress
from typing import Any

from pangu_jax.config.files import shipped_configs
from pangu_jax.config.overrides import whole_number

LARGEST_COUNT, MOST_CHIPS = 2**63 - 1, 1_000_000


def add_inputs(parser: Any, meaning: str, flag: str = "--input", **options: Any) -> None:
    """It may be repeated, or given several values. `parser` may be a group."""
    defaults = {"required": True, "metavar": "PATH"}
    parser.add_argument(flag, action="extend", nargs="+", help=meaning, **defaults | options)


def add_config(parser: argparse.ArgumentParser, **options: Any) -> None:
    meaning = f"a config file, or one of {', '.join(shipped_configs())}"
    meaning += " (default: %(default)s)" if "default" in options else ""
    parser.add_argument("--config", metavar="FILE_OR_NAME", help=meaning, **options)


def add_hosts(parser: argparse.ArgumentParser) -> None:
    hosts = parser.add_argument_group(
        "several hosts (Slurm and torchrun need none of these, and MPI the first)"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num_processes", type=int, metavar="N")
    hosts.add_argument("--process_id", type=int, metavar="N")
    hosts.add_argument(
        "--tpu_pod", action="store_true", help="find the other hosts through Cloud TPU's metadata"
    )


def count(text: str, most: int = LARGEST_COUNT) -> int:
    """An argparse type."""
    with suppress(ValueError):
        if 1 <= (number := whole_number(text)) <= most:
            return number
    limits = "of 1 or more" if most == LARGEST_COUNT else f"from 1 to {most:,}"
    raise argparse.ArgumentTypeError(f"{text} is not a whole number {limits}")


def chip_count(text: str) -> int:
    return count(text, MOST_CHIPS)
