"""The learning rate as a function of the fraction of the budget that is spent."""

from dataclasses import replace

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..records.schema import TrainingBudget
from .recipes import Recipe
from .state import TrainingState

# Under a time budget, the first step's fraction of the budget is not known in advance.
FIRST_STRIDE = 1e-3


class BudgetLRScheduler(LRScheduler):
    """A stateless scheduler, which follows elapsed time as well as a step count."""

    def __init__(self, optimizer: Optimizer, recipe: Recipe, progress: TrainingState, budget: TrainingBudget) -> None:
        self.recipe = recipe
        self.progress = progress
        self.budget = budget
        self.budget_fraction = progress.get_budget_fraction(budget)
        # The recipe's rate, which groups multiply: for the next step, and for the one just taken.
        self.rate = self.last_rate = 0.0
        # Rates are tensors beside the weights, which are filled in place, so that no step's kernels depend on them.
        for group in optimizer.param_groups:
            group["lr"] = torch.zeros((), device=group["params"][0].device)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:  # pyright: ignore[reportIncompatibleMethodOverride]
        previous_fraction = self.budget_fraction
        self.budget_fraction = self.progress.get_budget_fraction(self.budget)
        stride = (
            replace(self.progress, steps=self.progress.current_round.start_step + 1).get_budget_fraction(self.budget)
            if self.budget.steps
            else self.budget_fraction - previous_fraction or FIRST_STRIDE
        )
        self.last_rate = self.rate
        self.rate = self.recipe.compute_learning_rate(self.budget_fraction, stride)
        return self.get_last_lr()

    def get_last_lr(self) -> list[float]:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Return the last learning rate without reading its tensors, since Trainer asks at every step."""
        return [self.rate * group["rate_ratio"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, object]:
        return {}
