"""`slmzoo eval`: measures one model or several, and can add the result to a card."""

import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from ..cards.update import save_with_card
from ..evaluation.kneser_ney import KneserNeyModel
from ..evaluation.lm_eval_tasks import run_tasks
from ..evaluation.perplexity import PerDocumentScores, score_each_document
from ..evaluation.statistics import TOO_CLOSE, compare_paired_scores
from ..inference.capabilities import get_capabilities
from ..inference.loading import (
    ModelAndTokenizer,
    ModelName,
    check_depth,
    ensure_loaded,
    get_display_name,
    get_model_directory,
    is_classifier,
)
from ..inference.onnx.constants import is_export
from ..inference.training_data import load_training_sketch
from ..preprocessing.batching import take_characters
from ..preprocessing.dataset_builder import describe_source_reports
from ..preprocessing.file_discovery import find_entries
from ..preprocessing.reader import DatasetReader
from ..preprocessing.sources import DataArgument, Source, Texts, to_sources
from ..preprocessing.token_cache import TokenizedCorpus, find_corpus
from ..records.run_record import RECORD_FILE, read_record, to_json_dict
from ..records.schema import EvalMetrics, TaskResult
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from .evaluate_applications import evaluate_classifier, evaluate_keystrokes

Tasks = str | Sequence[str | os.PathLike[str]]
MAX_COMMON_CHARS = 1_000_000


def load_common_test_text(models: Sequence[ModelName | ModelAndTokenizer]) -> Source:
    """Return the test documents that all of the runs hold out, from the token cache."""
    splits = []
    for model in models:
        directory = get_model_directory(model[0]) if isinstance(model, tuple) else Path(model)
        data = read_record(directory).data if directory and (directory / RECORD_FILE).exists() else None
        if data is None:
            raise UsageError("Give text to score with `data`, or tasks with `tasks`. Only a run has held-out text.")
        if (corpus := find_corpus(data.fingerprint)) is None:
            raise UsageError(
                f"The held-out text of {directory} is not in the cache. Its training command, run again, puts it back "
                "without training; or give text with `data`."
            )
        splits.append(corpus.texts("test"))
    common = set(splits[0]).intersection(*splits)
    if not common:
        raise UsageError("These runs hold out no text in common. Give text that none of them has seen with `data`.")
    return Texts(take_characters(filter(common.__contains__, splits[0]), MAX_COMMON_CHARS), name="common held-out text")


def find_training_corpus(directory: Path | None, vocab_size: int) -> TokenizedCorpus | None:
    """Return the training tokens of the run in `directory`, or None if the token cache lacks them."""
    data = read_record(directory).data if directory and (directory / RECORD_FILE).exists() else None
    if data is None:
        return None
    corpus = find_corpus(data.fingerprint)
    if corpus is None or len(corpus.load_tokenizer()) != vocab_size:
        log_info("There is no 5-gram to compare with, since the cache lacks this run's training tokens.")
        return None
    return corpus


def format_score_label(sources: list[Source], limit: int | None, context: int | None) -> str:
    """Return a label that distinguishes this score from the run's own, and from others on the same file."""
    name = " + ".join(source.name for source in sources)
    options = [f"{key} {value}" for source in sources for key, value in source.options().items()]
    options += [f"{key} {value}" for key, value in {"first": limit, "window": context}.items() if value]
    return ", ".join([f"{name} (file)" if name in ("validation", "test") else name, *options])


def save_result(
    directory: Path, variant: list[str], scores: dict[str, EvalMetrics], tasks: dict[str, TaskResult]
) -> None:
    record = read_verified_record(directory)
    for name, score in scores.items():
        label = ", ".join([name, *variant])
        # Do not overwrite the score of a different text with the same name.
        has_label_collision = label in record.scores and record.scores[label].bytes != score.bytes
        record.scores[f"{label}, {score.bytes:,} bytes" if has_label_collision else label] = score
    record.tasks |= {", ".join([name, *variant]): result for name, result in tasks.items()}
    save_with_card(directory, record)


