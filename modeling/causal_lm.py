"""The language-model head, its loss and generation, for every architecture."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from ..configuration.base import ZooConfig
from ..configuration.third_party_registry import add_causal_lm_name
from .base import ZooModel, ZooPreTrainedModel, get_step_outputs, is_sharded
from .copy_head import CopyHead, CopyVotes
from .forward_context import Step
from .generation import FastGenerationMixin
from .linear import Linear
from .loss import IGNORE_INDEX, compute_linear_cross_entropy, shift_labels_left, sum_cross_entropy


@dataclass
class ZooCausalLMOutput(CausalLMOutputWithPast):
    # Only routed models fill these. In training mode, loss = lm_loss + router_loss_weight x router_loss.
    lm_loss: Tensor | None = None
    router_loss: Tensor | None = None
    # The recursion depth at each position [batch, length].
    depths: Tensor | None = None
    # With output_gates=True, the router's probabilities [batch, length, choices].
    gates: Tensor | None = None


class ZooForCausalLM(ZooPreTrainedModel, FastGenerationMixin):
    auto_name = "AutoModelForCausalLM"
    model_class: ClassVar[type[ZooModel]]
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.model = self.model_class(config)
        self.lm_head = self.make_head()
        self.copy_head = CopyHead(config) if config.has_copy_head else None
        vars(self.model)["outer_head"] = self.copy_head  # Bypasses registration as a submodule.
        add_causal_lm_name(type(self).__name__)
        self.post_init()

    def make_head(self) -> nn.Module:
        return Linear(self.config.hidden_size, self.config.vocab_size, self.config.head_bias)

    def to_stock(self) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
        """Return the config and weights of a stock Transformers class with the same logits.

        Raises:
            ValueError: If no stock class is equivalent.
        """
        subject = "a copy head" if self.config.has_copy_head else self.config.model_type
        raise ValueError(f"No stock class computes what {subject} does, so no export would be exact")

    def compute_summed_loss(
        self, hidden_states: Tensor, votes: CopyVotes | None, targets: Tensor, step: Step, is_sampled: bool = False
    ) -> Tensor:
        """Return the summed loss of `targets` [batch, length], without holding all the logits."""
        loss_mask = targets != IGNORE_INDEX
        selected = ... if step.is_plain or step.has_fixed_shapes else loss_mask
        copied = None if votes is None else votes.sum_for_targets(targets)[selected]
        loss = compute_linear_cross_entropy(
            self.lm_head, hidden_states[selected], targets[selected], copied, is_sampled
        )
        return loss if votes is None else loss + (votes.weights.sum(-1).log1p() * loss_mask).sum()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        depth: int | None = None,
        return_logits: bool = True,
        **kwargs: Any,
    ) -> ZooCausalLMOutput:
        """Compute the logits, and the loss if there are labels.

        Args:
            depth: Fixes the recursion depth of a looped or routed model. It may exceed the trained depth.
            return_logits: False returns only the loss, in far less memory.
            **kwargs: Transformers' usual ones; `output_gates`, which adds a router's probabilities; and
                `sampled_softmax`, which estimates a training loss without logits faster on a CPU.

        Returns:
            The output, with a routed model's `depths`, `lm_loss` and `router_loss`.
        """
        kwargs.update(cache=cache, past_key_values=past_key_values)
        hidden_states, step = self.model.run(
            input_ids, attention_mask, position_ids, inputs_embeds, use_cache, depth, **kwargs
        )
        count = kwargs.get("num_items_in_batch")
        targets = kwargs.get("shift_labels")
        if targets is None and labels is not None:
            targets = shift_labels_left(labels.to(step.real.device), step.real)
        if targets is None:
            hidden_states = self.model.attach_router_gradient(hidden_states, step)
        selected = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = None
        # FSDP gathers the head's weights only while the head runs.
        if return_logits or is_sharded(self):
            logits = self.lm_head(hidden_states[:, selected])
        votes = None
        if self.copy_head is not None:
            has_all_positions = targets is not None or logits is None
            votes = self.copy_head(hidden_states, step, slice(None) if has_all_positions else selected)
            if logits is not None:
                logits = votes.select(selected).mix(logits) if has_all_positions else votes.mix(logits)
        outputs = get_step_outputs(step)

        if targets is not None:
            loss_mask = targets != IGNORE_INDEX
            # Sums over one shared count keep gradients the same however a batch is divided.
            count = loss_mask.sum().clamp(min=1) if count is None else count
            if logits is not None and logits.shape[1] == hidden_states.shape[1]:
                loss = sum_cross_entropy(logits, targets.to(logits.device)) / count
            else:
                is_sampled = self.training and kwargs.get("sampled_softmax", False)
                loss = self.compute_summed_loss(hidden_states, votes, targets, step, is_sampled) / count
            if step.router_losses is not None:
                router_loss = (step.router_losses * loss_mask).sum() / count
                outputs.update(lm_loss=loss.detach(), router_loss=router_loss.detach())
                # In evaluation mode only its gradient is added, so that exp(loss) is a perplexity.
                added = router_loss if self.training else router_loss - router_loss.detach()
                loss = loss + self.config.router_loss_weight * added
            outputs["loss"] = loss
        return ZooCausalLMOutput(logits=logits, **outputs)
