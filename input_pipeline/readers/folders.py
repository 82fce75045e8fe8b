"""Finding the files that a user's paths stand for."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import PathLike, as_path, exists, identity
from input_pipeline.io.output import JOURNAL

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
DOCUMENT_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet")
PREPARE_JOB = "prepare-job.json"  # marks a folder as written by `prepare`
# A folder that holds all the names of an entry was written by this program, and is never read as text.
_OUR_OUTPUTS = (
    ({PREPARE_JOB}, "prepared data (to train on it, name it as a source)"),
    ({".pangu-run"}, "a run folder"),
    ({"run.json", "checkpoints"}, "a run folder"),
    ({"run.json", "metrics.jsonl"}, "a run folder"),
    ({"model.json", "weights-00000.safetensors"}, "a model folder"),
    ({"evaluation.json", "results.json"}, "an evaluation's folder"),
    ({"config.json", "modeling_pangu.py"}, "a Hugging Face export"),
    ({"latest_checkpointed_iteration.txt"}, "a Megatron checkpoint"),
    ({"run_plan.json", "runner"}, "an Ascend export"),
    ({JOURNAL}, "an unfinished output"),
)
_CORPUS_ENTRIES = {"kept", "dropped", "report.json", "report.html"}
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd")

_FormatOf = Callable[[epath.Path], str]

logger = logging.getLogger(__name__)


def format_suffix(path: PathLike) -> str:
    """`.jsonl` for `News.JSONL.gz`."""
    name = epath.Path(str(path).lower())
    return (name.with_suffix("") if name.suffix in _COMPRESSED_SUFFIXES else name).suffix


def find_files(
    paths: PathLike | Iterable[PathLike],
    suffixes: Sequence[str] | None = DOCUMENT_SUFFIXES,
    format_of: _FormatOf = format_suffix,
) -> list[epath.Path]:
    """The files named, and in sorted order those with one of `suffixes` in the folders named, each once.

    Letter case and a further `.gz` or `.zst` do not matter, and `None` takes every file.
    """
    several = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    found: dict[str, epath.Path] = {}
    for path in map(as_path, several):
        if not exists(path):
            raise UserError(f"{path}: no such file or folder")
        for file in _files_in_folder(path, suffixes, format_of) if path.is_dir() else [path]:
            found.setdefault(identity(file), file)
    return list(found.values())


def _files_in_folder(
    folder: epath.Path, suffixes: Sequence[str] | None, format_of: _FormatOf
) -> list[epath.Path]:
    for kept in (folder, folder.parent):
        if kept.name == "kept" and (kept.parent / ".unfinished").exists():
            raise _unfinished(kept.parent)
    files: list[epath.Path] = []
    others: list[epath.Path] = []
    outputs: list[str] = []
    for file in _walk(folder, frozenset(), outputs):
        wanted = suffixes is None or format_of(file) in suffixes
        (files if wanted or file.name.lower().endswith(tuple(suffixes or ())) else others).append(file)
    if not files:
        ours = f"; {outputs[0]}" if outputs else ""
        raise UserError(f"{folder}: the folder holds no {', '.join(suffixes or ['readable'])} file{ours}")
    if outputs:
        logger.warning("%s: passing over %d outputs of this program; %s", folder, len(outputs), outputs[0])
    if others:
        logger.warning("%s: passing over %d files of other kinds, such as %s", folder, len(others), others[0])
    return files


def _walk(folder: epath.Path, ancestors: frozenset[str], outputs: list[str]) -> Iterator[epath.Path]:
    """The files below `folder`. What is left out as our own is described in `outputs`."""
    if (here := identity(folder)) in ancestors:  # a link back up
        return
    children = {child.name: child for child in folder.iterdir()}
    if {"kept", "report.json"} <= children.keys():
        if extra := sorted(name for name in children.keys() - _CORPUS_ENTRIES if name[0] != "."):
            logger.warning("%s is a corpus, so only kept/ is read, and not %s", folder, ", ".join(extra[:3]))
        children = {"kept": children["kept"]}
    elif ".unfinished" in children or {"kept", "dropped"} <= children.keys():
        raise _unfinished(folder)
    elif kind := next((kind for names, kind in _OUR_OUTPUTS if names <= children.keys()), None):
        outputs.append(f"{folder} is {kind}")
        return
    for name in sorted(children):
        if name.startswith(".") or name == "__MACOSX":
            continue
        if children[name].is_dir():
            yield from _walk(children[name], ancestors | {here}, outputs)
        else:
            yield children[name]


def _unfinished(corpus: epath.Path) -> UserError:
    return UserError(f"{corpus} is an unfinished corpus; run the corpus command again to finish it")
