"""The items of an input file: pages, WARC and WET records, EPUB chapters, and whatever `prepare` reads."""

import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from urllib.parse import unquote
from xml.etree import ElementTree

from etils import epath

from input_pipeline.corpus.drop import Drop
from input_pipeline.corpus.items import Chapter, Item, Page, looks_like_html, too_large
from input_pipeline.corpus.warc import read_warc
from input_pipeline.io.errors import EmptyInputError, StorageError, UserError
from input_pipeline.io.storage import open_file
from input_pipeline.readers.decoding import open_bytes
from input_pipeline.readers.documents import read_documents
from input_pipeline.readers.folders import DOCUMENT_SUFFIXES, find_files, format_suffix

PAGE_SUFFIXES = (".html", ".htm", ".shtml", ".xhtml")
ARCHIVE_SUFFIXES = (".warc", ".wet")
SUFFIXES = (*PAGE_SUFFIXES, *ARCHIVE_SUFFIXES, ".epub", *DOCUMENT_SUFFIXES)


def input_files(path: str) -> list[epath.Path]:
    """The file named, or a folder's readable files. Pages often lack a suffix, so others are looked into."""
    return find_files(path, SUFFIXES, format_of=_format)


def read_items(path: str, max_page_bytes: int) -> Iterator[Item]:
    """Never raises for what a file holds: damage becomes an item that is dropped."""
    suffix = _format(epath.Path(path))
    try:
        if suffix in PAGE_SUFFIXES:
            with open_bytes(path) as stream:
                data = stream.read(max_page_bytes + 1)
            yield Item(path, Page(data) if len(data) <= max_page_bytes else too_large(max_page_bytes))
        elif suffix in ARCHIVE_SUFFIXES:
            yield from read_warc(path, max_page_bytes)
        elif suffix == ".epub":
            yield from _epub(path, max_page_bytes)
        else:
            yield from _documents(path)
    except StorageError:
        raise
    except UserError as error:
        yield Item(path, Drop("unreadable", str(error)))
    except (FileNotFoundError, PermissionError) as error:
        yield Item(path, Drop("unreadable", f"{path}: {error.strerror}"))


def _format(path: epath.Path) -> str:
    if (suffix := format_suffix(path)) in SUFFIXES or suffix in (".js", ".css", ".svg"):
        return suffix
    try:
        with open_bytes(path) as stream:
            start = stream.read(2048)
    except StorageError:
        raise
    except UserError:
        return suffix
    return ".warc" if start.startswith(b"WARC/") else ".html" if looks_like_html(start) else suffix


def _documents(path: str) -> Iterator[Item]:
    faults: list[UserError] = []

    def dropped() -> Iterator[Item]:
        for fault in faults:
            yield Item(
                path, Drop("no_text" if isinstance(fault, EmptyInputError) else "unreadable", str(fault))
            )
        faults.clear()

    for document in read_documents(path, on_bad=faults.append):
        if faults:
            yield from dropped()
        yield Item(document.id, document.text)
    yield from dropped()


def _epub(path: str, max_page_bytes: int) -> Iterator[Item]:
    """The chapters, in reading order."""
    faults = (
        zipfile.BadZipFile,
        zlib.error,
        ElementTree.ParseError,
        OSError,
        EOFError,
        KeyError,
        RuntimeError,
    )
    try:
        with open_file(path) as file, zipfile.ZipFile(file) as book:

            def read(name: str) -> bytes:
                if book.getinfo(name).file_size > max_page_bytes:
                    raise too_large(max_page_bytes)
                return book.read(name)

            container = ElementTree.fromstring(read("META-INF/container.xml"))
            package_name = container.findall(".//{*}rootfile")[0].attrib["full-path"]
            package = ElementTree.fromstring(read(package_name))
            manifest = {item.get("id"): item.attrib for item in package.iterfind(".//{*}item")}
            for reference in package.iterfind(".//{*}itemref"):
                entry = manifest.get(reference.get("idref"), {})
                if "nav" in entry.get("properties", "").split():
                    continue
                name = posixpath.join(posixpath.dirname(package_name), unquote(entry.get("href", "")))
                name = posixpath.normpath(name)
                try:
                    yield Item(f"{path}:{name}", Chapter(read(name)))
                except Drop as drop:
                    yield Item(f"{path}:{name}", drop)
                except faults as error:
                    yield Item(f"{path}:{name}", Drop("unreadable", f"{path}: {error}"))
    except (*faults, IndexError, ValueError, Drop) as error:
        raise UserError(f"{path}: damaged, or not an EPUB ({error})") from None
