"""Word lists, and finding their words in a text."""

import itertools
import re
from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, MatchKind

from input_pipeline.corpus.characters import simplified
from input_pipeline.io.errors import UserError
from input_pipeline.io.files import TABLE_SUFFIXES, format_suffix
from input_pipeline.readers.decoding import read_text
from input_pipeline.readers.documents import read_records

WORD_COLUMNS = ("word", "words", "keyword", "词", "词语", "关键词", "敏感词")
_HEADER_WITHIN_ROWS = 4  # further down, such a name is one of the words
_SEPARATORS = re.compile(
    r"[\ufeff\n\t,，、;；|]|(?<=[^ -~])\s|\s(?=[^ -~])"
)  # Latin phrases keep their spaces
_COMMENT = re.compile("^[\ufeff ]*#.*", re.MULTILINE)
_WHOLE_WORD = "(?<![a-z0-9]){}(?![a-z0-9])"


def split_words(text: str) -> frozenset[str]:
    """Words a line, or parted by commas, semicolons, bars or white space."""
    return frozenset(word.strip().strip('"').strip().lower() for word in _SEPARATORS.split(text)) - {""}


def read_words(path: str) -> frozenset[str]:
    """Lines that begin with # are comments. In a table with a column of words, only that column counts."""
    text = _COMMENT.sub("", read_text(path))
    if format_suffix(path) in TABLE_SUFFIXES:
        rows = filter(None, map(split_words, text.splitlines()))
        top = frozenset().union(*itertools.islice(rows, _HEADER_WITHIN_ROWS))
        if column := next((name for name in WORD_COLUMNS if name in top), None):
            text = "\n".join(record[column] for record in read_records(path, fields=(column,)))
    words = split_words(text)
    if not words:
        raise UserError(f"{path}: the word list is empty")
    return words


class WordFinder:
    """Ignores letter case, and whether list and text are in Simplified or Traditional characters."""

    def __init__(self, words: Iterable[str]) -> None:
        patterns = sorted({simplified(word.lower()) for word in words})
        self._automaton = AhoCorasick(patterns, matchkind=MatchKind.LeftmostLongest)

    def find(self, text: str) -> list[str]:
        """The different words found. One in Latin letters does not count inside a longer word."""
        text = simplified(text).lower()
        found = sorted(set(self._automaton.find_matches_as_strings(text)))
        return [w for w in found if not w.isascii() or re.search(_WHOLE_WORD.format(re.escape(w)), text)]
