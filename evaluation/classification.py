"""A classifier's accuracy and macro-F1, beside TF-IDF with logistic regression."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from ..inference.classifier import Classifier
from ..preprocessing.labeled_examples import Example, get_text_key
from ..records.schema import ClassifierBaseline, ClassifierMetrics
from ..runtime.errors import UsageError
from ..runtime.formatting import format_name_list
from ..runtime.logging_utils import log_info
from .statistics import CONFIDENCE, RESAMPLES, compare_paired_scores

# The baseline chooses its regularization strength among these, on the validation examples.
BASELINE_STRENGTHS = (0.01, 0.1, 0.001)
MAX_BASELINE_EXAMPLES = 50_000
MAX_BASELINE_FEATURES = 200_000


class TfidfBaseline:
    """Logistic regression on the TF-IDF of character n-grams, which suit any script."""

    def __init__(self, training: list[Example], validation: list[Example]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.linear_model import LogisticRegression

        texts, labels = zip(*training[:: -(-len(training) // MAX_BASELINE_EXAMPLES)], strict=True)
        self.vectorizer = TfidfVectorizer(
            analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True, max_features=MAX_BASELINE_FEATURES
        )
        features = self.vectorizer.fit_transform(texts)
        models: list[Any] = [
            LogisticRegression(alpha=strength, class_weight="balanced", max_iter=1000).fit(features, labels)
            for strength in (BASELINE_STRENGTHS if validation else BASELINE_STRENGTHS[:1])
        ]
        self.model = models[0]
        if validation:
            features = self.vectorizer.transform([example.text for example in validation])
            self.model = max(models, key=lambda model: model.score(features, [example.label for example in validation]))

    def predict(self, texts: list[str]) -> list[str]:
        return self.model.predict(self.vectorizer.transform(texts)).tolist()


def fit_baseline(splits: dict[str, list[Example]]) -> TfidfBaseline | None:
    if find_spec("sklearn") is None:
        log_info("To compare with TF-IDF, install the `classify` extra: pip install scikit-learn")
        return None
    log_info("Fitting TF-IDF with logistic regression to compare with")
    return TfidfBaseline(splits["train"], splits["validation"])


def count_confusions(true_ids: np.ndarray, predicted_ids: np.ndarray, label_count: int) -> np.ndarray:
    return np.bincount(true_ids * label_count + predicted_ids, minlength=label_count**2).reshape(label_count, -1)


def compute_macro_f1(true_ids: np.ndarray, predicted_ids: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the mean F1 of the labels that occur or are predicted, as scikit-learn does."""
    label_count = int(max(true_ids.max(), predicted_ids.max())) + 1
    weights = np.ones(len(true_ids)) if weights is None else weights
    totals = np.bincount(true_ids, weights, label_count) + np.bincount(predicted_ids, weights, label_count)
    correct_counts = np.bincount(true_ids, weights * (true_ids == predicted_ids), label_count)
    return float((2 * correct_counts[totals > 0] / totals[totals > 0]).mean())


def compute_macro_f1_interval(confusions: np.ndarray) -> list[float]:
    """Return a bootstrap interval, by resampling the cells of the confusion matrix."""
    true_ids, predicted_ids = confusions.nonzero()
    counts = confusions[true_ids, predicted_ids]
    resamples = np.random.default_rng(0).multinomial(counts.sum(), counts / counts.sum(), RESAMPLES)
    tail = (1 - CONFIDENCE) / 2
    scores = [compute_macro_f1(true_ids, predicted_ids, weights) for weights in resamples]
    return np.quantile(scores, [tail, 1 - tail]).tolist()


def score_classifier(
    classifier: Classifier,
    examples: list[Example],
    training: list[Example] | None = None,
    baseline: TfidfBaseline | None = None,
) -> ClassifierMetrics:
    """Score `examples`. `training` holds the run's own, to measure how many of them were seen."""
    from scipy.stats import binomtest

    label_ids = {label: index for index, label in enumerate(classifier.labels)}
    if unknown := sorted({example.label for example in examples} - label_ids.keys()):
        raise UsageError(
            f"The data has labels that the classifier lacks: {format_name_list(unknown, 5)}. "
            f"Its labels are {format_name_list(classifier.labels, 20)}."
        )
    texts = [example.text for example in examples]
    true_ids = np.array([label_ids[example.label] for example in examples])
    logprobs = classifier.compute_logprobs(texts)
    predicted_ids = logprobs.argmax(1)
    confusions = count_confusions(true_ids, predicted_ids, len(label_ids))
    is_wrong = predicted_ids != true_ids
    interval = binomtest(int(confusions.trace()), len(examples)).proportion_ci(CONFIDENCE, "wilson")
    metrics = ClassifierMetrics(
        accuracy=float(1 - is_wrong.mean()),
        macro_f1=compute_macro_f1(true_ids, predicted_ids),
        accuracy_interval=[float(interval.low), float(interval.high)],
        macro_f1_interval=compute_macro_f1_interval(confusions),
        nats_per_example=float(-logprobs[np.arange(len(examples)), true_ids].mean()),
        examples=len(examples),
        labels=classifier.labels,
        confusion_matrix=confusions.tolist(),
    )
    if training is not None:
        training_keys = {get_text_key(example.text) for example in training}
        metrics.seen_share = sum(get_text_key(text) in training_keys for text in texts) / len(texts)
    if baseline:
        baseline_ids = np.array([label_ids[label] for label in baseline.predict(texts)])
        is_baseline_wrong = baseline_ids != true_ids
        verdict = compare_paired_scores(1.0 * is_wrong, 1.0 * is_baseline_wrong, np.ones(len(texts)))
        macro_f1 = compute_macro_f1(true_ids, baseline_ids)
        metrics.baseline = ClassifierBaseline(float(1 - is_baseline_wrong.mean()), macro_f1, verdict)
    return metrics
