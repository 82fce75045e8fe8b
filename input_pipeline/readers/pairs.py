"""A user's own prompts and completions: JSON lines, CSV or Parquet."""

from collections.abc import Iterator

from input_pipeline.io.errors import StorageError, UserError
from input_pipeline.io.files import PathLike
from input_pipeline.readers.documents import Record, read_records
from input_pipeline.readers.folders import TABLE_SUFFIXES, format_suffix

FIELDS = ("prompt", "completion")


def read_pairs(path: PathLike) -> Iterator[tuple[str, str]]:
    """As written, since the model will be asked with the same text, less the spaces that pad a table."""
    padding = " " if format_suffix(path) in TABLE_SUFFIXES else ""
    for number, record in enumerate(read_records(path, fields=FIELDS), 1):
        prompt, completion = (_text(record, name, f"{path}, record {number}") for name in FIELDS)
        yield prompt.strip(padding), completion.strip(padding)


def holds_pairs(path: PathLike) -> bool:
    try:
        return "completion" in next(read_records(path, fields=FIELDS))
    except StorageError:
        raise
    except UserError:  # whoever reads it as text will say what is wrong with it
        return False


def _text(record: Record, name: str, place: str) -> str:
    if name not in record:
        has = f", only {', '.join(record):.100}" if record else ""
        raise UserError(f'{place}: there is no "{name}"{has}; each record needs "prompt" and "completion"')
    if type(value := record[name]) not in (str, int):  # a label is often a whole number
        raise UserError(f'{place}: "{name}" must be a string, not {type(value).__name__}')
    if not str(value).strip():
        raise UserError(f'{place}: "{name}" is empty')
    return str(value)
