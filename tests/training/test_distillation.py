"""The rounds that spend the budget which `max_epochs` leaves."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import slmzoo
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from slmzoo.evaluation.kneser_ney import KneserNeyModel
from slmzoo.modeling.loss import IGNORE_INDEX
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.training.checkpoints import read_checkpoint
from slmzoo.training.distillation import NgramTeacher, TeacherEnsemble
from slmzoo.training.rounds import TrainingRound, count_run_steps, plan_next_round
from testing_utils import DOCUMENTS, build_random_model, make_input_ids
from transformers import TrainerCallback

TEXTS = slmzoo.Texts(DOCUMENTS[:20])
SETTINGS = {"max_epochs": 1, "max_teachers": 2, "batch_size": 4, "samples": 0, "score_chars": 2000, "validations": 1}


def train_rounds(directory, preset="sprint", settings=None, **options):
    return slmzoo.train(preset, TEXTS, out=directory, size="tiny", set=SETTINGS | (settings or {}), **options)


class StopAtStep(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            raise KeyboardInterrupt


@given(st.lists(st.integers(0, 5), min_size=2, max_size=60), st.lists(st.integers(1, 6), min_size=1, max_size=8))
def test_ngram_teacher_equals_the_5gram(tokens, row):
    ngram = KneserNeyModel(np.array([0, *tokens]), 7, 0)
    rows = np.array([[0, *row], [0, *row[::-1]], np.resize([0, *tokens], len(row) + 1).clip(min=1)])
    probs = NgramTeacher(ngram, torch.device("cpu")).predict(rows)
    expected = [[ngram.predict(list(ids[: end + 1])) for end in range(len(ids))] for ids in rows]
    np.testing.assert_allclose(probs, expected, rtol=1e-4)
    np.testing.assert_allclose(probs.sum(-1), 1, rtol=1e-4)


def test_student_loss_is_cross_entropy_against_the_mixture_of_teachers():
    student = build_random_model("sprint")
    teachers = [copy.deepcopy(student).eval() for _ in range(2)]
    for teacher, factor in zip(teachers, (0.5, 3.0), strict=True):
        teacher.model.norm.weight.data *= factor
    input_ids = make_input_ids(2, 9)
    labels = input_ids.roll(-1, 1)
    labels[1, 5:] = IGNORE_INDEX
    corpus = SimpleNamespace(tokens=input_ids.flatten().numpy(), separator=0)
    ensemble = TeacherEnsemble(student, [teacher.state_dict() for teacher in teachers], corpus)
    batch = {"input_ids": input_ids, "shift_labels": labels}
    losses = [ensemble.compute_summed_loss(student, batch, step).item() for step in range(2)]

    teacher_probs = sum(teacher(input_ids).logits.softmax(-1) for teacher in teachers) / 2
    mixture = teacher_probs.lerp(ensemble.ngram.predict(input_ids.numpy()), ensemble.ngram_weight)
    token_losses = -(mixture * student(input_ids).logits.log_softmax(-1)).sum(-1)
    assert losses[0] != pytest.approx(losses[1], rel=1e-3)
    assert sum(losses) / 2 == pytest.approx(token_losses[labels != IGNORE_INDEX].sum().item(), rel=1e-5)


@given(st.integers(0, 12), st.integers(1, 10**5), st.floats(1, 30))
def test_rounds_fit_the_budget_and_end_with_a_student(max_teachers, first_round_steps, multiple):
    budgeted_steps = int(multiple * first_round_steps)
    current = TrainingRound()
    steps = first_round_steps
    while following := plan_next_round(current, max_teachers, first_round_steps, steps, budgeted_steps - steps):
        assert following.start_step < budgeted_steps
        current = following
        steps += following.max_steps
    assert current.is_student == (current.index > 0) and current.index <= max_teachers
    expected = (min(steps, budgeted_steps), current.index)
    assert count_run_steps(max_teachers, first_round_steps, budgeted_steps) == expected


def test_auto_size_distills_only_a_small_text_without_a_stopping_rule(tmp_path):
    def get_max_teachers(**options):
        return resolve_train_config(data=TEXTS, out=tmp_path, **options).recipe.max_teachers

    assert get_max_teachers(minutes=10) > 1
    assert get_max_teachers(max_steps=2) == 0
    assert (
        get_max_teachers(minutes=10, set={"max_epochs": 60}) == get_max_teachers(minutes=10, set={"patience": 2}) == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["sprint", "mor-token"])
def test_distilled_run_matches_its_plan_and_says_so(preset, tmp_path):
    record = train_rounds(tmp_path, preset, {"keep_best": False}, minutes=600)
    plan = train_rounds(tmp_path / "plan", preset, minutes=600, dry_run=True, tflops=1)
    first, second = read_checkpoint(tmp_path).teachers
    assert not torch.equal(first["model.embed_tokens.weight"], second["model.embed_tokens.weight"])
    assert record.training.teachers == plan.teachers == 2
    assert record.training.epochs == pytest.approx(plan.epochs, rel=0.15)
    assert [entry.step for entry in record.curve] == sorted({entry.step for entry in record.curve})
    assert "2 earlier snapshots of this run and a 5-gram" in (tmp_path / "README.md").read_text()
    assert train_rounds(tmp_path, preset, {"keep_best": False}, minutes=700) == record


@pytest.mark.slow
def test_larger_budget_continues_a_finished_run_with_a_student(tmp_path):
    settings = {"max_epochs": 4, "max_teachers": 1}
    first_round_steps = train_rounds(
        tmp_path / "plain", settings=settings | {"max_teachers": 0}, minutes=600
    ).training.steps
    undistilled = train_rounds(tmp_path / "run", settings=settings, max_steps=first_round_steps + 1)
    distilled = train_rounds(tmp_path / "run", settings=settings, max_steps=3 * first_round_steps)
    assert (undistilled.training.teachers, distilled.training.teachers) == (None, 1)
    assert distilled.training.steps == 3 * first_round_steps
    assert distilled.scores["test"].bits_per_byte < undistilled.scores["test"].bits_per_byte


@pytest.mark.slow
def test_rounds_resume_bit_for_bit(tmp_path):
    settings = {"weight_average": 0.9, "checkpoint_seconds": 0, "keep_best": False}
    whole = train_rounds(tmp_path / "whole", settings=settings, max_steps=500)
    first_round_steps = whole.budget.most_steps
    for step in (first_round_steps, first_round_steps + 1, whole.training.steps - 2):
        with pytest.raises(KeyboardInterrupt):
            train_rounds(tmp_path / "parts", settings=settings, max_steps=500, callbacks=[StopAtStep(step)])
    with pytest.raises(slmzoo.UsageError, match="has already trained"):
        train_rounds(tmp_path / "parts", settings=settings, max_steps=first_round_steps + 1)
    train_rounds(tmp_path / "parts", settings=settings, max_steps=500)
    expected, resumed = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    assert all(torch.equal(expected[name], resumed[name]) for name in expected)
