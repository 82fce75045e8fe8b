"""WARC and WET files."""

from collections.abc import Iterator
from typing import Any

from fastwarc.warc import ArchiveIterator, WarcRecord, WarcRecordType

from input_pipeline.corpus.characters import decode_page
from input_pipeline.corpus.drop import Drop
from input_pipeline.corpus.items import Item, Page, looks_like_html, too_large
from input_pipeline.io.errors import UserError
from input_pipeline.io.storage import open_file

_GZIP_MEMBER = b"\x1f\x8b\x08"
_WITHOUT_TEXT = ("warcinfo", "request", "metadata", "revisit")


def read_warc(path: str, max_page_bytes: int) -> Iterator[Item]:
    """A damaged stretch becomes one unreadable item, and reading goes on at the next record."""
    with open_file(path) as file:
        if not (opening := file.read(3)):
            raise UserError(f"{path}: the file is empty")
        marker = _GZIP_MEMBER if opening == _GZIP_MEMBER else b"WARC/1."
        position: int | None = 0
        in_damage = False
        while position is not None:
            file.seek(position)
            try:
                for record in ArchiveIterator(file, parse_http=False):
                    position = max(position, record.stream_pos)
                    if record.headers.get("WARC-Type") not in _WITHOUT_TEXT:
                        yield _item(record, f"{path}:{position}", max_page_bytes)
                    in_damage = False
                return
            except (OSError, ValueError) as error:
                if not in_damage:
                    yield Item(path, Drop("unreadable", f"{path}, after byte {position}: {error}"))
                in_damage = True
                position = _find(file, marker, position + 1)


def _find(file: Any, marker: bytes, position: int) -> int | None:
    while True:
        file.seek(position)
        chunk = file.read(1 << 18)
        if marker in chunk:
            return position + chunk.index(marker)
        if len(chunk) <= len(marker):
            return None
        position += len(chunk) - len(marker)


def _item(record: WarcRecord, place: str, max_page_bytes: int) -> Item:
    name, url = record.record_id or place, record.headers.get("WARC-Target-URI")
    try:
        return Item(name, _payload(record, max_page_bytes), url)
    except Drop as drop:
        return Item(name, drop, url)


def _payload(record: WarcRecord, max_page_bytes: int) -> str | Page:
    if not (record.headers.get("Content-Length") or "").isdigit():
        raise ValueError("the record has no length")
    if record.content_length > max_page_bytes:
        raise too_large(max_page_bytes)
    expected = record.content_length
    block = record.reader.read()
    if len(block) < expected:
        raise ValueError("the record is cut short")
    media_type = record.headers.get("Content-Type")
    if record.is_http:
        record.set_bytes_content(block)
        try:
            record.parse_http(auto_decode="all", quirks_mode=True)
            media_type, block = record.http_content_type, record.reader.read(max_page_bytes + 1)
        except (OSError, ValueError) as error:
            raise Drop("unreadable", f"the HTTP response is damaged ({error})") from None
        if (status := record.http_headers.status_code) != 200:
            raise Drop("not_a_page", f"HTTP status {status}")
        if len(block) > max_page_bytes:
            raise too_large(max_page_bytes)
    media_type = (media_type or "").lower()
    if record.record_type == WarcRecordType.conversion or media_type.startswith("text/plain"):
        return decode_page(block)
    if "html" in media_type or looks_like_html(block):
        return Page(block)
    raise Drop("not_a_page", media_type)
