"""The same ids as our `Tokenizer`, from SentencePiece and jieba alone."""

import importlib
import logging
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from ..errors import RunnerError

INSTALL = "pip install sentencepiece jieba==0.42.1"
SPACE_MARK = "▁"  # how SentencePiece writes a space
RELEASED_SPACE, RELEASED_NEWLINE = "▂", "▃"


class Tokenizer:
    def __init__(self, path: Path, segments_words: bool) -> None:
        self._model = _library("sentencepiece").SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(path.read_bytes())
        except RuntimeError:
            raise RunnerError(f"{path} is truncated; copy the export again") from None
        self.vocab_size: int = self._model.vocab_size()
        self._jieba = _library("jieba") if segments_words else None
        logging.getLogger("jieba").setLevel(logging.WARNING)

    def encode(self, text: str) -> list[int]:
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise RunnerError("the text is not valid Unicode: it holds a lone surrogate")
        if self._jieba:
            marks = str.maketrans(" \n", RELEASED_SPACE + RELEASED_NEWLINE)
            return self._model.encode(" ".join(word.translate(marks) for word in self._jieba.cut(text)))
        # SentencePiece would read its own mark as a space, so that one character is spelled in bytes.
        mark = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        first, *others = [text] if self._model.unk_id() in mark else text.split(SPACE_MARK)
        return self._model.encode(first) + [x for part in others for x in mark + self._model.encode(part)]

    def decode(self, ids: Sequence[int]) -> str:
        text = self._model.decode(list(ids)) if ids else ""
        if self._jieba:
            return text.replace(" ", "").replace(RELEASED_SPACE, " ").replace(RELEASED_NEWLINE, "\n")
        return text


def _library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        raise RunnerError(f"text needs {name} in MindSpore's environment: {INSTALL}") from None
