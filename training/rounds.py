"""The rounds that follow `max_epochs`, when a text is too small for the budget.

Each round's final weights become a teacher, and the next round continues from them. The last round distills the
teachers into the model.
"""

import math
from dataclasses import dataclass, replace

from .recipes import Recipe

# The steps of a round, as multiples of the first round's.
TEACHER_STEP_RATIO = 0.5
MIN_STUDENT_STEP_RATIO = 0.25
MAX_STUDENT_STEP_RATIO = 3.0
STUDENT_LEARNING_RATE_RATIO = 0.6
STUDENT_WEIGHT_DECAY = 0.05


@dataclass(frozen=True)
class TrainingRound:
    """A part of a run that has a whole learning-rate schedule of its own."""

    # The number of earlier rounds, which is also the number of teachers.
    index: int = 0
    is_student: bool = False
    start_step: int = 0
    start_seconds: float = 0.0
    # None in the first round, whose limit is the budget's `most_steps`.
    max_steps: int | None = None

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return the round's recipe. Soft targets replace the student's regularization."""
        if not self.is_student:
            return recipe
        return replace(
            recipe,
            learning_rate=STUDENT_LEARNING_RATE_RATIO * recipe.learning_rate,
            weight_decay=min(recipe.weight_decay, STUDENT_WEIGHT_DECAY),
            weight_average=0.0,
            schedule="linear",
            final_rate=0.0,
            dropout="never",
        )


def plan_next_round(
    current: TrainingRound, max_teachers: int, first_round_steps: int, completed_steps: int, remaining_steps: float
) -> TrainingRound | None:
    """Return the round after `current`, or None if the run ends."""
    if current.is_student or not max_teachers or remaining_steps < MIN_STUDENT_STEP_RATIO * first_round_steps:
        return None
    teacher_count = current.index + 1
    teacher_steps = math.ceil(TEACHER_STEP_RATIO * first_round_steps)
    student_steps = math.ceil(MAX_STUDENT_STEP_RATIO * first_round_steps)
    # The student gets as many steps as the teachers after the first.
    reserved_steps = min(teacher_count * teacher_steps, student_steps)
    is_student = teacher_count >= max_teachers or remaining_steps < teacher_steps + reserved_steps
    return TrainingRound(
        teacher_count, is_student, completed_steps, max_steps=student_steps if is_student else teacher_steps
    )


def count_run_steps(max_teachers: int, first_round_steps: int, budgeted_steps: float) -> tuple[float, int]:
    """Return the steps of all rounds and the number of teachers, for a budget of `budgeted_steps`."""
    current = TrainingRound()
    steps = first_round_steps
    while following := plan_next_round(current, max_teachers, first_round_steps, steps, budgeted_steps - steps):
        current = following
        steps += following.max_steps or 0
    return min(steps, budgeted_steps), current.index
