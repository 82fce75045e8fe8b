"""How far an answer agrees with a gold one, from 0 to 1, by the rules of the data sets' own scorers."""

import re
from collections import Counter
from collections.abc import Callable
from difflib import SequenceMatcher
from functools import cache
from itertools import pairwise

# What CMRC2018's scorer drops. It keeps the ASCII comma, full stop and brackets, and the ellipsis.
_IGNORED = str.maketrans("", "", "-:_*^/\\~`+=" + "，。：？！“”；’《》·、「」（）－～『』")
_HAN_OR_OTHER = re.compile("([\u4e00-\u9fa5])|([^\u4e00-\u9fa5]+)")


def exact_match(prediction: str, gold: str) -> float:
    return float(_plain(prediction) == _plain(gold))


def span_f1(prediction: str, gold: str) -> float:
    """Over the longest run in common, counted in Chinese characters and in the words of other scripts."""
    predicted, wanted = _units(prediction), _units(gold)
    common = SequenceMatcher(None, predicted, wanted, autojunk=False).find_longest_match().size
    return _f1(common, len(predicted), len(wanted))


def rouge_1(prediction: str, gold: str) -> float:
    """The F-measure over characters, which is how DuReader's scorer and LCSTS's authors cut text."""
    predicted, wanted = (Counter(_characters(text)) for text in (prediction, gold))
    return _f1((predicted & wanted).total(), predicted.total(), wanted.total())


def rouge_2(prediction: str, gold: str) -> float:
    predicted, wanted = (Counter(pairwise(_characters(text))) for text in (prediction, gold))
    return _f1((predicted & wanted).total(), predicted.total(), wanted.total())


def rouge_l(prediction: str, gold: str) -> float:
    """Over the longest common subsequence of characters."""
    predicted, wanted = _characters(prediction), _characters(gold)
    longest = [0] * (len(wanted) + 1)  # in common with each start of `wanted`
    for character in predicted:
        above, longest = longest, [0]
        for n, other in enumerate(wanted):
            longest.append(above[n] + 1 if character == other else max(above[n + 1], longest[n]))
    return _f1(longest[-1], len(predicted), len(wanted))


def _characters(text: str) -> str:
    return "".join(text.split())


def _f1(common: int, predicted: int, wanted: int) -> float:
    return 2 * common / (predicted + wanted) if common else 0.0


def _plain(text: str) -> str:
    return text.lower().strip().translate(_IGNORED)


def _units(text: str) -> list[str]:
    runs = _HAN_OR_OTHER.findall(_plain(text))
    return [unit for han, other in runs for unit in ([han] if han else _word_tokenizer()(other))]


@cache
def _word_tokenizer() -> Callable[[str], list[str]]:
    """NLTK's `word_tokenize`, less the list of English abbreviations that it would have to download."""
    from nltk.tokenize import NLTKWordTokenizer, PunktSentenceTokenizer

    sentences, words = PunktSentenceTokenizer(), NLTKWordTokenizer()
    return lambda text: [word for sentence in sentences.tokenize(text) for word in words.tokenize(sentence)]
