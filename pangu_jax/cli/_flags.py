"""Flags that mean the same in every command."""

import argparse
from typing import Any

from pangu_jax.config.files import shipped_configs

LARGEST_COUNT = 2**63 - 1


def add_inputs(parser: Any, meaning: str, flag: str = "--input", **options: Any) -> None:
    """It may be repeated, or given several values. `parser` may be a group."""
    defaults = {"required": True, "metavar": "PATH"}
    parser.add_argument(flag, action="extend", nargs="+", help=meaning, **defaults | options)


def add_config(parser: argparse.ArgumentParser, **options: Any) -> None:
    meaning = f"a config file, or one of {', '.join(shipped_configs())}"
    meaning += " (default: %(default)s)" if "default" in options else ""
    parser.add_argument("--config", metavar="FILE_OR_NAME", help=meaning, **options)


def count(text: str) -> int:
    """An argparse type."""
    if not text.isdecimal() or not 1 <= int(text) <= LARGEST_COUNT:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
