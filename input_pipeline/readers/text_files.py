"""The files of raw text behind a path or a `tfds://` name."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from etils import epath
from isal import isal_zlib

from input_pipeline.io.errors import EmptyInputError, UserError
from input_pipeline.io.files import identity, is_remote
from input_pipeline.io.storage import size_and_stamp
from input_pipeline.readers import tfds
from input_pipeline.readers.documents import Document, OnBad, read_documents
from input_pipeline.readers.folders import find_files

_WARNINGS_PER_FILE = 3

logger = logging.getLogger(__name__)


class TextFile(NamedTuple):
    path: epath.Path
    size: int
    stamp: str
    read: Callable[[epath.Path, OnBad], Iterator[Document]]

    @property
    def version(self) -> tuple[str, int, str, int]:
        """Quick to get. It changes whenever the content does, and also when the file is only copied.

        Size and modification time do not suffice, since tar and Docker give many files the same time.
        """
        changed = 0 if is_remote(self.path) else Path(self.path).stat().st_ctime_ns
        return identity(self.path), self.size, self.stamp, changed

    def checksum(self) -> tuple[str, int, str]:
        """The same for every copy of the file. It reads a local file; a store has tagged the content."""
        if is_remote(self.path):
            return self.path.name, self.size, self.stamp
        crc = 0
        with self.path.open("rb") as file:
            while block := file.read(1 << 20):
                crc = isal_zlib.crc32(block, crc)
        return self.path.name, self.size, f"{crc:08x}"

    def texts(self, skip_bad: bool = False, quiet: bool = False) -> Iterator[str]:
        """Passes over what is empty, and with `skip_bad` over what is damaged, with a warning."""
        skipped = 0

        def on_bad(error: UserError) -> None:
            nonlocal skipped
            if not (skip_bad or isinstance(error, EmptyInputError)):
                raise error
            skipped += 1
            if skipped <= _WARNINGS_PER_FILE and not quiet:
                logger.warning("passing over %s", error)

        yield from (document.text for document in self.read(self.path, on_bad))
        if skipped > _WARNINGS_PER_FILE and not quiet:
            logger.warning("%s: passed over %d records in all", self.path, skipped)


def find_text_files(inputs: Sequence[str]) -> list[TextFile]:
    names = [name for name in inputs if name.startswith(tfds.PREFIX)]
    paths = find_files([name for name in inputs if name not in names])
    if pipe := next((path for path in paths if not is_remote(path) and not Path(path).is_file()), None):
        raise UserError(
            f"{pipe}: not a regular file. Text is read more than once, so save it to a file first"
        )
    files = [TextFile(path, *size_and_stamp(path), read_documents) for path in paths]
    for name in names:
        shards, read = tfds.open_text_data_set(name)
        files += [TextFile(path, *size_and_stamp(path), read) for path in shards]
    return files


def no_text_error(files: Sequence[TextFile]) -> UserError:
    others = f" and {len(files) - 1} more files" if len(files) > 1 else ""
    return UserError(f"{files[0].path}{others}: empty; there is no text to prepare")
