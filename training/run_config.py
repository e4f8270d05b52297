"""The frozen description of a run, which every stage reads."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerFast, TrainerCallback

from ..inference.loading import ModelAndTokenizer
from ..preprocessing.contamination import ShingleSketch
from ..preprocessing.sources import Source
from ..preprocessing.text_size import TextSize
from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.tokenizer_training import TokenizerSpec
from ..records.schema import DatasetInfo, ModelMetadata, RunSettings, TrainingBudget
from ..runtime.device import get_device
from ..runtime.errors import UsageError
from .overrides import Overrides
from .recipes import Recipe

# Scoring costs about parameters x characters. This much takes a CPU some tens of seconds.
CPU_SCORING_WORK = 10**13
MIN_SCORE_CHARS = 20_000


class BuiltModel(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerFast
    # Excludes a LoRA adapter's parameters.
    parameter_count: int


class ModelSpec(Protocol):
    """The model that a run starts from, once the corpus has fixed its tokenizer."""

    def build(self, corpus: TokenizedCorpus) -> BuiltModel: ...

    def build_placeholder(self, has_weights: bool) -> PreTrainedModel:
        """Return a model of the same shape, for a plan. Without `has_weights`, it may be on the meta device."""
        ...


@dataclass(frozen=True)
class BaseModelInfo:
    """What is known of the model that a run fine-tunes."""

    sketch: ShingleSketch | None
    data_fingerprints: list[str] | None
    # Loads the model as it was, if the run gives it another vocabulary.
    load_original: Callable[[], ModelAndTokenizer] | None


@dataclass(frozen=True)
class RunConfig:
    """Everything that `train` or `finetune` has decided before any data is tokenized."""

    directory: Path
    about: ModelMetadata
    # As `run.json` stores them. Their recipe follows from `recipe`.
    settings: RunSettings
    recipe: Recipe
    budget: TrainingBudget
    # Empty for a run that resumes on the data that it had.
    sources: list[Source]
    tokenizer: TokenizerSpec
    model: ModelSpec
    # The license and language that this command names.
    metadata_overrides: dict[str, object] = field(default_factory=dict)
    callbacks: Sequence[TrainerCallback] = ()
    # The data of another run, whose splits this one is to have.
    repeated_data: DatasetInfo | None = None
    # None for a run from scratch.
    base: BaseModelInfo | None = None
    # The size of a preset's default data, which a plan then need not download.
    known_text_size: TextSize | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"seed must be from 0 to {2**32 - 1}, got {self.seed}")
        # After a JSON round trip, they compare equal with a stored run's.
        recipe, config = json.loads(json.dumps([self.recipe.stored(), self.settings.config]))
        object.__setattr__(self, "settings", replace(self.settings, recipe=recipe, config=config))

    @property
    def seed(self) -> int:
        return self.settings.seed

    @property
    def kind(self) -> Literal["trained", "finetuned"]:
        return "finetuned" if self.base else "trained"


def limit_score_chars(recipe: Recipe, parameters: int, overrides: Overrides) -> Recipe:
    """On a CPU, limit `score_chars` by model size only, so that all runs of a model are scored on the same text."""
    if "score_chars" in overrides or get_device().type != "cpu":
        return recipe
    return replace(recipe, score_chars=min(recipe.score_chars, max(MIN_SCORE_CHARS, CPU_SCORING_WORK // parameters)))
