"""Summing the ratings that people saved from report.html."""

import json
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from etils import epath

from input_pipeline.corpus.config import KINDS
from input_pipeline.io.errors import UserError
from input_pipeline.readers.decoding import read_text
from input_pipeline.readers.folders import find_files

FORMAT = 1


def sum_ratings(paths: Sequence[str]) -> list[dict[str, Any]]:
    """A row for each corpus and source. Of a person's two ratings of a document, the later counts."""
    files = sorted(map(_read, find_files(paths, [".json"])), key=lambda file: file["saved"])
    names = {file["corpus"]: file["name"] for file in files}
    groups: dict[tuple[str, str], dict[tuple[str, str], Any]] = defaultdict(dict)
    for file in files:
        for rating in file["ratings"]:
            for source in ("all", rating["source"]):
                groups[file["corpus"], source][file["rater"] or file["browser"], rating["key"]] = rating
    return [
        {
            "corpus": names[corpus],
            "fingerprint": corpus,
            "source": source,
            "raters": len({rater for rater, _ in ratings}),
            "ratings": len(ratings),
            "fluency": _mean([rating["fluency"] for rating in ratings.values()]),
            "junk_share": _mean([rating["junk"] for rating in ratings.values()]),
        }
        for (corpus, source), ratings in sorted(groups.items())
    ]


def _mean(answers: list[float | None]) -> float | None:
    given = [answer for answer in answers if answer is not None]
    return fmean(given) if given else None


def _read(path: epath.Path) -> dict[str, Any]:
    try:
        file = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: not JSON ({error})") from None
    match file:
        case {"format": int(version)} if version > FORMAT:
            raise UserError(f"{path}: format {version} is newer than this program; upgrade pangu-jax")
        case {
            "corpus": str(),
            "name": str(),
            "rater": str(),
            "browser": str(),
            "saved": int(),
            "ratings": list(),
        }:
            for number, rating in enumerate(file["ratings"], 1):
                _check(path, number, rating)
            return file
    raise UserError(f"{path}: not a file of ratings saved from report.html")


def _check(path: epath.Path, number: int, rating: Any) -> None:
    match rating:
        case {"key": str(), "source": source, "fluency": None | 1 | 2 | 3 | 4 | 5, "junk": None | bool()} if (
            source in KINDS
        ):
            return
    raise UserError(
        f"{path}, rating {number}: it needs a key, a known source, fluency 1 to 5, and junk true or false"
    )
