import json
from pathlib import Path

import numpy as np
import pytest
import slmzoo
from scipy import stats
from slmzoo import UsageError
from slmzoo.evaluation.lm_eval_tasks import TASK_GROUPS
from slmzoo.evaluation.statistics import compute_paired_difference
from slmzoo.records.run_record import read_record
from slmzoo.studies.gdr_criteria import check_gdr_gates, check_geometry_gate

QUICK = {"batch_size": 4, "score_chars": 2000, "validations": 1}


def simulate_runs(effect, comparisons=1, trials=1000):
    """Five seeds whose shared noise is ten times the effect, so that only pairing can find it."""
    random = np.random.default_rng(0)
    for _ in range(trials):
        shared = random.normal(3.5, 0.2, 5)
        yield compute_paired_difference(
            shared + effect + random.normal(0, 0.004, 5), shared + random.normal(0, 0.004, 5), comparisons
        )


def test_known_effect_is_found_and_covered():
    results = list(simulate_runs(-0.02))
    assert np.mean([result.verdict == "better" for result in results]) > 0.98
    assert np.mean([result.low <= -0.02 <= result.high for result in results]) == pytest.approx(0.95, abs=0.02)
    assert not any(result.verdict == "better" for result in simulate_runs(0.02, trials=100))


@pytest.mark.parametrize("comparisons", [1, 5])
def test_no_effect_is_seldom_called_one(comparisons):
    alarms = np.mean([result.verdict != "no detectable difference" for result in simulate_runs(0, comparisons)])
    assert alarms == pytest.approx(0.05 / comparisons, rel=0.5)


def test_interval_is_scipys_and_one_seed_or_diverged_run_gives_no_verdict():
    actual = [3.1, 3.3, 3.0]
    expected = [3.2, 3.35, 3.3]
    matches = compute_paired_difference(actual, expected)
    assert (matches.low, matches.high) == pytest.approx(stats.ttest_rel(actual, expected).confidence_interval())
    assert matches.wins == 3
    assert (
        compute_paired_difference([1.0], [9.0]).verdict
        == compute_paired_difference([1.0, 1.1, None], [9.0] * 3).verdict
        == "no verdict"
    )


def test_gdr_criteria_match_authors_thresholds():
    assert check_geometry_gate(0.0210, 0.0176).startswith("the grades")
    assert check_geometry_gate(0.0210, 0.005).startswith("the geometric product")
    assert check_geometry_gate(-0.01, -0.01).startswith("there is no loss")

    def arm(losses, accuracies):
        tasks = {task: {"metrics": {"acc": value}} for task, value in zip(TASK_GROUPS["gdr"], accuracies, strict=True)}
        return [{"held_out": loss, "tasks": tasks} for loss in losses]

    others = dict.fromkeys(("gdr-a", "gdr-b", "gdr-c"), arm([3.0, 3.0], [0.3] * 4))
    for losses, accuracies, expected in [
        ([2.9, 2.99], [0.32, 0.32, 0.2, 0.3], ["passed", "passed"]),
        ([2.9, 3.01], [0.32, 0.31, 0.3, 0.3], ["failed", "failed"]),
        ([3.1, 3.1], [0.4] * 4, ["failed", "failed"]),
    ]:
        assert [
            verdict[:6] for verdict in check_gdr_gates(others | {"gdr-d": arm(losses, accuracies)}).values()
        ] == expected


@pytest.mark.slow
def test_ablation_pairs_its_arms_and_resumes(text_dataset_path, tmp_path):
    arms = ["gdr-a", "gdr-b,batch_size=2", "hindi-gpt"]
    options = {"out": tmp_path, "size": "tiny", "max_steps": 3, "set": QUICK}
    first = slmzoo.study("ablation", arms, text_dataset_path, seeds=1, **options)
    assert {entry["held_out"]["verdict"] for entry in first["comparisons"]} == {"no verdict"}
    result = slmzoo.study("ablation", arms, text_dataset_path, seeds=2, **options)
    assert result == json.loads((tmp_path / "study.json").read_text())
    assert [runs[0] for runs in result["runs"].values()] == [runs[0] for runs in first["runs"].values()]
    with pytest.raises(UsageError, match="another budget"):
        slmzoo.study("ablation", arms, text_dataset_path, **options | {"max_steps": 6})
    records = [read_record(directory) for directory in (tmp_path / "runs").iterdir()]
    assert (
        len(records) == 6 and len({(record.data["fingerprint"], record.training["tokens"]) for record in records}) == 1
    )
    dense, looped = (result["runs"][arm][0]["forward_flops_per_token"] for arm in arms[:2])
    block = 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 176) + 2 * 64 * 128
    assert (dense, looped) == (3 * block + 2 * 64 * 1024, 5 * block + 2 * 64 * 1024)
    assert (tmp_path / "differences.png").exists() and "gdr-b,batch_size=2" in (tmp_path / "report.md").read_text()


