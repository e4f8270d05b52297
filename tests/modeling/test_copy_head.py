"""The copy head, beyond the contract that `sprint` takes it through, and the sampled softmax."""

import json

import pytest
import slmzoo
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.inference.onnx.config import build_onnx_config, read_onnx_config, to_config_dict
from slmzoo.modeling.copy_head import find_successors
from slmzoo.modeling.linear import Linear
from slmzoo.modeling.loss import IGNORE_INDEX, compute_linear_cross_entropy
from slmzoo.preprocessing.text_mode import COPYING_PROSE, get_text_mode
from slmzoo.training.calibration import calibrate_model
from testing_utils import DOCUMENTS, assert_close, build_random_model, collect_gradients, get_cache, make_input_ids
from transformers import StaticCache, pipeline

FAMILIES = ["sprint", "mor", "mor-token", "gdr-d", "c4-gpt-mini"]


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_mixture_is_normalized_and_equal_when_cached_padded_or_packed(name):
    # A sliding window would count the padding between tokens.
    model = build_random_model(name, copy_head=True, **({"attention_window": None} if name == "sprint" else {}))
    input_ids = make_input_ids(2, 20) % 5 + 1
    expected = model(input_ids, use_cache=False).logits
    assert_close(expected.exp().sum(-1), torch.ones(2, 20))
    assert not torch.allclose(
        expected, model.lm_head(model.model(input_ids).last_hidden_state).log_softmax(-1), atol=0.01
    )
    for cache in (None, StaticCache(model.config, max_cache_len=32)):
        pieces = []
        for chunk in input_ids.split([7, 1, 1, 11], 1):
            output = model(chunk, use_cache=True, cache=cache)
            cache = get_cache(output)
            pieces.append(output.logits)
        assert_close(torch.cat(pieces, 1), expected)

    is_real = torch.tensor([False] * 2 + [True] * 9 + [False] * 3 + [True] * 11)
    padded = torch.ones(2, 25, dtype=torch.long).masked_scatter(is_real, input_ids)
    assert_close(model(padded, attention_mask=is_real.expand(2, -1)).logits[:, is_real], expected)
    positions = torch.arange(20).repeat(2).expand(2, -1)
    assert_close(model(input_ids.repeat(1, 2), position_ids=positions).logits[:, 20:], expected)


@torch.no_grad()
def test_mixture_follows_its_formula():
    model = build_random_model("sprint")
    input_ids = make_input_ids(1, 12) % 3 + 1
    states = model.model(input_ids).last_hidden_state[0]
    keys = states + model.copy_head.state_proj(states)
    sharpness, log_weight = model.copy_head.gate(states[-1])
    expected = model.lm_head(states[-1]).softmax(-1)
    for index in range(11):
        similarity = F.cosine_similarity(keys[-1], keys[index], 0)
        expected[input_ids[0, index + 1]] += (24 * sharpness.sigmoid() * (similarity - 1) + log_weight).exp()
    assert_close(model(input_ids).logits[0, -1].exp(), expected / expected.sum())


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_successor_is_next_real_token(flags):
    real_indices = [index for index, flag in enumerate(flags) if flag]
    successors = dict(zip(real_indices, real_indices[1:], strict=False))
    expected = [successors.get(index, len(flags)) for index in range(len(flags))]
    assert find_successors(torch.tensor([flags]))[0].tolist() == expected


@pytest.mark.parametrize("name", ["gdr-b", "c4-gpt-mini"])
def test_copy_head_is_never_dropped_by_export(name, train, tmp_path):
    train(name, tmp_path / "run", steps=1, set={"copy_head": True})
    with pytest.raises(slmzoo.UsageError, match="what a copy head does"):
        slmzoo.export(tmp_path / "run", "transformers", tmp_path / "export")


def test_trl_lowers_loss_of_mixture_and_gives_every_weight_gradient(get_trained_directory, tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    model, tokenizer = slmzoo.load(get_trained_directory("sprint"))
    texts = [text[:200] for text in DOCUMENTS[:4]]
    input_ids = tokenizer(texts[0], return_tensors="pt").input_ids
    loss_before = model(input_ids, labels=input_ids).loss.item()
    arguments = trl.SFTConfig(tmp_path, max_steps=8, learning_rate=3e-3, use_cpu=True, bf16=False, disable_tqdm=True)
    dataset = datasets.Dataset.from_dict({"text": texts})
    trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer).train()
    assert model.eval()(input_ids, labels=input_ids).loss < loss_before - 0.2
    model.train().model(input_ids).last_hidden_state.sum().backward()
    assert all(weight.grad is not None for weight in model.copy_head.parameters())


def test_calibration_repairs_overconfident_gate(get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory("sprint"))
    model.copy_head.gate.bias.data[1] += 4

    def score_unseen_text():
        return slmzoo.eval((model, tokenizer), slmzoo.Texts(DOCUMENTS[20:30]))["nats_per_token"]

    loss_before = score_unseen_text()
    calibrate_model(model, tokenizer, DOCUMENTS[:10])
    assert score_unseen_text() < loss_before - 0.1


def test_sampled_softmax_estimates_loss_and_gradient():
    torch.manual_seed(0)
    head = Linear(16, 4096, bias=False)
    hidden_states = torch.randn(1500, 16, requires_grad=True)
    targets = (4096 ** torch.rand(1500)).long() - 1
    targets[::7] = IGNORE_INDEX
    copied = torch.rand(1500) / 4096
    expected = compute_linear_cross_entropy(head, hidden_states, targets, copied)
    expected.backward()
    expected_gradient = collect_gradients(head)["weight"]
    estimates = torch.stack(
        [compute_linear_cross_entropy(head, hidden_states, targets, copied, True) for _ in range(20)]
    )
    estimates.mean().backward()
    assert estimates.std() > 0
    assert estimates.mean().item() == pytest.approx(expected.item(), rel=1e-3)
    assert F.cosine_similarity(head.weight.grad.flatten(), expected_gradient.flatten(), 0) > 0.99


def test_sampled_softmax_ends_before_run_does(train, tmp_path, monkeypatch):
    calls = []
    original = slmzoo.modeling.loss.compute_sampled_cross_entropy
    monkeypatch.setattr(
        "slmzoo.modeling.loss.compute_sampled_cross_entropy", lambda *arguments: calls.append(1) or original(*arguments)
    )
    train("sprint", tmp_path, steps=10, set={"vocab_size": 2048, "sampled_softmax": 0.7})
    assert len(calls) == 7


def test_copy_head_is_sampled_unsharpened_also_by_pipeline_and_export(get_trained_directory, tmp_path):
    directory = get_trained_directory("sprint")
    model, tokenizer = slmzoo.load(directory)
    expected = slmzoo.generate((model, tokenizer), "The", temperature=1, top_k=200, seed=0, max_new_tokens=20)
    assert slmzoo.generate((model, tokenizer), "The", seed=0, max_new_tokens=20) == expected
    generator = pipeline("text-generation", str(directory))
    outputs = []
    for options in ({}, {"temperature": 1.0}, {"temperature": 0.7}):
        torch.manual_seed(0)
        outputs.append(generator("The", max_new_tokens=30, **options))
    assert outputs[0] == outputs[1] != outputs[2]
    (tmp_path / "config.json").write_text(json.dumps(to_config_dict(build_onnx_config(model, 128), (1, 8))))
    assert get_text_mode(read_onnx_config(tmp_path)) == get_text_mode(model.config) == COPYING_PROSE
