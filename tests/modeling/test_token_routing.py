"""What `mor-token` promises beyond the contract, and the depth study."""

import json

import pytest
import slmzoo
import torch
from testing_utils import assert_close, build_random_model, collect_gradients, make_input_ids


def test_tokens_take_mixed_depths_and_stopped_one_costs_nothing():
    model = build_random_model("mor-token")
    ids = make_input_ids(4, 24)
    rows = {"q_proj": [], "k_proj": [], "up_proj": []}
    for name, module in model.model.recursion_layer.named_modules():
        if (seen := rows.get(name.rpartition(".")[2])) is not None:
            module.register_forward_pre_hook(lambda _, provided, seen=seen: seen.append(provided[0][..., 0].numel()))
    depths = model(ids).depths
    assert set(depths.flatten().tolist()) >= {1, 2, 3, 5}
    assert rows["q_proj"] == rows["up_proj"] == [(depths >= passes).sum() for passes in range(1, 6)]
    assert rows["k_proj"] == [ids.numel()]


def test_skipping_stopped_tokens_equals_running_all_and_discarding():
    model = build_random_model("mor-token").train()
    ids = make_input_ids(3, 20)
    model.set_attn_implementation("eager")
    results = []
    for everyone in (False, True):
        output = model(ids, labels=ids, output_attentions=everyone)
        output.loss.backward()
        results.append((output.logits, collect_gradients(model)))
    assert_close(*results)


@pytest.mark.parametrize("budget", [1.5, 4.0])
@pytest.mark.slow
def test_training_holds_mean_depth_to_its_budget(budget, train, tmp_path):
    record = train("mor-token", tmp_path, steps=60, set={"depth_budget": budget})
    assert record.scores["test"]["mean_depth"] == pytest.approx(budget, abs=0.4)
    assert "chosen by each token" in (tmp_path / "README.md").read_text()


def test_fixed_depth_holds_for_every_real_token():
    mask = torch.ones(2, 8, dtype=torch.long)
    mask[0, :3] = 0
    assert torch.equal(build_random_model("mor-token")(make_input_ids(2, 8), mask, depth=4).depths, 4 * mask)


@pytest.mark.parametrize(("name", "depths"), [("mor-token", [1, 2, 3, 4, 5, 6, None]), ("gdr-d", [1, 2, 3, 4, 5, 6])])
@pytest.mark.slow
def test_depth_study_scores_and_times_each_depth(
    name, depths, get_trained_directory, text_dataset_path, tmp_path, monkeypatch
):
    monkeypatch.setattr("slmzoo.studies.depth_sweep.TIMINGS", 1)
    rows = slmzoo.study("depth", get_trained_directory(name), text_dataset_path, out=tmp_path, limit=1, max_depth=6)[
        "depths"
    ]
    assert [row["depth"] for row in rows] == depths and (tmp_path / "depth.png").exists()
    assert (
        rows[1]["bits_per_byte"]
        == slmzoo.eval(get_trained_directory(name), text_dataset_path, limit=1, depth=2)["bits_per_byte"]
    )
    with pytest.raises(slmzoo.UsageError, match="different model"):
        slmzoo.study("depth", get_trained_directory("mor"), text_dataset_path, out=tmp_path, limit=1)
    assert json.loads((tmp_path / "study.json").read_bytes())["depths"] == rows
    with pytest.raises(slmzoo.UsageError, match="looped or routed"):
        slmzoo.study("depth", get_trained_directory("sprint"), text_dataset_path, out=tmp_path / "other")


@pytest.mark.parametrize("name", ["mor", "mor-token"])
def test_gates_are_given_on_request_and_explain_depths(name):
    model = build_random_model(name)
    ids = make_input_ids(3, 20)
    output = model(ids, output_gates=True)
    selected = torch.tensor([1, 3, 5])[output.gates.argmax(-1)] if name == "mor" else 1 + (output.gates > 0.5).sum(-1)
    assert model(ids).gates is None and torch.equal(selected, output.depths)


@pytest.mark.slow
def test_depth_study_tells_apart_two_models_of_one_name(train, text_dataset_path, tmp_path, monkeypatch):
    monkeypatch.setattr("slmzoo.studies.depth_sweep.TIMINGS", 1)
    for seed in (0, 1):
        train("gdr-b", tmp_path / str(seed) / "model", seed=seed)
    slmzoo.study("depth", tmp_path / "0/model", text_dataset_path, out=tmp_path / "study", limit=1)
    with pytest.raises(slmzoo.UsageError, match="different model"):
        slmzoo.study("depth", tmp_path / "1/model", text_dataset_path, out=tmp_path / "study", limit=1)
