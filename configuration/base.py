"""Fields that all architectures share. Names follow Llama's, because tools find things by name."""

import math
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Union, get_args, get_origin

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.activations import ACT2CLS

from .third_party_registry import add_lora_targets

# The most passes that `depth` may request of a model that was trained with fewer.
DEPTH_LIMIT = 64


def matches_type(value: object, annotation: object) -> bool:
    """Check `value` against a JSON-like type. An int is a float, a bool is not a number, and other types pass."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        return any(matches_type(value, argument) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin is list or (origin is tuple and arguments[-1] is ...):
        return isinstance(value, list | tuple) and all(matches_type(entry, arguments[0]) for entry in value)
    if annotation in (int, float):
        return isinstance(value, int if annotation is int else int | float) and not isinstance(value, bool)
    return isinstance(value, annotation) if annotation in (bool, str, NoneType) else True  # pyright: ignore[reportArgumentType]


class ZooConfig(PreTrainedConfig):
    keys_to_ignore_at_inference = ["cache", "past_key_values", "lm_loss", "router_loss", "depths", "gates"]

    # Whether packed documents must never see each other.
    isolates_documents: ClassVar[bool] = False
    # Used instead of isinstance, because a checkpoint's config and model each load their own copy of these classes.
    has_attention: ClassVar[bool] = False
    # Whether the model chooses its own depth.
    is_routed: ClassVar[bool] = False
    # Whether `depth` may exceed `max_depth`.
    extrapolates_depth: ClassVar[bool] = False
    head_bias: ClassVar[bool] = False
    lora_targets: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")

    # For the card: the architecture's name, its designers in Markdown, and what they reported of their own weights.
    title: ClassVar[str] = ""
    designers: ClassVar[str] = ""
    reported_figures: ClassVar[dict[str, dict[str, str]]] = {}

    # Tokens in the vocabulary.
    vocab_size: int = 50257
    # The size of the residual stream.
    hidden_size: int = 512
    # The number of Transformer blocks, or of a list model's layers.
    num_hidden_layers: int = 6
    # The context length, in tokens.
    max_position_embeddings: int = 512
    # The standard deviation of the initial weights.
    initializer_range: float = 0.02
    # Whether the head shares the embedding's weights.
    tie_word_embeddings: bool = True
    use_cache: bool = True
    # A model of list items: the end of each is scored, and id `vocab_size` is padding that is never predicted.
    character_level: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        self.check()
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        # PEFT calls this just before it looks up LoRA's default targets, and has no other hook.
        add_lora_targets(self.model_type, self.lora_targets)
        return super().to_dict()

    def check(self) -> None:
        """Raise ValueError if a field is out of range or the fields are inconsistent."""
        self.check_fields()
        self.require_positive("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
        if not self.initializer_range > 0:
            raise ValueError(f"initializer_range must be above 0, not {self.initializer_range}")

    def check_fields(self) -> None:
        """Check each field's type, and the range that its name implies."""
        inherited_names = {field.name for field in fields(PreTrainedConfig)}
        for field in fields(self):
            name = field.name
            if name in inherited_names or name.endswith("_token_id"):
                continue
            value = getattr(self, name)
            if not matches_type(value, field.type):
                type_name = field.type.__name__ if isinstance(field.type, type) else field.type
                raise ValueError(f"{name} must be of type {type_name}, not {value!r}")
            if not isinstance(value, int | float):
                continue
            if name.endswith("dropout") and not 0 <= value < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value}")
            if name.endswith("momentum") and not 0 <= value <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}")
            if name.endswith(("_eps", "_theta", "_loss_weight", "_range")) and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")

    def require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            if not isinstance(value, int) or value < 1:
                raise ValueError(f"{name} must be a whole number above 0, not {value!r}")

    def replace_padding_ids(self, input_ids: Tensor) -> Tensor:
        """Replace a list model's padding id, which has no embedding, with its boundary token."""
        return input_ids.masked_fill(input_ids == self.vocab_size, 0) if self.character_level else input_ids

    def get_attribution(self) -> str:
        if self.character_level:
            return "The names ladder follows Andrej Karpathy's [makemore](https://github.com/karpathy/makemore)."
        return self.designers

    def card_facts(self) -> dict[str, object]:
        """Return this architecture's rows of the card's table, beyond the sizes that every model has."""
        return {}

    @property
    def max_depth(self) -> int | None:
        """The maximum number of recursion steps, or None if the model has no loop."""
        return None

    @property
    def expected_depth(self) -> float | None:
        """The mean recursion depth that a router is trained towards, or None if there is no router."""
        return None

    @property
    def cache_slots(self) -> int:
        """The number of cache layers: one for each block application, and one for each other per-position state."""
        return self.num_hidden_layers

    @property
    def has_copy_head(self) -> bool:
        return False

    @property
    def slots_per_pass(self) -> int:
        """The number of cache layers that each pass beyond `max_depth` needs."""
        return 0

    def count_cache_layers(self, depth: int | None = None) -> int:
        """Return a cache's length: `cache_slots`, the copy head's layer, then the passes beyond `max_depth`."""
        extra_passes = max(0, (depth or 0) - (self.max_depth or 0))
        return self.cache_slots + self.has_copy_head + extra_passes * self.slots_per_pass

    def get_extra_slots(self, depth: int | None) -> range:
        """Return the cache layers of the passes beyond `max_depth`."""
        return range(self.count_cache_layers(), self.count_cache_layers(depth))

    def check_depth(self, depth: int | None) -> None:
        """Raise ValueError unless the model can run at `depth`."""
        if depth is None:
            return
        if not self.max_depth:
            raise ValueError("`depth` needs a looped or routed model")
        limit = max(self.max_depth, DEPTH_LIMIT) if self.extrapolates_depth else self.max_depth
        if not 1 <= depth <= limit:
            raise ValueError(f"`depth` must be from 1 to {limit}")


