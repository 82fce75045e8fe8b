"""Texts or ids from files: JSON lines of `text` or `ids`, or plain text with a record a line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ..errors import RunnerError

JSON_SUFFIXES, TEXT_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".txt", "")


def read_records(path: Path) -> Iterator[tuple[str, str | list[int]]]:
    """Each record, after its place in the file."""
    if path.suffix.lower() not in JSON_SUFFIXES + TEXT_SUFFIXES:
        raise RunnerError(f"{path}: the runner reads only .jsonl and .txt files")
    try:
        content = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        content = "\0"
    if "\0" in content:
        raise RunnerError(f"{path} is not UTF-8 text, or is damaged; save it as UTF-8")
    if not content.strip():
        raise RunnerError(f"{path}: the file is empty")
    is_json = path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*\{\s*"', content)
    for number, line in enumerate(content.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            yield place, _text_or_ids(line, place) if is_json else line


def _text_or_ids(line: str, place: str) -> str | list[int]:
    try:
        record = {name.strip().lower(): value for name, value in json.loads(line.lstrip("\ufeff")).items()}
    except (ValueError, AttributeError):
        raise RunnerError(f'{place}: truncated, or not one JSON object such as {{"text": "…"}}') from None
    text, ids = record.get("text"), record.get("ids")
    if isinstance(text, str):
        return text
    if text is None and isinstance(ids, list) and all(type(token) is int for token in ids):
        return ids
    raise RunnerError(f'{place}: a record needs "text", a string, or "ids", a list of whole numbers')
