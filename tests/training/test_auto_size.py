"""`--size auto`, and the parts of the recipe that it turns on."""

import pytest
import slmzoo
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.records.schema import TrainingBudget
from slmzoo.training.auto_size import choose_dimensions, choose_recipe_fields
from slmzoo.training.callbacks import ValidationCallback
from slmzoo.training.optimizers import list_table_modules, make_optimizer
from slmzoo.training.overrides import make_config
from slmzoo.training.recipes import Recipe
from slmzoo.training.state import IntervalTrigger, TrainingState
from testing_utils import DOCUMENTS, PRESETS, assert_close, build_random_model, make_input_ids
from transformers import TrainerCallback, TrainerControl

CHARS = st.floats(1, 1e13)
MINUTES = st.floats(0.01, 1e4)
SPEEDS = st.floats(1e9, 1e15)
QUICK = {"samples": 0, "score_chars": 3000, "batch_size": 4}


@given(CHARS, MINUTES, SPEEDS)
def test_every_choice_is_valid_model_and_recipe(chars, minutes, speed):
    size = choose_dimensions(chars, TrainingBudget(minutes=minutes), speed, None, None)
    assert Recipe(**choose_recipe_fields(size, TrainingBudget(minutes=minutes))).max_epochs >= size.epochs - 1e-6
    for preset in PRESETS.values():
        if preset.scale:
            assert make_config(preset.model_type, preset.shape("small") | preset.scale(size)).hidden_size == size.width


@given(CHARS, MINUTES, SPEEDS)
def test_more_time_never_gives_narrower_model(chars, minutes, speed):
    less, more = (
        choose_dimensions(chars, TrainingBudget(minutes=time), speed, None, None) for time in (minutes, 3 * minutes)
    )
    assert more.width >= less.width


@given(CHARS, st.integers(1, 10**6), SPEEDS, SPEEDS)
def test_step_budget_chooses_alike_on_every_device(chars, steps, slow, fast):
    first, second = (choose_dimensions(chars, TrainingBudget(steps), speed, None, None) for speed in (slow, fast))
    assert first == second


def test_text_that_repeats_gets_smaller_vocabulary_and_dropout():
    little, large_data = (
        choose_dimensions(chars, TrainingBudget(minutes=10), 1e11, None, None) for chars in (1e5, 1e9)
    )
    assert little.vocabulary < large_data.vocabulary
    assert little.dropout > large_data.dropout == 0


def test_data_alone_trains_best_preset_and_set_wins(text_dataset_path, tmp_path, capsys):
    record = slmzoo.train(data=text_dataset_path, out=tmp_path, max_steps=3, set=QUICK | {"hidden_size": 96})
    assert (record.settings.preset, record.settings.size) == ("sprint", "auto")
    assert record.settings.config["intermediate_size"] == 4 * record.settings.config["hidden_size"] == 384
    assert "hidden_size=96" in capsys.readouterr().err
    # The run keeps its size when it is given more.
    assert resolve_train_config(out=tmp_path, max_steps=10**6).settings == record.settings


def test_budget_that_text_cannot_use_ends_early_and_decayed(tmp_path, capsys):
    learning_rates = []

    class Watch(TrainerCallback):
        def on_optimizer_step(self, args, state, control, optimizer, **_):
            learning_rates.append(float(optimizer.param_groups[0]["lr"]))

    texts = slmzoo.Texts(DOCUMENTS[:20])
    record = slmzoo.train(data=texts, out=tmp_path, minutes=600, set=QUICK | {"max_epochs": 4}, callbacks=[Watch()])
    assert record.status == "finished"
    assert record.training.epochs == pytest.approx(4, abs=0.4)
    assert learning_rates[-1] < max(learning_rates) / 5
    assert "Finished early" in capsys.readouterr().err


def test_saved_weights_are_ema(train, tmp_path):
    history = []

    class Watch(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            history.append(model.lm_head.weight.detach().clone())

    train("sprint", tmp_path, steps=14, set={"weight_average": 0.5}, callbacks=[Watch()])
    mean = history[0]
    for step, weight in enumerate(history, 1):
        mean = mean.lerp(weight, max(0.5, 10 / (step + 9)))
    retained = load_file(tmp_path / "model.safetensors")["lm_head.weight"]
    assert_close(retained, mean, 1e-6)
    assert not torch.allclose(retained, history[-1])


@pytest.mark.slow
def test_averaged_run_resumes_bit_for_bit(train, tmp_path):
    class Stop(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 5:
                raise KeyboardInterrupt

    settings = {"weight_average": 0.9, "validations": 3, "checkpoint_seconds": 0}
    train("sprint", tmp_path / "whole", steps=9, set=settings)
    with pytest.raises(KeyboardInterrupt):
        train("sprint", tmp_path / "parts", steps=9, set=settings, callbacks=[Stop()])
    train("sprint", tmp_path / "parts", steps=9, set=settings)
    complete, parts = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "parts"))
    assert all(torch.equal(complete[name], parts[name]) for name in complete)


def test_sparse_table_updates_equal_dense_ones():
    recipe = PRESETS["sprint"].fast
    models = [build_random_model("sprint"), build_random_model("sprint")]
    for model, sparse in zip(models, (False, True), strict=True):
        optimizer = make_optimizer(model, recipe, torch.float32)
        for table in list_table_modules(model, recipe):
            table.sparse = sparse
        for seed in range(3):
            model(make_input_ids(2, 8, seed), labels=make_input_ids(2, 8, seed)).loss.backward()
            optimizer.take_sparse_gradients()
            optimizer.step()
            optimizer.zero_grad()
    assert not torch.equal(models[0].model.embed_pairs.weight, build_random_model("sprint").model.embed_pairs.weight)
    for dense, sparse in zip(*(model.parameters() for model in models), strict=True):
        assert_close(sparse, dense, 1e-3)


def test_record_from_before_setting_resumes_without_it():
    stored = {name: value for name, value in Recipe().stored().items() if name != "table_rate_ratio"}
    assert PRESETS["sprint"].fast.table_rate_ratio
    assert PRESETS["sprint"].fast.restore_recorded(stored).table_rate_ratio is None


def test_multi_epoch_run_keeps_high_final_learning_rate():
    budget = TrainingBudget(minutes=10)
    multi_epoch, single_epoch = (
        choose_recipe_fields(choose_dimensions(chars, budget, 2e11, None, None), budget) for chars in (3e4, 3e7)
    )
    assert multi_epoch["final_rate"] > 0.5 and multi_epoch["weight_average"] and multi_epoch["weight_decay"] > 2
    assert single_epoch["final_rate"] == single_epoch["weight_average"] == 0


def test_two_ample_budgets_take_same_steps():
    first_step = TrainingState(steps=1, seconds=0.3)
    assert {
        first_step.get_budget_fraction(TrainingBudget(minutes=minutes, most_steps=1000)) for minutes in (1, 10)
    } == {0.001}
    assert TrainingState(steps=1, seconds=60).get_budget_fraction(TrainingBudget(minutes=1, most_steps=1000)) == 1


def test_slow_validations_leave_time_budget_to_training():
    progress = TrainingState()
    budget = TrainingBudget(minutes=10)
    control = TrainerControl()
    times = []
    callback = ValidationCallback(None, progress, IntervalTrigger(10, progress, budget), Recipe())
    while progress.get_budget_fraction(budget) < 1:
        progress.seconds += 1 + 30 * control.should_evaluate
        callback.on_step_end(None, None, control)
        times += [progress.seconds] if control.should_evaluate else []
    assert len(times) == 3 and times[-1] >= 600
