"""The commands, examples and links that a page of the manual holds."""

import re
import shlex
from typing import NamedTuple

from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = re.compile(r"(?:python main\.py|(?<![\w./-])pangu)(?= |$)")


class Command(NamedTuple):
    launcher: str  # what stands before the program, such as srun
    arguments: list[str]


class Shell(NamedTuple):
    line: str  # that does not start this program


class Python(NamedTuple):
    source: str


def steps_of(page):
    for language, block in re.findall(
        r"^```(sh|bash|python)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M
    ):
        if language == "python":
            yield Python(block)
            continue
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("#") or not line.strip():
                continue
            if not (program := PROGRAM.search(line)):
                yield Shell(line)
                continue
            launcher, rest = line[: program.start()], line[program.end() :].removesuffix(" &")
            if re.search("['\"]", launcher):  # the command is an argument of the launcher
                rest = rest.rstrip("'\"")
            yield Command(launcher.strip(), shlex.split(re.sub(r"\$\w+", "0", rest), comments=True))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
