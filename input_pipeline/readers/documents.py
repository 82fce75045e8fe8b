"""Documents and records from plain text, JSON lines, CSV and Parquet, as a stream."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import orjson

from input_pipeline.io.errors import EmptyInputError, StorageError, UserError
from input_pipeline.io.files import PathLike
from input_pipeline.io.storage import open_file
from input_pipeline.readers.decoding import MAX_RECORD_CHARACTERS, NOT_TEXT, is_damaged, open_text
from input_pipeline.readers.folders import (
    DOCUMENT_SUFFIXES,
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    format_suffix,
)
from input_pipeline.readers.tables import table_rows

# A chapter may end at a break once it has the first length, and ends with the line that reaches the second.
MIN_CHAPTER_CHARACTERS, MAX_CHAPTER_CHARACTERS = 100, 8_000
_HEADING = re.compile(r"\s*第\s*[\d零〇○一二两兩三四五六七八九十百千]+\s*[章回卷](\s.{0,60})?$")
_TEXT = ("text",)
_DAMAGED = object()  # in place of a record

Record = dict[str, Any]
OnBad = Callable[[UserError], object]
_Numbered = Iterator[tuple[int, Record]]
_CutText = Callable[[PathLike, list[str], IO[str]], _Numbered]  # takes the lines read so far, and the rest


class Document(NamedTuple):
    id: str
    text: str


def read_documents(path: PathLike, on_bad: OnBad | None = None) -> Iterator[Document]:
    """The documents of one file. A fault raises UserError, or goes to `on_bad` and is passed over."""
    report = on_bad or _raise
    for number, record in _read(path, _chapters, report, _TEXT, columns=("id", "text")):
        text = record.get("text")
        if not isinstance(text, str):
            report(UserError(f"{_place(path, number)}: {_why_no_text(record)}"))
        elif not text or text.isspace():
            report(EmptyInputError(f"{_place(path, number)}: the record's text is empty"))
        else:
            name = record.get("id")
            yield Document(f"{path}:{number}" if name is None else str(name), text)


def read_records(path: PathLike, text_or_ids: bool = True, fields: tuple[str, ...] = ()) -> Iterator[Record]:
    """The records of one file; in plain text, each line that is not blank is one.

    Each holds `text`, which may be empty, or `ids`. With `text_or_ids=False`, or with the `fields` by which
    a table's header is known, the caller checks them.
    """
    text_or_ids = text_or_ids and not fields
    for number, record in _read(path, _lines, _raise, _TEXT if text_or_ids else fields, columns=None):
        ids, text = record.get("ids", []), record.get("text", "" if "ids" in record else None)
        if text_or_ids and not (isinstance(ids, list) and all(type(n) is int and n >= 0 for n in ids)):
            raise UserError(f'{_place(path, number)}: "ids" must be a list of whole numbers, 0 or more')
        if text_or_ids and not isinstance(text, str):
            raise UserError(f"{_place(path, number)}: {_why_no_text(record)}")
        yield record


def _read(
    path: PathLike,
    cut_text: _CutText,
    on_bad: OnBad,
    header: tuple[str, ...],
    columns: tuple[str, ...] | None,
) -> _Numbered:
    """Records with their line or row number. Field names are in lower case, and nulls are left out."""
    count = 0
    for entry in _until_fault(_entries(path, cut_text, header, columns)):
        count += 1
        if isinstance(entry, UserError):
            on_bad(entry)
            continue
        number, record = entry
        if not isinstance(record, dict):
            on_bad(UserError(f'{_place(path, number)}: the record is not an object such as {{"text": "…"}}'))
            continue
        fields = {name.strip().lower(): value for name, value in record.items() if value is not None}
        if len(fields) < len(record) and (twice := _named_twice(record, header)):
            on_bad(UserError(f'{_place(path, number)}: two fields are named "{twice}"'))
        else:
            yield number, fields
    if not count:
        on_bad(EmptyInputError(f"{path}: the file is empty"))


def _named_twice(record: Record, wanted: tuple[str, ...]) -> str | None:
    names = [name.strip().lower() for name, value in record.items() if value is not None]
    return next((name for name in wanted if names.count(name) > 1), None)


def _until_fault(entries: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from entries
    except StorageError:
        raise
    except UserError as error:
        yield error


def _entries(
    path: PathLike, cut_text: _CutText, header: tuple[str, ...], columns: tuple[str, ...] | None
) -> Iterator[tuple[int, Any] | UserError]:
    suffix = format_suffix(path)
    if suffix == ".parquet":
        yield from _undamaged(path, _parquet_rows(path, columns))
        return
    with open_text(path) as file:
        start = _through_first_text(file)
        opening = "".join(start).lstrip()
        if suffix in TABLE_SUFFIXES and opening:
            yield from table_rows(path, _whole_lines(path, start, file), header)
        elif suffix in JSON_SUFFIXES or re.match(r'\{\s*"', opening):
            is_list = re.match(r"\[\s*(\{|\]|$)", opening)
            yield from (_json_list if is_list else _json_lines)(path, start, file)
        elif suffix in (*TEXT_SUFFIXES, "") or not opening:
            for number, record in cut_text(path, start, file):
                yield (
                    _damaged(path, number, record["text"]) if is_damaged(record["text"]) else (number, record)
                )
        else:
            raise UserError(f"{path}: {suffix} files are not read; give {', '.join(DOCUMENT_SUFFIXES)}")


def _through_first_text(file: IO[str]) -> list[str]:
    """The blank lines at the start, and the first line, or the first part of a long one."""
    lines = [file.readline(MAX_CHAPTER_CHARACTERS)]
    while lines[-1].isspace():
        lines.append(file.readline(MAX_CHAPTER_CHARACTERS))
    return lines


def _whole_lines(path: PathLike, start: list[str], file: IO[str]) -> Iterator[str]:
    if not start[-1].endswith("\n"):
        start[-1] += file.readline(MAX_RECORD_CHARACTERS)
    lines = itertools.chain(start, iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""))
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise UserError(f"{path}, line {number}: a record may hold {MAX_RECORD_CHARACTERS:,} characters")
        yield line


def _json_lines(path: PathLike, start: list[str], file: IO[str]) -> Iterator[tuple[int, Any] | UserError]:
    for number, line in enumerate(_whole_lines(path, start, file), 1):
        if line and not line.isspace():
            try:
                yield number, orjson.loads(line.lstrip("\ufeff"))  # files joined by `cat` keep their marks
            except orjson.JSONDecodeError as error:
                yield _bad_json(path, number, line, error)


def _json_list(path: PathLike, start: list[str], file: IO[str]) -> Iterator[tuple[int, Any] | UserError]:
    text = "".join(start) + file.read(MAX_RECORD_CHARACTERS)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise UserError(f"{path}: a JSON list may hold {MAX_RECORD_CHARACTERS:,} characters; use JSON lines")
    try:
        if is_damaged(text):  # orjson refuses the whole of such a text
            records = (
                _DAMAGED if is_damaged(json.dumps(x, ensure_ascii=False)) else x for x in json.loads(text)
            )
            yield from _undamaged(path, records)
        else:
            yield from enumerate(orjson.loads(text), 1)
    except json.JSONDecodeError as error:
        raise _bad_json(path, 1 if is_damaged(text) else error.lineno, text, error) from None


def _undamaged(path: PathLike, records: Iterator[Any]) -> Iterator[tuple[int, Any] | UserError]:
    for number, record in enumerate(records, 1):
        yield (
            UserError(f"{_place(path, number)}: damaged, {NOT_TEXT}")
            if record is _DAMAGED
            else (number, record)
        )


def _parquet_rows(path: PathLike, columns: tuple[str, ...] | None) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with open_file(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            names = table.schema_arrow.names
            if columns:
                if "text" not in map(str.lower, names):
                    raise UserError(f'{path}: there is no "text" column, only {", ".join(names)}')
                names = [name for name in names if name.lower() in columns]
            for batch in table.iter_batches(256, columns=names, use_threads=False):
                yield from _rows_of(batch)
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"{path}: empty, truncated or not Parquet ({error})") from None


def _rows_of(batch: Any) -> list[Any]:
    try:
        return batch.to_pylist()
    except UnicodeError:
        return (
            [_DAMAGED]
            if len(batch) == 1
            else [x for row in range(len(batch)) for x in _rows_of(batch[row : row + 1])]
        )


def _chapters(path: PathLike, start: list[str], file: IO[str]) -> _Numbered:
    """Cuts plain text at breaks, which are two blank lines or a heading such as 第三回, and by length."""
    chapter: list[str] = []
    number = first = 1
    length = blank_lines = 0
    # Where a line has no end in sight, chapters are cut from the middle of it.
    for line in itertools.chain(start, iter(lambda: file.readline(MAX_CHAPTER_CHARACTERS), "")):
        if not line or line.isspace():
            blank_lines += 1
            if chapter and blank_lines == 1:
                chapter.append("\n")
        else:
            at_break = blank_lines >= 2 or _HEADING.match(line)
            if length >= (MIN_CHAPTER_CHARACTERS if at_break else MAX_CHAPTER_CHARACTERS):
                yield first, {"text": "".join(chapter).rstrip("\n")}
                chapter, length = [], 0
            if not chapter:
                first = number
            chapter.append(line)
            length += len(line)
            blank_lines = 0
        number += line.endswith("\n")
    if chapter:
        yield first, {"text": "".join(chapter).rstrip("\n")}


def _lines(path: PathLike, start: list[str], file: IO[str]) -> _Numbered:
    lines = _whole_lines(path, start, file)
    return ((number, {"text": line.rstrip("\n")}) for number, line in enumerate(lines, 1) if line.strip())


def _bad_json(path: PathLike, number: int, text: str, error: json.JSONDecodeError) -> UserError:
    if is_damaged(text):
        return _damaged(path, number, text)
    return UserError(f"{path}, line {number}: truncated or not JSON ({error.msg}, at column {error.colno})")


def _damaged(path: PathLike, first_line: int, text: str) -> UserError:
    number = next(n for n, line in enumerate(text.split("\n"), first_line) if is_damaged(line))
    return UserError(f"{path}, line {number}: damaged or truncated, {NOT_TEXT}")


def _why_no_text(record: Record) -> str:
    if "text" in record:
        return f'"text" must be a string, not {type(record["text"]).__name__}'
    return 'the record has no "text"' + (f", only {', '.join(record)}" if record else "")


def _place(path: PathLike, number: int) -> str:
    unit = {".parquet": "row", ".json": "record"}.get(format_suffix(path), "line")
    return f"{path}, {unit} {number}"


def _raise(error: UserError) -> None:
    raise error
