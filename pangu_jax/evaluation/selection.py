"""The tasks that a command line asks for, ours and the user's, with their data."""

import runpy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import PathLike
from pangu_jax.evaluation.catalog import ADDED_TASKS, PAPER_TASKS, TASKS
from pangu_jax.evaluation.run import Options
from pangu_jax.evaluation.splits import MissingTaskError, Split, load_split
from pangu_jax.evaluation.task import Task


def select(
    names: Sequence[str],
    data: PathLike | Sequence[PathLike],
    options: Options,
    task_files: Sequence[str] = (),
) -> tuple[list[tuple[Task, Split]], list[str]]:
    """Each task with its items, and the names of the paper's, under `all`, that have no data."""
    own = {task.name: task for file in task_files for task in read_task_file(file)}
    known = TASKS | own
    asked = [name if name in known else name.lower() for name in names]
    if unknown := [name for name in asked if name not in (*known, "all")]:
        raise UserError(f"there is no task {unknown[0]!r}; choose from all, {', '.join(known)}")
    wanted = [
        each for name in asked for each in (PAPER_TASKS | ADDED_TASKS | own if name == "all" else [name])
    ]
    found, missing = [], []
    for task in map(known.__getitem__, dict.fromkeys(wanted)):
        examples = options.shots_for(task) != 0
        try:
            split = load_split(
                task, data, split=options.split, limit=options.limit, seed=options.seed, examples=examples
            )
            found.append((task, split))
        except MissingTaskError:
            if task.name in asked:
                raise
            if task.name not in ADDED_TASKS:
                missing.append(task.name)
    if not found:
        raise UserError("--data has no task's folder; it is the folder that holds cmrc2018, ocnli and so on")
    return found, missing


def read_task_file(file: str) -> list[Task]:
    if not Path(file).is_file():
        raise UserError(f"{file}: no such file")
    tasks = runpy.run_path(file).get("tasks")
    if not isinstance(tasks, list | tuple) or not all(isinstance(task, Task) for task in tasks):
        raise UserError(f"{file} must set `tasks = [Task(...)]`; docs/evaluation.md has an example")
    if taken := [task.name for task in tasks if task.name in TASKS]:
        raise UserError(f"{file}: the name {taken[0]} is taken by a built-in task")
    return list(tasks)


@contextmanager
def user_code_errors(files: Sequence[str]) -> Iterator[None]:
    """Reports an exception in a user's task file by its line, without our traceback."""
    try:
        yield
    except SyntaxError as error:
        raise UserError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    except Exception as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
        if not theirs:
            raise
        raise UserError(f"{theirs[-1].filename}, line {theirs[-1].lineno}: {error}") from None
