"""`slmzoo classify`."""

from collections.abc import Sequence
from typing import overload

from ..inference.classifier import Prediction, load_classifier
from ..inference.loading import ModelName
from ..runtime.errors import UsageError


@overload
def classify(model: ModelName, texts: str, *, int8: bool = ..., trust_remote_code: bool = ...) -> Prediction: ...  # pyright: ignore[reportOverlappingOverload]


@overload
def classify(
    model: ModelName, texts: Sequence[str], *, int8: bool = ..., trust_remote_code: bool = ...
) -> list[Prediction]: ...


def classify(
    model: ModelName, texts: str | Sequence[str], *, int8: bool = False, trust_remote_code: bool = False
) -> Prediction | list[Prediction]:
    """Label texts with a sequence classifier. A text that exceeds the model's context is read up to there.

    Args:
        model: A directory, an ONNX export or a Hub id.
        texts: One text, or several.
        int8: Run an export's 8-bit graph.
        trust_remote_code: Allow a model that brings its own code.

    Returns:
        For each text, the `label`, its probability `score`, and every label's probability in `scores`.

    Raises:
        UsageError: If the model is not a sequence classifier, or a text is empty.
    """
    text_list = [texts] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in text_list):
        raise UsageError("texts must be a string or a list of strings")
    predictions = load_classifier(model, trust_remote_code, int8).classify(text_list)
    return predictions[0] if isinstance(texts, str) else predictions
