"""Text to ids and back, for the released vocabulary and for ours."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from input_pipeline.io.errors import UserError
from input_pipeline.io.files import PathLike, as_path
from input_pipeline.readers.decoding import is_damaged

if TYPE_CHECKING:
    from input_pipeline.tokenizer.bulk_bpe import BulkBpe

FILE_NAME = "tokenizer.model"
_BULK_CHARACTERS = 100_000  # less text is not worth loading Numba for
_SPACE_MARK = "▁"  # how SentencePiece writes a space
_RELEASED_SPACE, _RELEASED_NEWLINE = "▂", "▃"


def parse_model(model_bytes: bytes) -> Any:
    return sentencepiece_model_pb2.ModelProto.FromString(model_bytes)  # type: ignore[attr-defined]


class Tokenizer:
    """A SentencePiece model. `is_released` says whether it is the authors' kind, which cuts words first."""

    def __init__(self, model_bytes: bytes) -> None:
        self.model_bytes = bytes(model_bytes)
        self.hash = hashlib.sha256(self.model_bytes).hexdigest()
        self._model = sentencepiece.SentencePieceProcessor()
        try:
            self._model.load_from_serialized_proto(self.model_bytes)
            # The settings come last, and a file that is cut between two tokens would load without them.
            is_whole = parse_model(self.model_bytes).HasField("normalizer_spec")
        except (RuntimeError, ValueError, OSError):
            is_whole = False
        if not is_whole:
            raise UserError("empty, truncated or not a SentencePiece model")
        self.vocab_size: int = self._model.vocab_size()
        self.is_released = None not in map(self._id_of, (_RELEASED_SPACE, _RELEASED_NEWLINE, "<eot>"))
        end_id = self._id_of("<eot>" if self.is_released else "<eod>", "</s>")
        if end_id is None:
            raise UserError("the vocabulary has no token to end a document with (<eod> or </s>)")
        self.end_id: int = end_id
        pad_id = self._id_of("<pad>")
        self.pad_id: int = end_id if pad_id is None else pad_id
        space_mark = [self._id_of(f"<0x{byte:02X}>") for byte in _SPACE_MARK.encode()]
        self._space_mark_ids = [token for token in space_mark if token is not None and not self.is_released]

    @classmethod
    def load(cls, path: PathLike) -> "Tokenizer":
        """From a model file, or from a folder that holds `tokenizer.model`."""
        file = as_path(path)
        file = file / FILE_NAME if file.is_dir() else file
        try:
            return cls(file.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{file}: no such tokenizer file") from None
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    def encode(self, text: str) -> list[int]:
        if is_damaged(text):
            raise UserError("the text is not valid Unicode: it holds a lone surrogate")
        return self._encode([text])[0].tolist()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """An int32 array a text. The work is done outside Python's lock, so threads can share it."""
        if self.is_released or sum(map(len, texts)) < _BULK_CHARACTERS or self._bulk is None:
            return self._encode(texts)
        encoded = zip(texts, self._bulk.encode(texts), strict=True)
        return [self._encode([text])[0] if ids is None else ids for text, ids in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = list(map(int, ids))
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            outside = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise UserError(f"id {outside} is outside the vocabulary of {self.vocab_size:,}")
        text = self._model.decode(tokens) if tokens else ""
        if self.is_released:
            return text.replace(" ", "").replace(_RELEASED_SPACE, " ").replace(_RELEASED_NEWLINE, "\n")
        return text

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return Tokenizer, (self.model_bytes,)

    def _encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self.is_released:
            from input_pipeline.tokenizer.segmenter import spaced_words  # it loads Numba

            texts = spaced_words(texts, _RELEASED_SPACE, _RELEASED_NEWLINE)
        encoded = self._model.encode(list(texts), return_type="numpy", num_threads=1)
        for nth, text in enumerate(texts):
            if self._space_mark_ids and _SPACE_MARK in text:
                # SentencePiece would read its own mark as a space, so that one character is spelled in bytes.
                parts = [(self._space_mark_ids, ids) for ids in self._encode(text.split(_SPACE_MARK))]
                encoded[nth] = np.concatenate([ids for pair in parts for ids in pair][1:], dtype=np.int32)
        return encoded

    @cached_property
    def _bulk(self) -> "BulkBpe | None":
        from input_pipeline.tokenizer.bulk_bpe import BulkBpe

        return BulkBpe.of(parse_model(self.model_bytes))

    def _id_of(self, *pieces: str) -> int | None:
        """The id of the first of `pieces` that the vocabulary has."""
        tokens = (self._model.piece_to_id(piece) for piece in pieces)
        return next((token for token in tokens if token != self._model.unk_id()), None)
