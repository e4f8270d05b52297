"""A classifier's predictions and scores as text for a terminal."""

import json
from typing import TYPE_CHECKING, Any

from ..cards.markdown import CONTROL
from ..cards.tables import MAX_CONFUSION_LABELS

if TYPE_CHECKING:
    from ..inference.classifier import Prediction


def format_label(label: str) -> str:
    return CONTROL.sub("\ufffd", " ".join(label.split()))


def show_predictions(predictions: list["Prediction"], as_json: bool) -> None:
    if as_json:
        print(json.dumps([prediction._asdict() for prediction in predictions], indent=1, ensure_ascii=False))
        return
    for prediction in predictions:
        print(f"{format_label(prediction.label)}\t{prediction.score:.3f}")


def format_confusion_matrix(labels: list[str], matrix: list[list[int]]) -> list[str]:
    width = 2 + len(str(max(len(labels), *map(max, matrix))))
    lines = ["   Rows are true labels, and columns are predicted ones, in the same order."]
    for label, counts in zip(labels, matrix, strict=True):
        lines.append(f"   {''.join(f'{count:>{width}}' for count in counts)}  {format_label(label)}")
    return lines


def format_classifier_metrics(name: str, metrics: dict[str, Any], with_matrix: bool) -> str:
    accuracy = "accuracy {:.3f} ({:.3f} to {:.3f})".format(metrics["accuracy"], *metrics["accuracy_interval"])
    macro_f1 = "macro-F1 {:.3f} ({:.3f} to {:.3f})".format(metrics["macro_f1"], *metrics["macro_f1_interval"])
    lines = [f"{name}: {accuracy}, {macro_f1}, {metrics['examples']:,} examples"]
    if metrics.get("seen_share"):
        lines[0] += f", NOT HELD OUT: the model was trained on {metrics['seen_share']:.1%} of them"
    if baseline := metrics.get("baseline"):
        points = 100 * (metrics["accuracy"] - baseline["accuracy"])
        outcome = f"the model wins by {points:.1f} points" if points > 0 else f"TF-IDF WINS by {-points:.1f} points"
        caveat = "" if baseline["verdict"] in ("better", "worse") else ", which could be chance on so few examples"
        lines.append(
            f"   TF-IDF with logistic regression has accuracy {baseline['accuracy']:.3f} and macro-F1 "
            f"{baseline['macro_f1']:.3f}: {outcome + caveat if points else 'a tie'}."
        )
    if with_matrix and len(metrics["labels"]) <= MAX_CONFUSION_LABELS:
        lines += format_confusion_matrix(metrics["labels"], metrics["confusion_matrix"])
    return "\n".join(lines)
