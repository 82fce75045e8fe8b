"""Readers of questions: CMRC2018, DRCD, DuReader, WebQA and C3."""

from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from input_pipeline.io.errors import UserError
from pangu_jax.evaluation.item import Item
from pangu_jax.evaluation.readers.records import (
    items_of,
    json_document,
    json_entries,
    json_lines,
    lines_of,
    unsegmented,
)

_PLACEHOLDERS = ("FAKE_ANSWER", "no_answer")  # CLUE's for a hidden answer, and WebQA's for none


def spans(path: epath.Path) -> Iterable[Item]:
    """SQuAD's layout, and CMRC2018's own."""

    def convert(entry: Any, _: str) -> Iterator[Item]:
        if "context_text" in entry:
            for qa in entry["qas"]:
                answers = qa.get("answers", [])  # a few are JSON numbers
                yield _reading(qa["query_id"], entry["context_text"], qa["query_text"], answers)
            return
        for paragraph in entry["paragraphs"]:
            for qa in paragraph["qas"]:
                answers = [answer["text"] for answer in qa.get("answers", [])]
                yield _reading(qa["id"], paragraph["context"], qa["question"], answers)

    return items_of(path, json_entries(path), convert)


@json_lines
def dureader(record: Any, name: str) -> Iterator[Item]:
    """The passage is the first document that an annotator used."""
    document = max(record["documents"], key=lambda each: bool(each.get("is_selected")), default=None)
    passage = "".join(document["paragraphs"]) if document else ""
    yield _reading(record.get("question_id", name), passage, record["question"], record.get("answers", []))


def webqa(path: epath.Path) -> Iterable[Item]:
    """Baidu's lines of tokens, or the one object of plain text that they are commonly repackaged as."""

    def tokenized(record: Any, name: str) -> Iterator[Item]:
        answers = (words for each in record["evidences"] for words in each.get("golden_answers", []))
        fields = {"question": unsegmented("".join(record["question_tokens"]))}
        yield Item(record.get("q_key", name), fields, _answers(map("".join, answers)))

    def repackaged(entry: tuple[str, Any], _: str) -> Iterator[Item]:
        name, record = entry
        answers = (text for each in record["evidences"].values() for text in each.get("answer", []))
        yield Item(name, {"question": record["question"].strip()}, _answers(answers))

    if '"question_tokens"' in next(lines_of(path), ""):
        return json_lines(tokenized)(path)
    if not isinstance(document := json_document(path), dict):
        raise UserError(f"{path}: neither of WebQA's layouts")
    return items_of(path, document.items(), repackaged)


def c3(path: epath.Path) -> Iterable[Item]:
    def convert(entry: Any, name: str) -> Iterator[Item]:
        passage = "".join(entry[0])
        for number, asked in enumerate(entry[1], 1):
            fields = {"passage": passage, "question": asked["question"]}
            answers = [asked["answer"]] if asked.get("answer") else []
            yield Item(f"{name}:{number}", fields, answers, asked["choice"], source=passage)

    return items_of(path, json_entries(path), convert)


def _reading(name: object, passage: str, question: str, answers: Iterable[object]) -> Item:
    fields = {"passage": passage.strip(), "question": question.strip()}
    return Item(str(name).strip(), fields, _answers(answers), source=fields["passage"])


def _answers(answers: Iterable[object]) -> list[str]:
    if isinstance(answers, str):
        raise ValueError("the answers must be a list")
    texts = (str(answer).strip() for answer in answers if answer is not None)
    return list(dict.fromkeys(text for text in texts if text and not text.startswith(_PLACEHOLDERS)))
