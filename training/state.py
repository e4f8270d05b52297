"""A run's progress. With the weights and the optimizer state, this is all that resuming needs."""

import math
from dataclasses import dataclass, field

from ..records.schema import LogEntry, TrainingBudget
from ..runtime.errors import UsageError
from .rounds import TrainingRound

# A uniform guess among a million tokens costs 14 nats.
DIVERGENCE_LOSS_THRESHOLD = 100
# The first steps are slow. Without this allowance, time would drive the schedule even when `max_epochs` ends the run,
# and two ample budgets would give different models.
STARTUP_SECONDS = 0.5


class DivergenceError(UsageError):
    """The loss exploded, or the weights are no longer finite."""


@dataclass
class TrainingState:
    steps: int = 0
    seconds: float = 0.0
    tokens: int = 0
    micro_batch: int | None = None
    peak_memory_bytes: int = 0
    best_step: int | None = None
    best_loss: float = math.inf
    validations_since_best: int = 0
    curve: list[LogEntry] = field(default_factory=list)
    validation_curve: list[LogEntry] = field(default_factory=list)
    current_round: TrainingRound = field(default_factory=TrainingRound)

    @property
    def round_steps(self) -> int:
        return self.steps - self.current_round.start_step

    @property
    def round_seconds(self) -> float:
        return self.seconds - self.current_round.start_seconds

    def get_step_limit(self, budget: TrainingBudget) -> float:
        return self.current_round.max_steps or budget.most_steps or math.inf

    def get_budget_fraction(self, budget: TrainingBudget) -> float:
        """Return the fraction of the current round that is done, which ends at its step limit or with `budget`."""
        if budget.steps:
            spent = self.round_steps
            available = budget.steps - self.current_round.start_step
        else:
            seconds = 60 * (budget.minutes or 1)
            startup_seconds = min(STARTUP_SECONDS, seconds / 100) if budget.most_steps else 0
            spent = self.round_seconds - startup_seconds
            available = seconds - self.current_round.start_seconds - startup_seconds
        return max(spent / available if available > 0 else math.inf, self.round_steps / self.get_step_limit(budget))

    def count_remaining_steps(self, budget: TrainingBudget) -> float:
        if budget.steps:
            return budget.steps - self.steps
        return (60 * (budget.minutes or 0) - self.seconds) * self.steps / self.seconds

    def should_stop_early(self, patience: int | None) -> bool:
        return patience is not None and self.validations_since_best >= patience


class IntervalTrigger:
    """Evenly spaced points in a budget, of steps or of time, with the last at its end."""

    def __init__(self, count: int, progress: TrainingState, budget: TrainingBudget) -> None:
        self.count = count
        self.progress = progress
        self.budget = budget
        self.consumed_count = self.count_reached_points()

    def count_reached_points(self) -> int:
        return int(self.progress.get_budget_fraction(self.budget) * self.count + 1e-9)

    def consume_trigger(self) -> bool:
        """Return whether a point has been passed since the last call."""
        previous_count = self.consumed_count
        self.consumed_count = self.count_reached_points()
        return self.consumed_count > previous_count
