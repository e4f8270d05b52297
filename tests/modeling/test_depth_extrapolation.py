"""Depths beyond the trained one, and sampling the depth in training."""

import pytest
import slmzoo
import torch
from slmzoo.modeling.gdr import GDRModel
from testing_utils import DOCUMENTS, assert_close, build_random_model, get_cache, make_input_ids
from transformers import StaticCache


@pytest.mark.parametrize("name", ["mor", "mor-token", "gdr-b", "gdr-d"])
@pytest.mark.parametrize("copy_head", [False, True])
@torch.no_grad()
def test_depth_beyond_trained_one_is_equal_cached_and_uncached(name, copy_head):
    model = build_random_model(name, copy_head=copy_head)
    input_ids = make_input_ids(2, 10)
    expected = model(input_ids, depth=8, use_cache=False)
    assert not torch.allclose(expected.logits, model(input_ids, depth=7).logits)
    assert expected.depths is None or (expected.depths == 8).all()
    for cache in (None, StaticCache(model.config, max_cache_len=16)):
        pieces = []
        for chunk in input_ids.split([5, 1, 4], 1):
            output = model(chunk, depth=8, use_cache=True, cache=cache)
            cache = get_cache(output)
            pieces.append(output.logits)
        assert_close(torch.cat(pieces, 1), expected.logits, 1e-3)
    options = {"depth": 8, "max_new_tokens": 5, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(model.generate(input_ids, **options), model.generate(input_ids, use_cache=False, **options))


@torch.no_grad()
def test_extra_iterations_reuse_last_embedding():
    model = build_random_model("gdr-b")
    deeper = build_random_model("gdr-b", loop_count=5)
    weights = model.state_dict()
    deeper.load_state_dict(weights | {"model.iter_embed.weight": weights["model.iter_embed.weight"][[0, 1, 2, 2, 2]]})
    input_ids = make_input_ids(1, 6)
    assert_close(model(input_ids, depth=5).logits, deeper(input_ids).logits)


@pytest.mark.parametrize("name", ["mor", "gdr-b"])
def test_cache_of_smaller_depth_is_rejected(name):
    model = build_random_model(name)
    cache = get_cache(model(make_input_ids(1, 4)))
    with pytest.raises(ValueError, match="smaller depth than 7"):
        model(make_input_ids(1, 1), cache=cache, depth=7)


@pytest.mark.slow
def test_sampled_depths_cover_their_range_and_sweep_passes_it(train, tmp_path, monkeypatch):
    depths = []
    transform = GDRModel.transform

    def record_depth(model, hidden_states, step):
        if model.training:
            depths.append(step.depth)
        return transform(model, hidden_states, step)

    monkeypatch.setattr(GDRModel, "transform", record_depth)
    train("gdr-b", tmp_path / "run", steps=16, set={"max_sampled_depth": 4, "batch_size": 1})
    assert set(depths) == {1, 2, 3, 4}

    monkeypatch.setattr("slmzoo.studies.depth_sweep.TIMINGS", 1)
    result = slmzoo.study("depth", tmp_path / "run", slmzoo.Texts([DOCUMENTS[-1][:40]]), out=tmp_path / "depth")
    assert result["trained_depth"] == 4
    assert [row["depth"] for row in result["depths"]] == list(range(1, 9))
    flops = torch.tensor([row["forward_flops_per_token"] for row in result["depths"]])
    assert flops.diff().min() == flops.diff().max() > 0
    assert {"flops.svg", "depth.svg", "depths.csv"} <= {path.name for path in (tmp_path / "depth").iterdir()}
    assert slmzoo.generate(tmp_path / "run", "The", depth=8, max_new_tokens=2).startswith("The")


def test_sampled_depth_needs_loop(train, tmp_path):
    with pytest.raises(slmzoo.UsageError, match="max_sampled_depth needs a looped"):
        train("gdr-a", tmp_path, set={"max_sampled_depth": 2})