class TransformerConfig(ZooConfig):
    has_attention = True
    rms_norm: ClassVar[bool] = False
    gated_mlp: ClassVar[bool] = False
    linear_bias: ClassVar[bool] = True
    # Start the weights that write to the residual stream smaller, by sqrt(2 x layers).
    scaled_residual_init: ClassVar[bool] = False

    # The number of query heads.
    num_attention_heads: int = 8
    # The number of key and value heads. None: as many as there are query heads.
    num_key_value_heads: int | None = None
    # The MLP's intermediate size.
    intermediate_size: int = 2048
    # The MLP's activation, by Transformers' name.
    hidden_act: str = "gelu"
    # Added to each norm's variance.
    norm_eps: float = 1e-5
    # The rotary embedding's base. None: no rotary embedding.
    rope_theta: float | None = None
    # Dropout on attention probabilities.
    attention_dropout: float = 0.0
    # Dropout on the attention's output.
    attention_output_dropout: float = 0.0
    # Dropout after the MLP's activation.
    activation_dropout: float = 0.0
    # Dropout on the MLP's output.
    mlp_dropout: float = 0.0
    # Mix the prediction with the tokens that followed similar hidden states earlier in the context.
    copy_head: bool = False
    # What a sequence classifier reads: the state of the last token, or the mean over all tokens.
    classifier_pooling: Literal["last", "mean"] = "last"
    # A sequence classifier adds a table's score for each token of the text to its logits.
    classifier_token_scores: bool = False

    def check(self) -> None:
        super().check()
        self.require_positive("num_attention_heads", "intermediate_size", "key_value_heads")
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"hidden_size ({self.hidden_size}) must be a multiple of "
                f"num_attention_heads ({self.num_attention_heads})"
            )
        if self.num_attention_heads % self.key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.rope_theta and self.head_size % 2:
            raise ValueError("rotary embeddings need hidden_size / num_attention_heads to be even")
        if self.hidden_act not in ACT2CLS:
            raise ValueError(f"hidden_act must be one of {', '.join(ACT2CLS)}, not {self.hidden_act!r}")

    def to_dict(self) -> dict[str, Any]:
        # PEFT's prompt methods multiply by this, so None will not do.
        return super().to_dict() | {"num_key_value_heads": self.key_value_heads}

    def convert_rope_params_to_dict(self, **kwargs: Any) -> dict[str, Any]:
        # Transformers would copy rope_theta into a dictionary of scaling options that these models do not read.
        return kwargs

    @property
    def has_copy_head(self) -> bool:
        return self.copy_head

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def key_value_heads(self) -> int:
        return self.num_attention_heads if self.num_key_value_heads is None else self.num_key_value_heads
