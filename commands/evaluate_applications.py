"""The parts of `slmzoo eval` for word suggestions and for classifiers."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..cards.update import save_with_card
from ..evaluation.classification import fit_baseline, score_classifier
from ..evaluation.keystrokes import (
    DEFAULT_WORDS,
    WordNgramSuggester,
    decode_training_documents,
    measure_keystrokes,
    select_passages,
)
from ..inference.classifier import load_classifier
from ..inference.loading import ModelAndTokenizer, ModelName, get_display_name
from ..inference.onnx.constants import is_export
from ..inference.suggestions import WordSuggester
from ..preprocessing.labeled_examples import find_cached_splits, read_examples
from ..preprocessing.sources import DataArgument, to_sources
from ..preprocessing.token_cache import TokenizedCorpus
from ..records.run_record import RECORD_FILE, read_record, to_json_dict
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info


def evaluate_keystrokes(
    model_and_tokenizer: ModelAndTokenizer, documents: Iterable[str], corpus: TokenizedCorpus | None, has_limit: bool
) -> dict[str, Any]:
    """Return the model's keystroke metrics, with a word n-gram's if the run's training text is in the cache."""
    passages = select_passages(documents, math.inf if has_limit else DEFAULT_WORDS)
    log_info(f"Typing {sum(map(len, passages)):,} characters with suggestions")
    result = to_json_dict(measure_keystrokes(WordSuggester(model_and_tokenizer).suggest, passages))
    if corpus is not None:
        baseline = WordNgramSuggester(decode_training_documents(corpus))
        result["baseline"] = to_json_dict(measure_keystrokes(baseline.suggest, passages))
    return result


def evaluate_classifier(
    model: ModelName, data: DataArgument | None, limit: int | None, int8: bool, save: bool, trust_remote_code: bool
) -> dict[str, Any]:
    directory = Path(model)
    if save and is_export(directory):
        raise UsageError("An ONNX export has no card to save to. Score the model that it came from.")
    record = read_verified_record(directory) if save else None
    run_data = read_record(directory).data if (directory / RECORD_FILE).is_file() else None
    splits = find_cached_splits(run_data.fingerprint) if run_data else None
    if data is not None:
        sources = to_sources(data)
        name = " + ".join(source.name for source in sources)
        examples = read_examples(sources, limit)
    elif splits and splits["test"]:
        name = "held-out examples"
        examples = splits["test"][:limit]
    else:
        raise UsageError("This classifier's test examples are not in the cache, so give labeled examples with `data`")
    classifier = load_classifier(model, trust_remote_code, int8)
    if splits is None:
        log_info("There is no TF-IDF baseline to compare with, since the cache lacks this model's training examples.")
        metrics = score_classifier(classifier, examples, None, None)
    else:
        metrics = score_classifier(classifier, examples, splits["train"], fit_baseline(splits))
    if record:
        label = f"{name} (file)" if name in ("validation", "test") else name
        record.classification = (record.classification or {}) | {f"{label}, first {limit}" if limit else label: metrics}
        save_with_card(directory, record)
    return {"model": get_display_name(model), "data": name} | to_json_dict(metrics)
