"""CSV and TSV as spreadsheets save them: any separator, and perhaps a title above the header."""

import csv
import itertools
from collections.abc import Iterator, Sequence

from input_pipeline.io.errors import UserError
from input_pipeline.readers.decoding import NOT_TEXT, PathLike, is_damaged

SEPARATORS = ",\t;|，"
HEADER_WITHIN_LINES = 50
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose cells may hold any of them unquoted

csv.field_size_limit(2**31 - 1)  # by default, shorter than a chapter


def table_rows(
    path: PathLike, lines: Iterator[str], fields: Sequence[str]
) -> Iterator[tuple[int, dict[str, str]] | UserError]:
    """Each row that is not blank, with its line number. The header is the first line that names `fields`."""
    top = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    above, separator, header = _find_header(path, top, fields)
    if twice := next((name for name in fields if header.count(name) > 1), None):
        raise UserError(f'{path}, line {above + 1}: two columns are named "{twice}"')
    width = max(place for place, name in enumerate(header, 1) if name)
    spaced = f"{separator} " in top[above]  # as people type tables
    reader = csv.reader(
        itertools.chain(top[above:], lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    number = above + 1
    try:
        for cells in reader:
            if any(map(is_damaged, cells)):
                yield UserError(f"{path}, line {number}: damaged or truncated, {NOT_TEXT}")
            elif not "".join(cells).strip() or _names(cells) == header:  # files joined by `cat` repeat it
                pass
            elif len(cells) < width or "".join(cells[len(header) :]).strip():
                yield UserError(
                    f"{path}, line {number}: {len(cells)} cells under a header of {width}; "
                    f"a cell that holds {separator!r} or a line break must be in double quotes"
                )
            else:
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: truncated, or a stray quote ({error}); "
            'put such a cell in double quotes, and write each " in it as ""'
        ) from None


def _find_header(path: PathLike, top: list[str], fields: Sequence[str]) -> tuple[int, str, list[str]]:
    """The lines above it, the separator and the names. Without `fields`, it is the first with two names."""
    first: list[str] = []
    for above, line in enumerate(top):
        splits = [(mark, _names(next(csv.reader([line], delimiter=mark), []))) for mark in SEPARATORS]
        separator, names = max(splits, key=lambda split: (set(fields) <= set(split[1]), len(split[1])))
        named = list(filter(None, names))
        if set(fields) <= set(named) and len(named) >= (len(fields) or 2):
            return above, separator if len(names) > 1 else _NO_SEPARATOR, names
        first = first if len(first) > 1 else named or first
    wanted = " and ".join(f'a "{name}" column' for name in fields) or "two columns or more"
    raise UserError(f"{path}: it needs a header with {wanted}, but starts with {', '.join(first):.100}")


def _names(cells: list[str]) -> list[str]:
    return [cell.strip('\ufeff" \t\u3000\xa0').lower() for cell in cells]
