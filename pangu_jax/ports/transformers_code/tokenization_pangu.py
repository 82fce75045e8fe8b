"""PanGu-α's tokenizers: the released one, which cuts words with jieba first, and lossless SentencePiece."""

import importlib
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import sentencepiece
from transformers import PreTrainedTokenizer

FILE_NAME = "tokenizer.model"
SPACE_MARK = "▁"  # how SentencePiece writes a space
RELEASED_SPACE, RELEASED_NEWLINE = "▂", "▃"


class PanguAlphaTokenizer(PreTrainedTokenizer):
    """It adds no token to a text, unless `add_eos_token` is set."""

    vocab_files_names = {"vocab_file": FILE_NAME}  # noqa: RUF012
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    def __init__(self, vocab_file: str, cuts_words: bool, end_id: int, pad_id: int, **settings: Any) -> None:
        self.pieces = sentencepiece.SentencePieceProcessor(model_proto=Path(vocab_file).read_bytes())
        self.cuts_words = cuts_words
        defaults = {
            "eos_token": self.pieces.id_to_piece(end_id),
            "pad_token": self.pieces.id_to_piece(pad_id),
            "padding_side": "left",
            "special_tokens_pattern": "none",
        }
        super().__init__(cuts_words=cuts_words, end_id=end_id, pad_id=pad_id, **defaults | settings)
        self.add_eos_token = settings.get("add_eos_token", self.add_eos_token)

    @property
    def add_eos_token(self) -> bool:
        return self.special_tokens_pattern == "eos"

    @add_eos_token.setter
    def add_eos_token(self, value: bool) -> None:
        self.special_tokens_pattern = self.init_kwargs["special_tokens_pattern"] = "eos" if value else "none"

    @property
    def vocab_size(self) -> int:
        return self.pieces.vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.pieces.id_to_piece(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return self.pieces.id_to_piece(self._ids(text))

    def _ids(self, text: str) -> list[int]:
        if self.cuts_words:
            marks = str.maketrans(" \n", RELEASED_SPACE + RELEASED_NEWLINE)
            return self.pieces.encode(" ".join(word.translate(marks) for word in _segmenter().cut(text)))
        # SentencePiece would read its own mark as a space, so that one character is spelled in bytes.
        mark = [self.pieces.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        if self.pieces.unk_id() in mark:
            return self.pieces.encode(text)
        return [i for part in text.split(SPACE_MARK) for i in mark + self.pieces.encode(part)][len(mark) :]

    def _convert_token_to_id(self, token: str) -> int:
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.pieces.id_to_piece(index)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        # SentencePiece would decode the end token to nothing, and a token that the user added to " ⁇ ".
        runs = groupby(tokens, self.added_tokens_encoder.__contains__)
        return "".join("".join(run) if is_added else self._text(list(run)) for is_added, run in runs)

    def _text(self, tokens: list[str]) -> str:
        text = self.pieces.decode(self.pieces.piece_to_id(tokens))
        if self.cuts_words:
            return text.replace(" ", "").replace(RELEASED_SPACE, " ").replace(RELEASED_NEWLINE, "\n")
        return text

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / (f"{filename_prefix}-{FILE_NAME}" if filename_prefix else FILE_NAME)
        path.write_bytes(self.pieces.serialized_model_proto())
        return (str(path),)


@cache
def _segmenter() -> Any:
    """Our own, since `jieba.add_word` changes the shared one, and not from jieba's cache in /tmp."""
    # An import statement would make Transformers demand jieba for every vocabulary.
    segmenter = importlib.import_module("jieba").Tokenizer()
    segmenter.FREQ, segmenter.total = segmenter.gen_pfdict(segmenter.get_dict_file())
    segmenter.initialized = True
    return segmenter
