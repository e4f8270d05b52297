"""`--dry-run`, and the sizing rule at scales that no test could train."""

import json
import math

import pytest
import slmzoo
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.cli.main import main
from slmzoo.preprocessing.config import DataConfig
from slmzoo.preprocessing.sources import to_sources
from slmzoo.preprocessing.text_size import measure_text
from slmzoo.records.schema import TrainingBudget
from slmzoo.training.auto_size import (
    CHARS_PER_TOKEN,
    MAX_HIDDEN_SIZE,
    MIN_HIDDEN_SIZE,
    choose_dimensions,
    choose_recipe_fields,
    estimate_matmul_weights,
    estimate_token_flops,
    get_max_epochs,
)
from testing_utils import DOCUMENTS

# From 10 KB to 100 GB, and from one minute of a CPU to eight days of a GPU.
CHARS = st.floats(4, 11).map(lambda exponent: 10**exponent)
FLOPS = st.floats(math.log10(60 * 6e10), math.log10(8 * 86400 * 2e14)).map(lambda exponent: 10**exponent)
BUDGET = TrainingBudget(minutes=1)


def choose_size(chars, flops):
    return choose_dimensions(chars, BUDGET, flops / 60, None, None)


@given(CHARS, FLOPS)
def test_rule_spends_budget_unless_epochs_are_at_their_limit(chars, flops):
    size = choose_size(chars, flops)
    spent = size.epochs * size.tokens * estimate_token_flops(size.width, size.tokens)
    assert spent == pytest.approx(flops) or size.epochs == pytest.approx(get_max_epochs(size.tokens))


@given(CHARS, FLOPS)
def test_rule_is_continuous(chars, flops):
    size = choose_size(chars, flops)
    for neighbor in (choose_size(1.1 * chars, flops), choose_size(chars, 1.1 * flops)):
        assert abs(neighbor.width - size.width) <= 64
        assert neighbor.dropout == pytest.approx(size.dropout, abs=0.07)
        assert 1 / 3 < neighbor.epochs / size.epochs < 3


@given(CHARS, FLOPS)
def test_model_is_near_compute_optimal_and_repeats_are_regularized(chars, flops):
    size = choose_size(chars, flops)
    tokens_per_weight = size.epochs * size.tokens / estimate_matmul_weights(size.width, size.tokens)
    if MIN_HIDDEN_SIZE < size.width < MAX_HIDDEN_SIZE and size.epochs <= 1:
        assert 5 <= tokens_per_weight <= 40
    if size.epochs > 4:
        assert size.dropout > 0 and choose_recipe_fields(size, BUDGET)["weight_decay"] > 0.3


@pytest.mark.parametrize(
    ("tokens", "weights", "epochs"),
    # The best single models of Kim et al. (2025), and of a contest on WikiText-2.
    [(200e6, 300e6, 16), (3.6e6, 7e6, 45)],
)
def test_unlimited_budget_agrees_with_published_optima(tokens, weights, epochs):
    size = choose_size(tokens * CHARS_PER_TOKEN, 1e21)
    assert estimate_matmul_weights(size.width, size.tokens) == pytest.approx(weights, rel=0.35)
    assert size.epochs == pytest.approx(epochs, rel=0.35)


def test_text_beyond_hashed_length_is_still_counted(monkeypatch):
    monkeypatch.setattr("slmzoo.preprocessing.text_size.MAX_HASHED_CHARS", 14_000)
    sources = to_sources(slmzoo.Texts([text for text in DOCUMENTS[:100] for _ in range(2)]))
    assert measure_text(sources, DataConfig(held_out=0), math.inf).chars == pytest.approx(70_000, rel=0.06)
    assert measure_text(sources, DataConfig(held_out=0), 50_000).chars == math.inf


@pytest.mark.parametrize("size", ["auto", "small", "paper"])
def test_default_stream_is_read_as_far_as_budget_can_use(size):
    plan = slmzoo.train("sprint", size=size, minutes=25, dry_run=True, tflops=50)
    assert plan.epochs <= 1 and plan.tokens > 1e8
    assert plan.minutes == pytest.approx(25, rel=0.01)


def test_unused_budget_is_announced(text_dataset_path, tmp_path, capsys):
    main(["train", "--data", str(text_dataset_path), "--minutes", "480", "--dry-run", "--tflops", "200"])
    assert "100% of the budget: more epochs would overfit" in capsys.readouterr().out
    slmzoo.train(data=text_dataset_path, out=tmp_path, minutes=480, set={"max_epochs": 0.1, "samples": 0})
    messages = capsys.readouterr().err
    assert messages.index("This text can use about") < messages.index("step ")


@pytest.mark.parametrize("preset", ["sprint", "mor", "names-mlp"])
@pytest.mark.slow
def test_plan_writes_nothing_and_matches_run(preset, train, tmp_path, monkeypatch):
    monkeypatch.setenv("SLMZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("slmzoo.training.step_cost.TIMING_SECONDS", 0)
    plan = train(preset, tmp_path / "run", dry_run=True)
    assert not list(tmp_path.iterdir())
    record = train(preset, tmp_path / "run")
    assert (plan.parameters, plan.steps) == (record.parameters, record.training.steps)
    assert (plan.tokens, plan.epochs) == pytest.approx((record.training.tokens, record.training.epochs), rel=0.15)
    assert plan.minutes > 0


def test_finetune_and_studies_print_plans_as_json(
    get_trained_directory, text_dataset_path, tmp_path, capsys, monkeypatch
):
    model = str(get_trained_directory("gdr-b"))
    monkeypatch.chdir(tmp_path)
    options = ["--data", str(text_dataset_path), "--max-steps", "10", "--dry-run", "--tflops", "1", "--json"]
    commands = {
        ("finetune", model, "--lora"): 10 * 8 * 128,
        ("study", "ablation", "gdr-a", "gdr-b", "--seeds", "3"): 6 * 10 * 16 * 256,
        ("study", "sweep", "gdr-a"): 5 * 10 * 16 * 256,
    }
    for command, expected_tokens in commands.items():
        capsys.readouterr()
        main([*command, *options])
        plan = json.loads(capsys.readouterr().out)
        assert plan["tokens"] == expected_tokens and plan["parameters"] and plan["epochs"] and plan["minutes"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options", [{"tflops": 5}, {"tflops": 0, "dry_run": True}, {"tflops": math.nan, "dry_run": True}]
)
def test_invalid_tflops_is_rejected(options, tmp_path):
    with pytest.raises(slmzoo.UsageError, match="`tflops`"):
        slmzoo.train("sprint", out=tmp_path, **options)