def test_arms_that_would_see_different_data_are_rejected(text_dataset_path, tmp_path):
    with pytest.raises(UsageError, match="differ in held_out"):
        slmzoo.study("ablation", ["gdr-a", "gdr-a,held_out=0.2"], text_dataset_path, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_sweep_chooses_on_validation_and_records_divergence(word_list_path, tmp_path):
    for _ in range(2):
        result = slmzoo.study(
            "sweep", "names-mlp", word_list_path, out=tmp_path, rates=[1e-6, 0.02, 1e30], max_steps=20, set=QUICK
        )
        assert result["best_rate"] == 0.02 and result["points"][-1]["validation"] is None
    assert (
        result["points"][1]["validation"]
        == read_record(tmp_path / "runs/rate-0.02").scores["validation"]["nats_per_token"]
    )


@pytest.mark.slow
def test_range_test_selects_rate_below_loss_minimum(word_list_path, tmp_path):
    result = slmzoo.study("sweep", "names-mlp", word_list_path, out=tmp_path, range_test=True, max_steps=80)
    learning_rates, losses = ([point[key] for point in result["points"]] for key in ("rate", "validation"))
    assert learning_rates == sorted(learning_rates) and min(losses) < min(losses[0], losses[-1])
    assert result["best_rate"] == learning_rates[losses.index(min(losses))] / 10


@pytest.mark.slow
def test_ladder_reports_every_preset_and_tanh_saturation(word_list_path, tmp_path):
    result = slmzoo.study("ladder", word_list_path, out=tmp_path, max_steps=4, set={"batch_size": 32, "validations": 1})
    assert len(result["rungs"]) == 9 and all(len(preset_name["samples"]) == 5 for preset_name in result["rungs"])
    assert len({row["test"] for row in result["schedules"]}) == 3
    plain, kaiming, normalized = (row["saturated_before"] for row in result["starts"])
    assert plain > 0.4 > 0.2 > kaiming > normalized


@pytest.mark.slow
def test_ablation_at_equal_flops_gives_looped_arm_fewer_tokens(text_dataset_path, tmp_path):
    options = {"out": tmp_path, "size": "tiny", "max_steps": 20, "seeds": 1, "equal": "flops"}
    runs = slmzoo.study("ablation", ["gdr-a", "gdr-b"], text_dataset_path, set=QUICK, **options)["runs"]
    dense, looped = (run["tokens"] * run["forward_flops_per_token"] for (run,) in runs.values())
    assert looped == pytest.approx(dense, rel=0.04) and runs["gdr-b"][0]["tokens"] < 0.75 * runs["gdr-a"][0]["tokens"]
    assert (tmp_path / "curves.png").exists()
    with pytest.raises(UsageError, match="different command"):
        slmzoo.study("ablation", ["gdr-a", "gdr-b"], text_dataset_path, **options | {"seeds": 2})


@pytest.mark.parametrize(("against", "label"), [("tokens", "tokens"), ("time", "Seconds"), ("flops", "FLOPs")])
def test_runs_are_plotted_together(against, label, get_trained_directory, tmp_path):
    stored = Path(__file__).parents[1] / "fixtures" / "format-1/finished"
    drawing = slmzoo.plot(
        [get_trained_directory("mor"), get_trained_directory("gdr-a"), stored], tmp_path / "a.svg", against=against
    ).read_text()
    assert all(text in drawing for text in (label, "mor", "gdr-a", "finished"))
