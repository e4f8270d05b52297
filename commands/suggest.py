"""`slmzoo suggest`."""

import os
from pathlib import Path

from ..inference.loading import ModelAndTokenizer, ModelName, ensure_loaded
from ..inference.suggestions import WordSuggester

# The suggester of the latest call, by its model's identity, so that the next keystroke finds its cache.
latest_suggester: dict[object, WordSuggester] = {}


def identify_model(model: ModelName | ModelAndTokenizer) -> object:
    """Return a value that changes when the model's files or weights do."""
    if isinstance(model, tuple):
        # The suggester keeps both objects alive, so their ids cannot be reused.
        return (*map(id, model), *((weight.data_ptr(), weight._version) for weight in model[0].parameters()))
    files = [*Path(model).glob("*.*"), *Path(model).glob("onnx/*")]
    return (os.path.abspath(model), *((path.name, path.stat().st_mtime_ns) for path in files))


def suggest(
    model: ModelName | ModelAndTokenizer,
    text: str = "",
    n: int = 3,
    *,
    int8: bool = False,
    trust_remote_code: bool = False,
) -> list[str]:
    """Suggest whole words, as a keyboard does. The latest model and its cache are kept for the next call.

    Args:
        model: A directory, an ONNX export, a Hub id, or the pair from `slmzoo.load`.
        text: What has been typed. If it ends inside a word, the suggestions complete that word.
        n: The number of suggestions, up to 20.
        int8: Run the model's 8-bit graph in ONNX Runtime.
        trust_remote_code: Allow a model that brings its own code.

    Returns:
        Up to `n` words, the likeliest first. A completion includes the letters that have been typed.

    Raises:
        UsageError: If the model cannot be loaded, or `n` is out of range.
    """
    key = (identify_model(model), int8, trust_remote_code)
    if (suggester := latest_suggester.get(key)) is None:
        suggester = WordSuggester(ensure_loaded(model, trust_remote_code, int8))
        latest_suggester.clear()
        latest_suggester[key] = suggester
    return suggester.suggest(text, n)
