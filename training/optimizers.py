"""Muon with AdamW, and the optimizers of the published recipes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from transformers import PreTrainedModel

from .recipes import OptimizerConfig

# Stacking more weights than this takes memory and gains no speed, on a CPU and on an accelerator.
CPU_STACK_ELEMENTS = 2**23
ACCELERATOR_STACK_ELEMENTS = 2**27
# Decay touches every row of a table, so several steps' worth is applied at once.
TABLE_DECAY_STEPS = 8
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


def compute_step_matrix(gram: Tensor) -> Tensor:
    """Return the matrix by which one Newton-Schulz iteration multiplies X, given `gram` = X @ X.mT."""
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    step_matrix = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
    step_matrix.diagonal(dim1=1, dim2=2).add_(linear)
    return step_matrix


def orthogonalize_through_gram(x: Tensor) -> Tensor:
    """Iterate on the Gram matrix, and multiply `x` only once. That is cheaper for a wide `x`, but needs fp32."""
    gram = x @ x.mT
    product = step_matrix = compute_step_matrix(gram)
    for _ in range(NEWTON_SCHULZ_STEPS - 1):
        gram = step_matrix @ gram @ step_matrix
        step_matrix = compute_step_matrix(gram)
        product = step_matrix @ product
    return product @ x


def orthogonalize_update(updates: Tensor) -> Tensor:
    """Push the singular values of each wide matrix in a batch towards 1, by Jordan et al.'s (2024) iteration."""
    x = updates / (updates.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:
        return orthogonalize_through_gram(x)
    # `compute_step_matrix` would round the linear term into the diagonal, which costs accuracy in bf16.
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [matrices, rows, rows]
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class MuonAdamW(torch.optim.Optimizer):
    """Groups marked `muon` get orthogonalized momentum and the rest AdamW. Under DDP every process takes the same step
    from the same averaged gradients. No step synchronizes with the device, and same-shape tensors are batched.
    """

    # For fp16, torch's GradScaler then sets `found_inf` and `grad_scale` for a step, instead of reading them itself.
    _step_supports_amp_scaling = True

    def __init__(self, groups: list[dict[str, Any]], recipe: OptimizerConfig, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": recipe.learning_rate})
        self.recipe = recipe
        self.dtype = dtype
        self.sparse_gradients: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        for group in self.param_groups:
            learning_rate = torch.as_tensor(group["lr"], device=group["params"][0].device)
            decay = group["weight_decay"]
            if group.get("table"):
                for weight in group["params"]:
                    self._update_table_rows(weight, self._skip_on_overflow(learning_rate), decay)
            elif not (weights := [weight for weight in group["params"] if weight.grad is not None]):
                continue
            elif group["muon"]:
                self._apply_muon(weights, self._skip_on_overflow(learning_rate), decay)
            else:
                self._apply_adamw(weights, learning_rate, decay)

    def take_sparse_gradients(self) -> None:
        """Move sparse gradients aside after the backward pass, since Trainer's gradient norm cannot take them."""
        for group in self.param_groups:
            for weight in group["params"] if group.get("table") else ():
                if weight.grad is not None and weight.grad.is_sparse:
                    self.sparse_gradients[weight] = weight.grad.coalesce()
                    weight.grad = None

    def _skip_on_overflow(self, value: Tensor) -> Tensor:
        found_inf = getattr(self, "found_inf", None)
        return value if found_inf is None else torch.where(found_inf > 0, 0, value)

    def _unscale_gradient(self, gradient: Tensor) -> Tensor:
        scale = getattr(self, "grad_scale", None)
        return self._skip_on_overflow(gradient if scale is None else gradient / scale)

    def _update_table_rows(self, table: Tensor, learning_rate: Tensor, decay: float) -> None:
        """Apply RMSprop with one scale per row, so that a row that was not read needs no work."""
        gradient = self.sparse_gradients.pop(table, table.grad)
        beta = self.recipe.beta2
        if gradient is None:
            return
        state = self.state[table]
        if "scale" not in state:
            state.update(scale=table.new_zeros(len(table)), steps=0)
        state["steps"] += 1
        rows, values = (gradient.indices()[0], gradient.values()) if gradient.is_sparse else (slice(None), gradient)
        values = self._unscale_gradient(values)
        scale = state["scale"].mul_(beta)
        scale[rows] += (1 - beta) * values.square().mean(1)
        if decay and state["steps"] % TABLE_DECAY_STEPS == 0:
            table.mul_((1 - learning_rate * decay) ** TABLE_DECAY_STEPS)
        table[rows] -= values * (learning_rate * (scale[rows, None] / (1 - beta ** state["steps"]) + 1e-20).rsqrt())

    def _get_state_buffers(self, weights: list[Tensor], name: str) -> list[Tensor]:
        for weight in weights:
            if name not in self.state[weight]:
                self.state[weight][name] = weight.new_zeros(() if name == "step" else weight.shape)
        return [self.state[weight][name] for weight in weights]

    def _apply_muon(self, weights: list[Tensor], learning_rate: Tensor, decay: float) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
        for weight in weights:
            by_shape[weight.shape].append(weight)
        torch._foreach_mul_(weights, 1 - learning_rate * decay)
        for shape, same_shape_weights in by_shape.items():
            count = max(
                1, (CPU_STACK_ELEMENTS if learning_rate.is_cpu else ACCELERATOR_STACK_ELEMENTS) // shape.numel()
            )
            for start in range(0, len(same_shape_weights), count):
                self._apply_muon_to_stack(same_shape_weights[start : start + count], learning_rate)

    def _apply_muon_to_stack(self, weights: list[Any], learning_rate: Tensor) -> None:
        rows, columns = weights[0].shape
        momenta = self._get_state_buffers(weights, "momentum")
        beta = self.recipe.momentum
        gradients = self._unscale_gradient(
            torch.stack([weight.grad for weight in weights])
        )  # [matrices, rows, columns]
        torch._foreach_lerp_(momenta, gradients.unbind(), 1 - beta)
        nesterov_momenta = gradients.lerp_(torch.stack(momenta), beta).to(self.dtype)
        updates = (
            orthogonalize_update(nesterov_momenta.mT.contiguous()).mT
            if rows > columns
            else orthogonalize_update(nesterov_momenta)
        )
        # This scale matches AdamW's usual update size, so one rate serves both (Liu et al., 2025).
        torch._foreach_sub_(
            weights, gradients.copy_(updates).mul_(learning_rate * (0.2 * max(rows, columns) ** 0.5)).unbind()
        )

    def _apply_adamw(self, weights: list[Any], learning_rate: Tensor, decay: float) -> None:
        means, squares, steps = (self._get_state_buffers(weights, name) for name in ("exp_avg", "exp_avg_sq", "step"))
        adamw(
            weights,
            [weight.grad for weight in weights],
            means,
            squares,
            [],
            steps,
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=self.recipe.beta1,
            beta2=self.recipe.beta2,
            lr=learning_rate,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )


def list_table_modules(model: PreTrainedModel, recipe: OptimizerConfig) -> list[nn.Embedding]:
    """Return the embeddings that are updated row by row.

    One that is tied to the head has every row read at each step.
    """
    if recipe.optimizer != "muon" or recipe.table_rate_ratio is None:
        return []
    head = getattr(model.get_output_embeddings(), "weight", None)
    lookups = (module for module in model.modules() if isinstance(module, nn.Embedding))
    return [module for module in lookups if module.weight is not head and module.weight.requires_grad]


def make_optimizer(
    model: PreTrainedModel, recipe: OptimizerConfig, compute_dtype: torch.dtype
) -> torch.optim.Optimizer:
    lookups = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    embedding_modules = [*lookups, model.get_input_embeddings(), model.get_output_embeddings()]
    embedding_weight_ids = {
        id(weight) for module in embedding_modules if module is not None for weight in module.parameters()
    }
    tables = list_table_modules(model, recipe)
    grouped_weights: dict[tuple[bool, bool, float], list[Tensor]] = defaultdict(list)
    for weight in model.parameters():
        if weight.requires_grad and not any(weight is table.weight for table in tables):
            hidden_matrix = weight.ndim == 2 and id(weight) not in embedding_weight_ids and min(weight.shape) > 4
            if recipe.optimizer == "muon":
                ratio = 1.0 if hidden_matrix else recipe.adamw_rate_ratio
            else:
                ratio = recipe.embedding_rate_ratio if id(weight) in embedding_weight_ids else 1.0
            grouped_weights[recipe.optimizer == "muon" and hidden_matrix, weight.ndim >= 2, ratio].append(weight)
    groups = [
        {
            "params": weights,
            "muon": muon,
            "weight_decay": recipe.weight_decay if decays else 0.0,
            "rate_ratio": ratio,
            "fused": True,  # Optimizer.load_state_dict then keeps step counts on the weights' device.
        }
        for (muon, decays, ratio), weights in grouped_weights.items()
    ]
    if tables and recipe.table_rate_ratio:
        # The same fraction of each weight decays in a step as in the other groups.
        decay = recipe.weight_decay / recipe.table_rate_ratio
        groups.append(
            {
                "params": [table.weight for table in tables],
                "table": True,
                "weight_decay": decay,
                "rate_ratio": recipe.table_rate_ratio,
            }
        )
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, recipe.learning_rate)
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(groups, recipe.learning_rate, (recipe.beta1, recipe.beta2), fused=True)
    return MuonAdamW(groups, recipe, torch.bfloat16 if compute_dtype == torch.bfloat16 else torch.float32)


@contextmanager
def use_sparse_gradients(model: PreTrainedModel, recipe: OptimizerConfig) -> Iterator[None]:
    """Give the lookup tables sparse gradients, which take the same steps. Clipping needs dense ones."""
    tables = [] if recipe.max_grad_norm else list_table_modules(model, recipe)
    for table in tables:
        table.sparse = True
    try:
        yield
    finally:
        for table in tables:
            table.sparse = False
