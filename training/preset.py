"""A preset: an architecture, a tokenizer, default data and its recipes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from ..preprocessing.sources import Source
from ..runtime.errors import UsageError
from .auto_size import ModelDimensions
from .recipes import SAMPLED_SOFTMAX_FRACTION, Recipe

SIZES = ("auto", "tiny", "small", "paper")
RECIPES = ("fast", "published")
# Config fields by name.
ConfigOverrides = dict[str, object]

FAST_BY_SIZE: dict[str, dict[str, object]] = {
    "tiny": {"default_steps": 200, "score_chars": 100_000, "samples": 2},
    "small": {},
    "auto": {},
    "paper": {"batch_size": 32, "momentum": 0.95, "beta1": 0.9, "default_steps": 15000},
}


@dataclass(frozen=True)
class Preset:
    name: str
    summary: str
    model_type: str
    # For each size, overrides of the config's defaults, which are the paper's.
    sizes: dict[str, ConfigOverrides]
    data: tuple[Source, ...]
    published: Recipe
    fast: Recipe = Recipe(copying_start=True, sampled_softmax=SAMPLED_SOFTMAX_FRACTION)
    tokenizer: Literal["byte_bpe", "sentencepiece", "characters"] = "byte_bpe"
    # Used at paper size instead of training a tokenizer.
    published_tokenizer: str | None = None
    # The language of the default data.
    language: str | None = None
    # The approximate size of the default data, so that sizing a run needs no download.
    data_chars: float = math.inf
    data_documents: float = math.inf
    # Limits on reading the default data under the published recipe.
    data_limits: dict[str, int] = field(default_factory=dict)
    # Config fields for `--size auto`, over those of "small". Without it, "auto" is "small".
    scale: Callable[[ModelDimensions], ConfigOverrides] | None = None
    # For `slmzoo list`, which builds no model: the counts at small and paper size, and its formats besides ONNX.
    parameters: tuple[int, ...] = ()
    exports: tuple[str, ...] = ()

    @property
    def is_list(self) -> bool:
        return self.tokenizer == "characters"

    def shape(self, size: str) -> ConfigOverrides:
        if size not in SIZES:
            raise UsageError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
        return dict(self.sizes.get(size, self.sizes["small"]))

    def recipe(self, name: str, size: str) -> Recipe:
        if name not in RECIPES:
            raise UsageError(f"recipe must be one of {', '.join(RECIPES)}, not {name!r}")
        if name == "published":
            return self.published
        return replace(self.fast, **FAST_BY_SIZE[size]) if len(self.sizes) > 1 else self.fast
