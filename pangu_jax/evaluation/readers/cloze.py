"""Readers of text with blanks: PD&CFT, CMRC2017, WPLC, CHID and CMRC2019.

Each blank is an item, with the text `before` and `after` it. Other blanks are closed up, and never filled.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from etils import epath

from input_pipeline.io.errors import UserError
from input_pipeline.io.grouping import split_before
from pangu_jax.evaluation.item import Item
from pangu_jax.evaluation.readers.records import (
    indexed_label,
    items_of,
    json_document,
    json_entries,
    json_lines,
    lines_of,
    unsegmented,
)

_WORD, _MASK = re.compile("XXXXX"), re.compile("(?:<mask>)+")
_IDIOM, _SENTENCE = re.compile(r"#idiom\d*#"), re.compile(r"\[BLANK\d+\]")
Columns = list[str]  # of a line such as `3 ||| 猫 有 XXXXX ||| 胡须`


def pd_cft(path: epath.Path) -> Iterable[Item]:
    def convert(story: list[Columns], name: str) -> Iterator[Item]:
        *_, (_, _, *answer) = story
        part = path.name.lower().partition(".")[0]
        yield _missing_word(name, story, [word for word in answer if word], part)

    return items_of(path, _stories(path), convert)


def cmrc2017(path: epath.Path) -> Iterable[Item]:
    """The cloze track, and the track of users' questions. Answers are in a file beside this one."""
    key = path.with_name(re.sub("doc_query", "answer", path.name, flags=re.IGNORECASE))
    lines = map(_columns, lines_of(key)) if key != path and key.exists() else ()
    answers = {name: [word for word in words if word] for name, *words in lines}

    def convert(story: list[Columns], _: str) -> Iterator[Item]:
        name, query = story[-1]
        if not name.startswith("<qid"):
            raise ValueError("the story does not end with a query")
        if _WORD.search(query):
            yield _missing_word(name, story, answers.get(name, []))
        else:
            passage = "".join(line[1] for line in story[:-1])
            yield Item(name, {"passage": passage, "question": query}, answers.get(name, []), source=passage)

    return items_of(path, _stories(path), convert)


@json_lines
def wplc(record: Any, name: str) -> Iterator[Item]:
    fields, *others = _blanks(_MASK, record["masked_text"])
    if others:
        raise ValueError("<mask> stands in more than one place")
    yield Item(name, fields, [record["correct_word"]] if record.get("correct_word") else [])


def chid(path: epath.Path) -> Iterable[Item]:
    """CLUE's layout, with the answers in a file beside this one; FewCLUE's; and the original one."""

    @cache
    def answer_key() -> Any:
        key = path.with_name(path.name.replace(".json", "_answer.json"))
        return json_document(key) if key != path and key.exists() else {}

    def convert(record: Any, name: str) -> Iterator[Item]:
        content, idioms = record["content"], record["candidates"]
        if isinstance(content, list):
            for text in content:
                for blank, fields in zip(_IDIOM.findall(text), _blanks(_IDIOM, text), strict=True):
                    yield Item(blank, fields, indexed_label(answer_key().get(blank), idioms), idioms, text)
        elif isinstance(idioms[0], list):
            for n, fields in enumerate(_blanks(_IDIOM, content)):
                yield Item(
                    f"{name}:{n + 1}", fields, record.get("groundtruth", [])[n:][:1], idioms[n], content
                )
        else:
            (fields,) = _blanks(_IDIOM, content)
            yield Item(name, fields, indexed_label(record.get("answer"), idioms), idioms, content)

    return json_lines(convert)(path)


def cmrc2019(path: epath.Path) -> Iterable[Item]:
    def convert(entry: Any, _: str) -> Iterator[Item]:
        text, choices = entry["context"], entry["choices"]
        blanks = _blanks(_SENTENCE, text)
        labels = entry.get("answers") or [None] * len(blanks)
        if len(labels) != len(blanks):
            raise ValueError(f"{len(blanks)} blanks have {len(labels)} answers")
        for number, (fields, label) in enumerate(zip(blanks, labels, strict=True), 1):
            name, answers = f"{entry['context_id']}:{number}", indexed_label(label, choices)
            yield Item(name, fields, answers, choices, text, passage_blanks=len(blanks))

    return items_of(path, json_entries(path), convert)


def _blanks(blank: re.Pattern[str], text: str) -> list[dict[str, str]]:
    pieces = blank.split(text)
    if len(pieces) < 2:
        raise ValueError(f"the text has no blank such as {blank.pattern}")
    return [{"before": "".join(pieces[:n]), "after": "".join(pieces[n:])} for n in range(1, len(pieces))]


def _missing_word(name: str, story: list[Columns], answers: list[str], part: str = "") -> Item:
    """The last line repeats the sentence with the blank or, where the story has no blank, goes on from it."""
    *sentences, query = (line[1] for line in story)
    text = "".join(sentences)
    fields = _blanks(_WORD, text if _WORD.search(text) else text + query)[0]
    return Item(
        name, fields, answers, source="".join([fields["before"], *answers, fields["after"]]), part=part
    )


def _stories(path: epath.Path) -> Iterator[list[Columns]]:
    """Each begins at a line numbered 1."""

    def checked(line: str) -> Columns:
        if len(columns := _columns(line)) < 2:
            raise UserError(f"{path}: a line has no ||| in it: {line:.40}")
        return columns

    return split_before(map(checked, lines_of(path)), lambda columns: columns[0] == "1")


def _columns(line: str) -> Columns:
    return unsegmented(line).split("|||")
