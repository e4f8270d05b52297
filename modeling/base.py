"""What every model shares: initialization, saving with its code, and the outer forward pass."""

import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.cache_utils import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from ..configuration.base import ZooConfig
from .cache import CACHE_NAME, copy_prefix_to_layers, remember, resolve_cache
from .forward_context import Step
from .hub_upload import push_directory
from .loss import AddAuxiliaryLoss
from .remote_code import has_source, write_code


@dataclass
class ZooModelOutput(BaseModelOutputWithPast):
    # The recursion depth at each position [batch, length], for routed models.
    depths: Tensor | None = None
    # With output_gates=True, the router's probabilities [batch, length, choices].
    gates: Tensor | None = None


def is_sharded(model: nn.Module) -> bool:
    """Return whether FSDP2 manages any module of `model`."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    return any(hasattr(module, "unshard") for module in model.modules())


class ZooPreTrainedModel(PreTrainedModel):
    # The Auto class that loads this kind of model.
    auto_name: ClassVar[str]
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block", "SharedKVDecoderLayer", "SprintDecoderLayer"]
    _supports_sdpa = True
    _supports_flex_attn = True
    _can_compile_fullgraph = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # These `init` functions leave loaded weights alone.
        if isinstance(module, nn.Linear | nn.Embedding):
            std = getattr(module, "init_std", None)
            init.normal_(module.weight, std=self.config.initializer_range if std is None else std)
        elif isinstance(module, nn.LayerNorm | nn.RMSNorm | nn.BatchNorm1d):
            init.ones_(module.weight)
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            init.zeros_(bias)

    def save_pretrained(self, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
        """Save the weights together with the code that runs them."""
        upload = None
        if kwargs.pop("push_to_hub", False):
            names = ("repo_id", "commit_message", "create_pr", "private", "token", "revision", "replace")
            upload = {"repo_id": Path(save_directory).resolve().name}
            upload |= {name: kwargs.pop(name) for name in names if name in kwargs}
        classes = self.auto_classes() | {"AutoConfig": type(self.config)}
        is_main_process = kwargs.get("is_main_process", True)
        if is_main_process and all(map(has_source, classes.values())):
            self.config.auto_map = write_code(Path(save_directory), classes)
        # Trainer switches the cache off for training and would save it so.
        original_use_cache = self.config.use_cache
        self.config.use_cache = True
        try:
            super().save_pretrained(save_directory, *args, **kwargs)
        finally:
            self.config.use_cache = original_use_cache
        # Transformers deletes stale shards, but not a stale single file, which it would load in their place.
        if is_main_process and not kwargs.get("variant") and any(Path(save_directory).glob("model-*-of-*.safetensors")):
            Path(save_directory, "model.safetensors").unlink(missing_ok=True)
        if upload and is_main_process:
            self.push_to_hub(**upload)

    @classmethod
    def auto_classes(cls) -> dict[str, type]:
        """Return the architecture's classes, by the name of the Auto class that loads each."""
        owner = next(base for base in cls.__mro__ if "config_class" in vars(base))
        classes: dict[str, type] = {"AutoConfig": owner.config_class}
        for candidate in vars(sys.modules[owner.__module__]).values():
            if isinstance(candidate, type) and vars(candidate).get("config_class") is owner.config_class:
                classes[candidate.auto_name] = candidate
        return classes

    def push_to_hub(self, repo_id: str, *, max_shard_size: int | str = "50GB", **options: Any) -> Any:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Upload the model, with the tokenizer and card of the directory that it was loaded from.

        Args:
            repo_id: The Hub repo.
            max_shard_size: The maximum size of a weight file.
            **options: Those of Transformers' `push_to_hub`, and `replace`, which allows overwriting another model or a
                card that was edited on the Hub.

        Returns:
            The commit.

        Raises:
            ValueError: If the upload would overwrite either without `replace`.
        """
        tags = options.pop("tags", None) or []
        tags = [*(self.model_tags or []), *([tags] if isinstance(tags, str) else tags)]
        with tempfile.TemporaryDirectory() as staging_directory:
            self.save_pretrained(staging_directory, max_shard_size=max_shard_size)
            return push_directory(Path(staging_directory), self.name_or_path or "", repo_id, tags, **options)


class ZooModel(ZooPreTrainedModel):
    """The base model. An architecture builds its layers in `__init__`, calls `post_init` and implements `transform`."""

    auto_name = "AutoModel"
    # The copy head of the language model that wraps this one.
    outer_head: nn.Module | None = None

    def __init__(self, config: ZooConfig, embedding_size: int | None = None) -> None:
        super().__init__(config)
        # `from_pretrained` sets overrides after the config has checked itself.
        config.check()
        self.embed_tokens = nn.Embedding(config.vocab_size, embedding_size or config.hidden_size)
        self.gradient_checkpointing = False

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        """Map the embeddings to the hidden states that the head reads, both [batch, length, hidden_size]."""
        raise NotImplementedError

    @torch.no_grad()
    def find_nearest_tokens(self, embeddings: Tensor) -> Tensor:
        """Return the ids of the tokens whose embeddings are closest to `embeddings`."""
        table = self.embed_tokens.weight.float()
        with torch.autocast(embeddings.device.type, enabled=False):
            return (2 * embeddings.float() @ table.T - table.square().sum(1)).argmax(-1)

    def expand_prefix_cache(self, cache: Cache) -> None:
        """Complete a cache that holds a learned prefix, such as PEFT's, for `num_hidden_layers` slots only."""
        layer_count = self.config.num_hidden_layers
        copy_prefix_to_layers(cache, layer_count - 1, range(layer_count, self.config.cache_slots))

    def prepare_cache(self, cache: Cache | None, create: bool, depth: int | None) -> Cache | None:
        """Return `cache`, or a new one, with the layers that the model needs at `depth`."""
        config = self.config
        layer_count = config.count_cache_layers(depth)
        if cache is None or len(cache.layers) >= layer_count or not cache.get_seq_length() > 0:
            return resolve_cache(cache, create, layer_count)
        if len(cache.layers) >= config.count_cache_layers() > config.num_hidden_layers:
            raise ValueError(f"The cache was filled at a smaller depth than {depth}")
        resolve_cache(cache, create, layer_count)
        self.expand_prefix_cache(cache)
        copy_prefix_to_layers(cache, config.num_hidden_layers - 1, config.get_extra_slots(depth))
        if config.has_copy_head:
            # A prefix has no tokens to copy, so the head sees it as padding.
            keys: Any = cache.layers[0].keys  # pyright: ignore[reportAttributeAccessIssue]
            shape = (len(keys), cache.get_seq_length(), config.hidden_size + 2)
            remember(cache, config.cache_slots, keys.new_zeros(shape, dtype=torch.float32))
        return cache

    def run(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        depth: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Step]:
        config = self.config
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Give exactly one of input_ids and inputs_embeds")
        config.check_depth(depth)
        embeddings: Tensor = (
            inputs_embeds if input_ids is None else self.embed_tokens(config.replace_padding_ids(input_ids))
        )  # pyright: ignore[reportAssignmentType]

        provided = options.get("past_key_values") if options.get("cache") is None else options["cache"]
        create = config.use_cache and not self.training if use_cache is None else use_cache
        cache = self.prepare_cache(provided, create, depth)
        if self.gradient_checkpointing and self.training and torch.is_grad_enabled():
            cache = None  # A recomputed block would write its keys twice.
        step = Step(config, embeddings, attention_mask, position_ids, cache)
        ids = None if input_ids is None else config.replace_padding_ids(input_ids)
        step.token_ids = (lambda: self.find_nearest_tokens(embeddings)) if ids is None else (lambda: ids)
        step.depth = depth
        # FSDP's processes gather each block's weights together, so all must make the same passes.
        step.has_fixed_shapes |= is_sharded(self)
        step.wants_gates = bool(options.get("output_gates"))

        def is_requested(name: str) -> bool:
            return getattr(config, name) if options.get(name) is None else options[name]

        step.hidden_states = [embeddings] if is_requested("output_hidden_states") else None
        step.attentions = [] if is_requested("output_attentions") else None
        hidden_states = self.transform(embeddings, step)
        if step.hidden_states is not None:
            step.hidden_states[max(1, len(step.hidden_states) - 1) :] = [hidden_states]
        return hidden_states, step

    def attach_router_gradient(self, hidden_states: Tensor, step: Step, head: Tensor | None = None) -> Tensor:
        """Attach the router's loss to the gradient, for trainers that compute the loss themselves, as TRL does.

        `head` is the weight that reads `hidden_states`, if its scale differs from the embedding's.
        """
        if step.router_losses is None or not (self.training and step.router_losses.requires_grad):
            return hidden_states
        rows = self.embed_tokens.weight if head is None else head
        mean = step.mean_router_loss()
        row_norm = rows.detach().float().norm(dim=-1).mean().clamp(min=1e-6)
        attached: Any = AddAuxiliaryLoss.apply(hidden_states, self.config.router_loss_weight * mean, row_norm)
        return attached

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        depth: int | None = None,
        **kwargs: Any,
    ) -> ZooModelOutput:
        kwargs.update(cache=cache, past_key_values=past_key_values)
        hidden_states, step = self.run(
            input_ids, attention_mask, position_ids, inputs_embeds, use_cache, depth, **kwargs
        )
        hidden_states = self.attach_router_gradient(hidden_states, step)
        if self.training and self.outer_head is not None:
            # TRL applies `lm_head` to these states itself. DDP fails on weights that then get no gradient at all.
            hidden_states = hidden_states + 0 * sum(weight.sum() for weight in self.outer_head.parameters())
        return ZooModelOutput(last_hidden_state=hidden_states, **get_step_outputs(step))  # pyright: ignore[reportArgumentType]


def get_step_outputs(step: Step) -> dict[str, Any]:
    return {
        CACHE_NAME: step.cache,
        "hidden_states": None if step.hidden_states is None else tuple(step.hidden_states),
        "attentions": None if step.attentions is None else tuple(step.attentions),
        "depths": step.depths,
        "gates": step.gates if step.wants_gates else None,
    }
