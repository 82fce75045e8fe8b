"""From a user's file to text: compression and encoding."""

import io
import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import chardet
from etils import epath
from isal import igzip, isal_zlib

from input_pipeline.io.errors import UserError

PathLike = str | os.PathLike[str]

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "gb18030", "big5hkscs")
_LOOK_ALIKES = ("euc_kr", "euc_jis_2004")  # valid as GB18030 too, where they would be nonsense
NOT_TEXT = "not text in UTF-8, GB18030, Big5 or UTF-16"
MAX_RECORD_CHARACTERS = 64_000_000
_MARKED = ("utf-8-sig", "utf-16")
_HEAD_BYTES = 1 << 18
_ASCII, _ENOUGH_BYTES = bytes(range(128)), 40  # beyond ASCII, to settle an encoding
# Read as UTF-8, UTF-16 is full of nulls, and 模式 in GB18030 is ģʽ.
_STRAY_CHARACTER = re.compile("\0|(?<![A-Za-z])[\u0100-\u036f\u0460-\u07ff](?![A-Za-z])")
_INFLATE_ERROR: Any = isal_zlib.error  # its stubs do not say that it is an exception
_GZIP_MAGIC, _ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"

logger = logging.getLogger(__name__)


@contextmanager
def open_text(path: PathLike) -> Iterator[io.TextIOWrapper]:
    """A plain, gzip or zstd file as text with `\\n` line ends.

    Damaged bytes come through as lone surrogates, so that the reader can name their line: see `is_damaged`.
    """
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, _encoding_of(stream.peek(), path), errors="surrogateescape")


def read_text(path: PathLike) -> str:
    """A file that is needed whole, such as a word list."""
    with open_text(path) as file:
        text = file.read(MAX_RECORD_CHARACTERS + 1)
    if len(text) > MAX_RECORD_CHARACTERS:
        raise UserError(f"{path}: such a file may hold {MAX_RECORD_CHARACTERS:,} characters")
    if is_damaged(text):
        raise UserError(f"{path}: damaged or truncated, {NOT_TEXT}")
    return text


def is_damaged(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


@contextmanager
def open_bytes(path: PathLike) -> Iterator[io.BufferedReader]:
    """A plain, gzip or zstd file. Faults met while it is read become a UserError that names it."""
    try:
        with epath.Path(path).open("rb") as file:
            stream = _buffered(file)
            if stream.peek().startswith(_GZIP_MAGIC):
                stream = _buffered(igzip.IGzipFile(fileobj=stream))
            elif stream.peek().startswith(_ZSTD_MAGIC):
                import pyarrow  # unlike the zstandard package, it notices a frame that was cut short

                stream = _buffered(pyarrow.CompressedInputStream(stream, "zstd"))
            yield stream
    except FileNotFoundError:
        raise UserError(f"{path}: no such file") from None
    except (OSError, EOFError, _INFLATE_ERROR, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or f"truncated or damaged ({error})"
        raise UserError(f"{path}: {cause}") from None


def _buffered(stream: Any) -> io.BufferedReader:
    return io.BufferedReader(stream, _HEAD_BYTES)


def _encoding_of(head: bytes, name: PathLike) -> str:
    found = chardet.detect(
        head, include_encodings=ENCODINGS + _LOOK_ALIKES, no_match_encoding="utf-8", compat_names=False
    )
    encoding = found["encoding"]
    if encoding is None:
        raise UserError(f"{name}: binary data, {NOT_TEXT}")
    if encoding not in _MARKED and len(head.translate(None, _ASCII)) < _ENOUGH_BYTES:
        _check_guess(head, encoding, name)
    return encoding


def _check_guess(head: bytes, encoding: str, name: PathLike) -> None:
    """A few characters are valid in several encodings. An odd reading is refused, and a likely one shown."""
    text = head.decode(encoding, "replace")
    if encoding != "utf-8":
        odd = not _is_everyday_chinese(text)
    elif "\0" in text or (
        max(text, default="") < "\u0800" and _is_everyday_chinese(head.decode("gbk", "replace"))
    ):
        odd = bool(_STRAY_CHARACTER.search(text))
    else:
        return
    sample = next((line for line in text.splitlines() if not line.isascii()), text)[:60]
    doubt = f"{name}: too little text to be sure of its encoding; as {encoding} it reads {sample!r}"
    if odd:
        raise UserError(f"{doubt}. Save it as UTF-8 with a byte-order mark")
    logger.warning("%s", doubt)


def _is_everyday_chinese(text: str) -> bool:
    """GB2312 and Big5 each keep a range for punctuation and their few thousand common characters."""
    wide = [character for character in text if not character.isascii()]
    common = sum(
        b"\xb0" <= character.encode("gb2312", "ignore") < b"\xd8"
        or b"\xa4" <= character.encode("big5", "ignore") < b"\xc6\xa1"
        or unicodedata.category(character).startswith("P")
        for character in wide
    )
    return common > 0.7 * len(wide)
