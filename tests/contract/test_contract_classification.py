"""Classification heads, for every architecture that has them."""

import pytest
import torch.nn.functional as F
from testing_utils import (
    DEVICE,
    HEADED,
    PRESETS,
    assert_close,
    build_random_model,
    collect_gradients,
    make_input_ids,
    run_python,
)
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

every_head = pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
WITHOUT_THE_PACKAGE = """
import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification
for directory in sys.argv[1:]:
    for auto, shape in ((AutoModelForSequenceClassification, (1, 3)), (AutoModelForTokenClassification, (1, 4, 3))):
        model, ids = auto.from_pretrained(directory, num_labels=3, trust_remote_code=True), torch.tensor([[1, 2, 3, 4]])
        model.save_pretrained(directory + "-head")
        again = auto.from_pretrained(directory + "-head", trust_remote_code=True)
        assert model(ids).logits.shape == shape and torch.equal(again(ids).logits, model(ids).logits)
        print("classified")
"""


def attach_head(name, auto, directory):
    body = build_random_model(name)
    body.save_pretrained(directory)
    model, report = auto.from_pretrained(directory, num_labels=3, output_loading_info=True)
    assert set(report["missing_keys"]) == {"score.weight", "score.bias"} and not report["unexpected_keys"]
    return model.to(DEVICE)


@pytest.mark.on_device
@every_head
@pytest.mark.parametrize("name", HEADED)
def test_padding_on_either_side_changes_no_label(name, auto, tmp_path):
    model = attach_head(name, auto, tmp_path)
    ids = make_input_ids(2, 9)
    model.config.pad_token_id = 0
    expected = model(ids).logits
    assert expected.std() > 1e-3
    for left, right in ((4, 0), (0, 3), (2, 2)):
        padded = F.pad(ids, (left, right))
        for mask in (padded != 0, None):
            matches = model(padded, mask).logits
            assert_close(matches if matches.ndim == 2 else matches[:, left : left + 9], expected)


@pytest.mark.on_device
@every_head
@pytest.mark.parametrize("name", HEADED)
def test_every_weight_learns_whoever_computes_loss(name, auto, tmp_path):
    model = attach_head(name, auto, tmp_path).train()
    ids = make_input_ids(4, 12)
    labels = ids[:, 0] % 3 if auto is AutoModelForSequenceClassification else ids % 3
    outside = F.cross_entropy(model(ids).logits.flatten(0, -2), labels.flatten())
    local = model(ids, labels=labels).loss
    assert (
        local >= outside - 1e-5 if model.config.is_routed else local.item() == pytest.approx(outside.item(), abs=1e-5)
    )
    for loss in (outside, local):
        loss.backward()
        matches = collect_gradients(model)
        assert matches.keys() == dict(model.named_parameters()).keys()
        assert all(gradient.any() for key, gradient in matches.items() if "router" in key or "score" in key)


@pytest.mark.for_all_architectures
@pytest.mark.slow
def test_heads_load_and_save_without_package(tmp_path):
    names = {PRESETS[name].model_type: name for name in HEADED}.values()
    for name in names:
        build_random_model(name).save_pretrained(tmp_path / name)
    output = run_python(WITHOUT_THE_PACKAGE, *(tmp_path / name for name in names), cwd=tmp_path)
    assert output.count("classified") == 2 * len(names)