def evaluate_checkpoint(
    model: ModelName | ModelAndTokenizer,
    data: DataArgument | None = None,
    tasks: Tasks | None = None,
    limit: int | None = None,
    context: int | None = None,
    depth: int | None = None,
    int8: bool = False,
    save: bool = False,
    trust_remote_code: bool = False,
    keystrokes: bool = False,
) -> tuple[dict[str, Any], PerDocumentScores | None]:
    if limit is not None and limit < 1:
        raise UsageError("`limit` must be above 0")
    if not isinstance(model, tuple) and is_classifier(model):
        if tasks or context or depth or keystrokes:
            raise UsageError("`tasks`, `context`, `depth` and `keystrokes` are for language models, not classifiers")
        return evaluate_classifier(model, data, limit, int8, save, trust_remote_code), None
    if keystrokes and (depth or context):
        raise UsageError("`keystrokes` goes with neither `depth` nor `context`")
    sources = (
        to_sources(data) if data is not None else [] if tasks and not keystrokes else [load_common_test_text([model])]
    )
    if save:
        if isinstance(model, tuple):
            raise UsageError("Results can be saved only to a model's directory")
        if is_export(model):
            raise UsageError(
                "An ONNX export has no card to save to. Score the model that it came from, with `int8` if you like."
            )
        read_verified_record(Path(model))
    for source in sources:
        if source.rows is None and not (source.is_hub or source.is_web):
            find_entries(source)  # Reject an invalid path before loading the model.

    loaded_model, tokenizer = ensure_loaded(model, trust_remote_code, int8)
    check_depth(loaded_model, depth)
    precision = get_capabilities(loaded_model).onnx_precision
    variant_fields = {
        "depth": depth or (loaded_model.config.depth if precision else None),
        "int8": precision == "int8" or None,
    }
    result = {"model": get_display_name(loaded_model.name_or_path or "")} | {
        name: value for name, value in variant_fields.items() if value
    }
    if precision:
        result["onnx"] = precision
    scores: dict[str, EvalMetrics] = {}
    document_scores = None
    if sources:
        directory = get_model_directory(loaded_model)
        with DatasetReader(sources, get_capabilities(loaded_model).is_list) as reader:
            documents = islice(reader.documents(), limit)
            sketch = load_training_sketch(directory) if directory else None
            corpus = find_training_corpus(directory, len(tokenizer))
            ngram = corpus and KneserNeyModel(corpus.tokens, len(tokenizer), corpus.separator)
            document_scores = score_each_document(
                loaded_model, tokenizer, documents, depth=depth, context=context, sketch=sketch, ngram=ngram
            )
            score = replace(document_scores.score, **variant_fields)
            log_info(f"Scored text {describe_source_reports(reader.source_reports)}")
            if keystrokes:
                documents = islice(reader.documents(), limit)
                result["keystrokes"] = evaluate_keystrokes((loaded_model, tokenizer), documents, corpus, bool(limit))
        scores[format_score_label(sources, limit, context)] = score
        result |= {"data": " + ".join(source.name for source in sources)} | to_json_dict(score)
    task_results = run_tasks(loaded_model, tokenizer, tasks, limit, depth) if tasks else {}
    if task_results:
        result |= {"tasks": to_json_dict(task_results)}
    if save and not isinstance(model, tuple):
        variant = [
            label for label, applies in {f"depth {depth}": depth, "int8": variant_fields["int8"]}.items() if applies
        ]
        save_result(Path(model), variant, scores, task_results)
    return result, document_scores


def evaluate_model(
    model: ModelName | ModelAndTokenizer,
    data: DataArgument | None = None,
    *,
    tasks: Tasks | None = None,
    limit: int | None = None,
    context: int | None = None,
    depth: int | None = None,
    int8: bool = False,
    save: bool = False,
    trust_remote_code: bool = False,
    keystrokes: bool = False,
) -> dict[str, Any]:
    """Score any causal language model on text and on lm-evaluation-harness tasks, or a classifier on examples.

    Args:
        model: A directory, a Hub id, or the pair from `slmzoo.load`.
        data: The text to score. With neither this nor `tasks`, a run is scored on its test text.
        tasks: Task names, or paths of task files.
        limit: The maximum number of documents or examples.
        context: The window length. The default is the model's context.
        depth: The recursion depth of a looped or routed model.
        int8: Run the model's 8-bit graph in ONNX Runtime.
        save: Add the result to the directory's record and card.
        trust_remote_code: Allow a model that brings its own code.
        keystrokes: Also simulate typing the text with three word suggestions, beside a word n-gram.

    Returns:
        The metrics, as `slmzoo eval --json` prints them.

    Raises:
        UsageError: If the model or the data cannot be loaded.
    """
    return evaluate_checkpoint(model, data, tasks, limit, context, depth, int8, save, trust_remote_code, keystrokes)[0]


def compare(models: Sequence[ModelName], data: DataArgument | None = None, **options: Any) -> list[dict[str, Any]]:
    """Score several models on the same text.

    Args:
        models: Directories or Hub ids.
        data: The text to score. The default is the test text that the runs have in common.
        **options: Further arguments of `eval`.

    Returns:
        Each model's metrics, best first by bits per byte, which is comparable across tokenizers, or by accuracy.

    Raises:
        UsageError: If a model or the data cannot be loaded.
    """
    classifier_count = sum(map(is_classifier, models))
    if classifier_count and (classifier_count < len(models) or (data is None and len(models) > 1)):
        raise UsageError("Classifiers can be compared only with each other, on labeled examples that `data` names")
    sources = None if data is None else to_sources(data)
    if data is None and not classifier_count and not options.get("tasks"):
        sources = load_common_test_text(models)
    evaluations = []
    for model in models:
        result, document_scores = evaluate_checkpoint(model, sources, **options)
        evaluations.append((result | {"model": os.fspath(model)}, document_scores))
    # A contaminated score ranks last.
    evaluations.sort(
        key=lambda entry: (entry[0].get("seen", False), entry[0].get("bits_per_byte", -entry[0].get("accuracy", 0)))
    )
    for (previous_result, previous_scores), (result, current_scores) in pairwise(evaluations):
        if (
            previous_scores
            and current_scores
            and len(previous_scores.bits) == len(current_scores.bits)
            and compare_paired_scores(previous_scores.bits, current_scores.bits, previous_scores.sizes) == TOO_CLOSE
        ):
            result["too_close_to"] = previous_result["model"]
    return [result for result, _ in evaluations]
