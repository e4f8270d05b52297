"""The models on a server."""

from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from ..inference.classifier import load_classifier
from ..inference.detokenizer import get_token_bytes
from ..inference.loading import ModelName, get_display_name, load
from ..inference.prompts import PromptEncoder
from ..inference.suggestions import WordSuggester
from ..records.run_record import read_record
from ..runtime.errors import UsageError
from .worker import EngineWorker


class ServedModel:
    """A language model, with the thread that runs its engine."""

    def __init__(self, model: ModelName, trust_remote_code: bool, int8: bool) -> None:
        self.name = get_display_name(model)
        self.pair = load(model, trust_remote_code, int8)
        self.encoder = PromptEncoder(self.pair)
        self.max_length = self.encoder.max_length
        self.get_token_bytes = cache(partial(get_token_bytes, self.pair[1].backend_tokenizer))
        # The prompt that the model's card shows.
        self.example_prompt = ""
        with suppress(UsageError):
            example = read_record(Path(model)).example
            self.example_prompt = example.prompt if example else ""
        self.worker = EngineWorker(self.pair[0])

    @cached_property
    def suggester(self) -> WordSuggester:
        return WordSuggester(self.pair)


class ServedClassifier:
    def __init__(self, model: ModelName, trust_remote_code: bool, int8: bool) -> None:
        self.name = get_display_name(model)
        self.classifier = load_classifier(model, trust_remote_code, int8)
        self.max_length = self.classifier.max_length


ServedModels = dict[str, ServedModel | ServedClassifier]


def require_language_model(served: ServedModel | ServedClassifier) -> ServedModel:
    if isinstance(served, ServedClassifier):
        raise UsageError(f"{served.name} is a classifier, so it can only classify")
    return served


def require_classifier(served: ServedModel | ServedClassifier) -> ServedClassifier:
    if isinstance(served, ServedModel):
        raise UsageError(f"{served.name} is a language model, not a classifier")
    return served
