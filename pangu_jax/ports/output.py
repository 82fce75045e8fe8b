"""An output folder that appears whole or not at all."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import exists, is_remote


def require_unused(out: epath.Path) -> None:
    if not is_remote(out) and Path(out).is_symlink() and not exists(out):
        raise UserError(f"{out} is a link that leads nowhere; choose a new folder, or remove it first")
    if exists(out) and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} already exists; choose a new folder, or remove it first")


@contextmanager
def whole_folder(out: epath.Path, manifest: str) -> Iterator[Path]:
    """A local folder to fill. An object store has no rename, so there the file `manifest` arrives last."""
    require_unused(out)
    parent = Path(tempfile.gettempdir()) if is_remote(out) else Path(os.path.realpath(out)).parent
    draft = parent / f".{out.name}.{uuid.uuid4().hex[:8]}.partial"
    draft.mkdir(parents=True)
    try:
        yield draft
        if is_remote(out):
            _upload(draft, out, manifest)
        else:
            draft.replace(Path(os.path.realpath(out)))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _upload(draft: Path, out: epath.Path, manifest: str) -> None:
    files = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
    try:
        for name in sorted(files, key=lambda name: name == manifest):
            with (draft / name).open("rb") as source, (out / name).open("wb") as target:
                shutil.copyfileobj(source, target, 1 << 24)
    except BaseException:
        out.rmtree(missing_ok=True)
        raise
