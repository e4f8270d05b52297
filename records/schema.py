"""The parts of a run's record. Each also supports item access: `record.training["steps"]`."""

import math
from dataclasses import dataclass, field
from typing import Any

from ..runtime.dataclass_utils import ItemAccessMixin
from ..runtime.errors import UsageError


@dataclass(frozen=True)
class TrainingBudget(ItemAccessMixin):
    steps: int | None = None
    minutes: float | None = None
    # The step limit, if the data is too small for the whole budget.
    most_steps: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None and self.minutes is not None:
            raise UsageError("Give `max_steps` or `minutes`, not both")
        if not all(size is None or 0 < size < 1e12 for size in (self.steps, self.minutes)):
            raise UsageError("`max_steps` and `minutes` must be above 0, and below a million million")

    def __bool__(self) -> bool:
        return self.steps is not None or self.minutes is not None


@dataclass
class RunSettings(ItemAccessMixin):
    """What must stay the same for a run to resume."""

    seed: int = 0
    # Fields by their `--set` names.
    recipe: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    # Set for a run from scratch.
    preset: str | None = None
    size: str | None = None
    recipe_name: str | None = None
    tokenizer: str | None = None
    # Set for a fine-tuning run.
    base_weights: str | None = None
    lora_rank: int | None = None
    # How many tokens were asked for with `extend_vocab`.
    extend_vocab: int | None = None
    # "classify" for a classifier. None for a language model.
    task: str | None = None


@dataclass
class ArchitectureInfo(ItemAccessMixin):
    """Metadata from the model's classes, stored so that a card can be rendered where they are not installed."""

    title: str = ""
    model_type: str = ""
    is_list: bool = False
    has_own_code: bool = False
    has_chat_template: bool | None = None
    # The Hub's name for a classifier's task. None for a causal language model.
    pipeline_tag: str | None = None
    context: int | None = None
    # The rows of the card's table.
    facts: dict[str, str] = field(default_factory=dict)
    # The attribution, in Markdown.
    credit: str = ""
    # What the original authors reported of these weights.
    reported: dict[str, str] = field(default_factory=dict)


@dataclass
class ModelMetadata(ItemAccessMixin):
    summary: str | None = None
    license: str | None = None
    language: list[str] | None = None
    # The Hub id, and the name to show, of the model that this one came from.
    base_model: str | None = None
    origin: str | None = None
    # For an export to a built-in Transformers architecture, the original model type.
    exported_from: str | None = None


@dataclass
class SourceInfo(ItemAccessMixin):
    name: str
    hub: bool
    weight: float | None = None
    # The source type, such as "a directory".
    kind: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    # The reading options that were given, such as `column`.
    options: dict[str, str] = field(default_factory=dict)


@dataclass
class DatasetInfo(ItemAccessMixin):
    fingerprint: str
    # Counts for the training split.
    documents: int
    tokens: int
    bytes: int
    validation_documents: int
    test_documents: int
    sources: list[SourceInfo]
    # The version of the rules by which the text was read and split.
    version: int
    copies_dropped: int = 0
    validation_bytes: int | None = None
    test_bytes: int | None = None


@dataclass
class TrainingStats(ItemAccessMixin):
    steps: int = 0
    tokens: int | None = None
    epochs: float | None = None
    seconds: float | None = None
    tokens_per_second: float | None = None
    # The step whose weights the directory holds.
    kept_step: int | None = None
    stopped_early: bool = False
    sequence_length: int | None = None
    micro_batch: int | None = None
    precision: str | None = None
    peak_memory_bytes: int | None = None
    hardware: str | None = None
    processes: int = 1
    # Conversations whose replies were truncated at the sequence length.
    conversations_cut: int | None = None
    # Why the run diverged.
    failure: str | None = None
    forward_flops_per_token: float | None = None
    # Nats per token on batches that were trained on, which an ablation measures.
    seen_text_loss: float | None = None
    # The number of teachers, if the kept weights were distilled.
    teachers: int | None = None


@dataclass
class LogEntry(ItemAccessMixin):
    step: int
    loss: float
    seconds: float | None = None
    learning_rate: float | None = None
    # A routed model's loss in its parts.
    lm_loss: float | None = None
    router_loss: float | None = None
    mean_depth: float | None = None

    @property
    def text_loss(self) -> float:
        return self.loss if self.lm_loss is None else self.lm_loss


@dataclass
class NgramBaseline(ItemAccessMixin):
    """A Kneser-Ney 5-gram's score on the same text, counted on the run's own training tokens."""

    bits_per_byte: float
    # The fraction of the training tokens that it counted.
    counted_share: float
    # The model against it: "better", "worse" or "too close to call".
    verdict: str


@dataclass
class EvalMetrics(ItemAccessMixin):
    nats_per_token: float
    perplexity: float
    bits_per_byte: float
    tokens: int
    bytes: int
    documents: int
    context: int
    # Documents that the tokenizer does not round-trip. Their bits per byte is an underestimate.
    lossy_tokenizer: bool = False
    lossy_documents: int = 0
    # The fraction of the text that was in the training data, or None if unknown; and whether the score is contaminated.
    seen_share: float | None = None
    seen: bool = False
    # A 95% bootstrap interval for bits_per_byte, over documents.
    interval: list[float] | None = None
    baseline: NgramBaseline | None = None
    # For a routed model: the mean depth, and the fraction of tokens at each depth.
    mean_depth: float | None = None
    depth_shares: dict[str, float] | None = None
    # True for conversations, where only the assistant's replies are scored.
    replies_only: bool | None = None
    # How the model was run.
    depth: int | None = None
    int8: bool | None = None

    @property
    def nats(self) -> float:
        return self.bits_per_byte * math.log(2) * self.bytes


@dataclass
class KeystrokeMetrics(ItemAccessMixin):
    # The fraction of keystrokes that three suggestions save, and of words that they hold before the first letter.
    savings: float
    top3_accuracy: float
    words: int
    median_milliseconds: float
    # A 95% bootstrap interval for savings, over documents.
    interval: list[float] | None = None


@dataclass
class ClassifierBaseline(ItemAccessMixin):
    """The scores of TF-IDF with logistic regression on the same examples, fitted on the run's training examples."""

    accuracy: float
    macro_f1: float
    # The model's accuracy against it: "better", "worse" or "too close to call".
    verdict: str


@dataclass
class ClassifierMetrics(ItemAccessMixin):
    accuracy: float
    macro_f1: float
    # 95% intervals, over examples.
    accuracy_interval: list[float]
    macro_f1_interval: list[float]
    nats_per_example: float
    examples: int
    labels: list[str]
    # The number of examples with each true label (row) and predicted label (column).
    confusion_matrix: list[list[int]]
    # The fraction of the examples that the run trained on, or None if unknown.
    seen_share: float | None = None
    baseline: ClassifierBaseline | None = None


@dataclass
class TaskResult(ItemAccessMixin):
    metrics: dict[str, float]
    examples: int | None = None


@dataclass
class RepetitionResult(ItemAccessMixin):
    temperature: float
    repetition_4: float | None = None
    distinct_1: float | None = None
    distinct_2: float | None = None


@dataclass
class RepetitionReport(ItemAccessMixin):
    prompts: int
    prompt_tokens: int
    new_tokens: int
    results: list[RepetitionResult]


@dataclass
class GeneratedSamples(ItemAccessMixin):
    temperature: float
    top_k: int
    seed: int
    texts: list[str]


@dataclass
class UsageExample(ItemAccessMixin):
    """What the card's snippets give the model."""

    prompt: str = "The"
    texts: list[str] = field(default_factory=lambda: ["The first document.", "The second one."])
