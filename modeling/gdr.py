"""Grade-decomposed recurrence (HAGI): a looped core whose state is split into the grades of Cl(3,0)."""

from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import LlamaConfig, PreTrainedConfig
from transformers import initialization as init

from ..configuration.gdr import GDRConfig
from .base import ZooModel
from .causal_lm import ZooForCausalLM
from .classification import ZooForSequenceClassification, ZooForTokenClassification
from .forward_context import Step
from .layers import make_blocks, make_norm
from .linear import Linear, get_compute_dtype


def compute_geometric_square(multivectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return grades 0 and 2 of the geometric product m m.

    Each group of 8 channels holds the blades 1, e1, e2, e12, e3, e13, e23, e123.
    """
    m0, m1, m2, m3, m4, m5, m6, m7 = multivectors.unflatten(-1, (-1, 8)).movedim(-1, 0).contiguous()
    scalar = m0 * m0 + m1 * m1 + m2 * m2 + m4 * m4 - m3 * m3 - m5 * m5 - m6 * m6 - m7 * m7
    e12 = 2 * (m0 * m3 + m4 * m7)
    e13 = 2 * (m0 * m5 - m2 * m7)
    e23 = 2 * (m0 * m6 + m1 * m7)
    zero = torch.zeros_like(scalar)
    bivector = torch.stack([zero, zero, zero, e12, zero, e13, e23, zero]).movedim(0, -1)
    return F.pad(scalar[..., None], (0, 7)).flatten(-2), bivector.flatten(-2)


class GradeUpdate(nn.Module):
    def __init__(self, config: GDRConfig) -> None:
        super().__init__()
        self.config = config
        scalar, vector, bivector, _ = config.grade_sizes
        self.width = width = sum(config.grade_sizes)
        self.mlp_scalar, self.mlp_vector, self.mlp_bivector, self.mlp_trivector = (
            nn.Sequential(Linear(width, width), nn.SiLU(), Linear(width, size)) for size in config.grade_sizes
        )
        self.geo_to_scalar = Linear(vector, scalar, bias=False)
        self.geo_to_bivector = Linear(vector, bivector, bias=False)
        self.gate_scalar = nn.Parameter(torch.zeros(1))
        self.gate_bivector = nn.Parameter(torch.zeros(1))

    def compute_geometric_terms(self, vector: Tensor) -> tuple[Tensor, Tensor]:
        # Squares overflow fp16. The terms are quadratic, so a scale taken out here goes back in squared.
        scale = vector.detach().abs().amax(-1, keepdim=True).float().clamp(min=1)
        grade_0, grade_2 = compute_geometric_square(vector / scale)
        return (
            self.geo_to_scalar(grade_0.to(vector.dtype)) * (self.gate_scalar.sigmoid() * scale**2),
            self.geo_to_bivector(grade_2.to(vector.dtype)) * (self.gate_bivector.sigmoid() * scale**2),
        )

    def forward(self, hidden_states: Tensor) -> Tensor:
        config = self.config
        grades, rest = hidden_states.split([self.width, hidden_states.shape[-1] - self.width], -1)
        scalar, vector, _, _ = grades.split(list(config.grade_sizes), -1)
        grades = grades.to(get_compute_dtype(hidden_states))
        vector = config.vector_momentum * vector + (1 - config.vector_momentum) * self.mlp_vector(grades)
        scalar = config.scalar_momentum * scalar + (1 - config.scalar_momentum) * self.mlp_scalar(grades)
        bivector = self.mlp_bivector(grades)
        if config.geo_interaction:
            to_scalar, to_bivector = self.compute_geometric_terms(vector)
            scalar = scalar + to_scalar
            bivector = bivector + to_bivector
        elif self.training:
            # Distributed training waits for a gradient from every weight, so the unused ones get zeros.
            unused_weights = (weight for name, weight in self.named_parameters() if name.startswith(("geo_", "gate_")))
            scalar = scalar + 0 * sum(weight.sum() for weight in unused_weights)
        parts = (scalar, vector, bivector, self.mlp_trivector(grades), rest)
        return torch.cat([part.to(hidden_states.dtype) for part in parts], -1)


class GDRModel(ZooModel):
    config_class = GDRConfig

    def __init__(self, config: GDRConfig) -> None:
        super().__init__(config)
        self.layers = make_blocks(config)
        self.gdr = GradeUpdate(config) if config.use_gdr else None
        self.iter_embed = nn.Embedding(config.iterations, config.hidden_size)
        self.norm = make_norm(config)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.iter_embed:
            init.zeros_(self.iter_embed.weight)
        elif isinstance(module, GradeUpdate):
            init.zeros_(module.gate_scalar)
            init.zeros_(module.gate_bivector)

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        config = self.config
        blocks = list(self.layers)
        first = config.perception_layers
        last = config.perception_layers + config.reasoning_layers
        slots = chain(range(config.cache_slots), config.get_extra_slots(step.depth))
        # An iteration beyond the trained ones reuses the last iteration's embedding.
        iterations = torch.arange(step.depth or config.iterations, device=hidden_states.device)
        for block in blocks[:first]:
            hidden_states = step.run(block, hidden_states, next(slots))
        for offset in self.iter_embed(iterations.clamp(max=config.iterations - 1)):
            if self.gdr is not None:
                hidden_states = self.gdr(hidden_states)
            for block in blocks[first:last]:
                hidden_states = step.run(block, hidden_states, next(slots))
            hidden_states = hidden_states + offset.to(hidden_states.device)
        for block in blocks[last:]:
            hidden_states = step.run(block, hidden_states, next(slots))
        return self.norm(hidden_states)


class GDRForCausalLM(ZooForCausalLM):
    config_class = GDRConfig
    model_class = GDRModel

    def to_stock(self) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
        """Convert to an unrolled Llama.

        An iteration's embedding follows its last MLP, so it becomes that MLP's bias.
        """
        config = self.config
        base = self.model
        assert isinstance(base, GDRModel)
        if config.copy_head:
            return super().to_stock()
        if config.use_gdr or not config.rope_theta:
            raise ValueError(
                "No stock class has the grade update of GDR arms C and D, or a Llama without rotary embeddings"
            )
        first = config.perception_layers
        last = config.perception_layers + config.reasoning_layers
        blocks = list(base.layers)
        unrolled = blocks[:first] + blocks[first:last] * config.iterations + blocks[last:]
        weights = {name: tensor for name, tensor in self.state_dict().items() if ".layers." not in name}
        for layer, block in enumerate(unrolled):
            weights |= block.state_dict(prefix=f"model.layers.{layer}.")
            for name, size in (
                ("gate", config.intermediate_size),
                ("up", config.intermediate_size),
                ("down", config.hidden_size),
            ):
                weights[f"model.layers.{layer}.mlp.{name}_proj.bias"] = torch.zeros(size)
        for iteration, offset in enumerate(weights.pop("model.iter_embed.weight"), 1):
            weights[f"model.layers.{first + iteration * config.reasoning_layers - 1}.mlp.down_proj.bias"] = offset
        shared_fields = (
            "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads hidden_act "
            "attention_dropout max_position_embeddings tie_word_embeddings bos_token_id eos_token_id pad_token_id"
        )
        settings = {name: getattr(config, name) for name in shared_fields.split()} | {
            "num_hidden_layers": len(unrolled),
            "rms_norm_eps": config.norm_eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
            "mlp_bias": True,
        }
        return LlamaConfig(**settings), weights


class GDRForSequenceClassification(ZooForSequenceClassification):
    config_class = GDRConfig
    model_class = GDRModel


class GDRForTokenClassification(ZooForTokenClassification):
    config_class = GDRConfig
    model_class = GDRModel
