"""Classification heads, for a whole text or for each token, on any architecture."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput
from transformers.utils import can_return_tuple

from ..configuration.base import ZooConfig
from .base import ZooModel, ZooPreTrainedModel, get_step_outputs
from .linear import Linear


class ZooClassificationBase(ZooPreTrainedModel):
    model_class: ClassVar[type[ZooModel]]
    output_class: ClassVar[type[SequenceClassifierOutput | TokenClassifierOutput]]
    _keys_to_ignore_on_load_unexpected = ["lm_head", "copy_head"]
    # Its loss is a mean over one micro-batch, so Trainer must divide by the number of micro-batches.
    accepts_loss_kwargs = False

    def __init__(self, config: ZooConfig) -> None:
        super().__init__(config)
        self.num_labels = len(config.id2label or ())
        self.model = self.model_class(config)
        self.score = Linear(config.hidden_size, self.num_labels)
        self.token_scores = self.make_token_scores()
        self.post_init()

    def make_token_scores(self) -> nn.Embedding | None:
        return None

    def select_classified(self, hidden_states: Tensor, real: Tensor) -> Tensor:
        """Return the states that get a label."""
        raise NotImplementedError

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        depth: int | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput | TokenClassifierOutput:
        config = self.config
        pad_token_id = self.config.pad_token_id
        if attention_mask is None and input_ids is not None and pad_token_id not in (None, config.bos_token_id):
            attention_mask = input_ids != pad_token_id
        kwargs.pop("use_cache", None)
        hidden_states, step = self.model.run(
            input_ids, attention_mask, position_ids, inputs_embeds, False, depth, **kwargs
        )
        if labels is None:
            hidden_states = self.model.attach_router_gradient(hidden_states, step, self.score.weight)
        logits = self.score(self.select_classified(hidden_states, step.real))
        if self.token_scores is not None:
            summed_scores = (self.token_scores(step.token_ids()) * step.real[..., None]).sum(1)
            token_counts = step.real.sum(1, keepdim=True).clamp(min=1).float()
            logits = logits + (summed_scores / token_counts.sqrt()).to(logits.dtype)
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=config)
            if self.training and step.router_losses is not None:
                loss = loss + config.router_loss_weight * step.mean_router_loss()
        outputs = get_step_outputs(step)
        return self.output_class(loss, logits, outputs["hidden_states"], outputs["attentions"])  # pyright: ignore[reportArgumentType]


class ZooForSequenceClassification(ZooClassificationBase):
    auto_name = "AutoModelForSequenceClassification"
    output_class = SequenceClassifierOutput

    def make_token_scores(self) -> nn.Embedding | None:
        has_table = getattr(self.config, "classifier_token_scores", False)
        return nn.Embedding(self.config.vocab_size, self.num_labels) if has_table else None

    def select_classified(self, hidden_states: Tensor, real: Tensor) -> Tensor:
        """Return the mean state, or that of the last non-padding token, the only one that has read the whole text."""
        if getattr(self.config, "classifier_pooling", "last") == "mean":
            weights = real / real.sum(1, keepdim=True).clamp(min=1)
            return (hidden_states * weights[..., None]).sum(1).to(hidden_states.dtype)
        last = (torch.arange(real.shape[1], device=real.device) * real).argmax(1)
        return hidden_states.gather(1, last[:, None, None].expand(-1, 1, hidden_states.shape[-1]))[:, 0]


class ZooForTokenClassification(ZooClassificationBase):
    auto_name = "AutoModelForTokenClassification"
    output_class = TokenClassifierOutput

    def select_classified(self, hidden_states: Tensor, real: Tensor) -> Tensor:
        return hidden_states
