"""Keystroke savings: a simulated typist who takes the right suggestion as soon as it is shown."""

import statistics
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, pairwise

import numpy as np
import regex

from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.words import WORD, split_final_word
from ..records.schema import KeystrokeMetrics
from ..runtime.errors import UsageError
from ..runtime.logging_utils import track_progress
from .kneser_ney import MAX_COUNTED_TOKENS, KneserNeyModel
from .statistics import compute_bootstrap_interval

SUGGESTION_COUNT = 3
# The words that are typed of each document, and by default of all together.
DOCUMENT_WORDS = 250
DEFAULT_WORDS = 3000
WORD_OR_SYMBOL = regex.compile(rf"{WORD.pattern}|\S")
Suggest = Callable[[str], list[str]]


class WordNgramSuggester:
    """The baseline: a Kneser-Ney 5-gram over the words and punctuation of a run's training text."""

    def __init__(self, documents: Iterable[str]) -> None:
        # Id 0 separates documents, and id 1 stands for an unknown word.
        self.ids = {"": 0, " ": 1}
        stream = [
            self.ids.setdefault(token, len(self.ids))
            for document in documents
            for token in ("", *WORD_OR_SYMBOL.findall(document))
        ]
        self.model = KneserNeyModel(np.array(stream), len(self.ids), 0)
        self.words = sorted(filter(WORD.fullmatch, self.ids))
        self.word_ids = np.array([self.ids[word] for word in self.words], int)
        self.context: str | None = None

    def suggest(self, text: str) -> list[str]:
        context, typed = split_final_word(text)
        if context != self.context:
            context_ids = [0, *(self.ids.get(token, 1) for token in WORD_OR_SYMBOL.findall(context))]
            self.probabilities = self.model.predict(context_ids)[self.word_ids]
            self.context = context
        start = bisect_left(self.words, typed)
        end = bisect_left(self.words, typed + "\U0010ffff")
        best_indices = np.argsort(-self.probabilities[start:end], kind="stable")[:SUGGESTION_COUNT]
        return [self.words[start + index] for index in best_indices]


def decode_training_documents(corpus: TokenizedCorpus) -> Iterator[str]:
    backend = corpus.load_tokenizer().backend_tokenizer
    for start, end in pairwise(corpus.bounds[corpus.bounds <= MAX_COUNTED_TOKENS]):
        yield backend.decode(corpus.tokens[start:end].tolist())


def select_passages(documents: Iterable[str], max_words: float) -> list[str]:
    """Return the first DOCUMENT_WORDS words of each document, until there are `max_words`."""
    passages = []
    word_count = 0
    for document in documents:
        if matches := list(islice(WORD.finditer(document), DOCUMENT_WORDS)):
            passages.append(document[: matches[-1].end()])
            word_count += len(matches)
        if word_count >= max_words:
            break
    if not passages:
        raise UsageError("The text has no words to type")
    return passages


def type_word(suggest: Suggest, passage: str, start: int, end: int) -> tuple[int, bool]:
    """Return the keystrokes saved on `passage[start:end]`, and whether it was suggested before its first letter."""
    for position in range(start, end):
        if passage[start:end] in suggest(passage[:position]):
            # Choosing a suggestion takes one keystroke, and also types the space after the word.
            return end - position - 1 + passage.startswith(" ", end), position == start
    return 0, False


def measure_keystrokes(suggest: Suggest, passages: list[str]) -> KeystrokeMetrics:
    """Type `passages`. A keystroke is one code point."""
    durations = []

    def time_suggestion(text: str) -> list[str]:
        start_time = time.perf_counter()
        words = suggest(text)
        durations.append(time.perf_counter() - start_time)
        return words

    saved_counts = np.zeros(len(passages))
    predictions = []
    with track_progress("Typing", "words") as report:
        for index, passage in enumerate(passages):
            for match in WORD.finditer(passage):
                saved_count, is_predicted = type_word(time_suggestion, passage, *match.span())
                saved_counts[index] += saved_count
                predictions.append(is_predicted)
                report(len(predictions))
    lengths = np.array([len(passage) for passage in passages])
    return KeystrokeMetrics(
        savings=float(saved_counts.sum() / lengths.sum()),
        top3_accuracy=statistics.fmean(predictions),
        words=len(predictions),
        median_milliseconds=1000 * statistics.median(durations),
        interval=compute_bootstrap_interval(saved_counts, lengths),
    )
