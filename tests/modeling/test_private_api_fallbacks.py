"""Checkpoints outlive libraries: each private name that we use is taken away in turn."""

import ast
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from slmzoo.modeling import linear
from slmzoo.modeling.causal_lm import ZooForCausalLM
from testing_utils import build_random_model, make_input_ids
from transformers import GenerationMixin


def raise_attribute_error(*_):
    raise AttributeError


def test_shipped_code_overrides_no_private_method():
    directory = Path(linear.__file__).parent
    defined = {
        node.name
        for path in directory.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
    }
    inherited = {
        name for cls in ZooForCausalLM.__mro__ if cls.__module__.startswith("transformers") for name in vars(cls)
    }
    # Despite its underscore, this one is how Transformers asks every model to be written.
    assert {name for name in defined & inherited if name.startswith("_") and not name.endswith("__")} == {
        "_init_weights"
    }


@pytest.mark.parametrize("operator", [raise_attribute_error, lambda *_: torch.zeros(1, 2, 2), lambda only_one: None])
def test_without_onednns_operator_products_are_torchs_own(operator, monkeypatch, request):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator)
    linear.has_onednn.cache_clear()
    request.addfinalizer(linear.has_onednn.cache_clear)
    layer = linear.Linear(256, 256)
    rows = torch.randn(64, 256)
    with torch.no_grad():
        assert torch.equal(layer(rows), F.linear(rows, layer.weight, layer.bias))


def test_without_custom_generate_decoding_takes_stock_loop(monkeypatch):
    model = build_random_model("gdr-a")
    ids = make_input_ids(1, 5)
    original = GenerationMixin.generate
    expected = model.generate(ids, max_new_tokens=8)

    def generate(self, inputs, generation_config, max_new_tokens):
        return original(self, inputs, generation_config, max_new_tokens=max_new_tokens)

    monkeypatch.setattr(GenerationMixin, "generate", generate)
    assert torch.equal(model.generate(ids, max_new_tokens=8), expected)


@pytest.mark.parametrize(
    ("module", "table"),
    [
        ("transformers.models.auto.modeling_auto", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"),
        ("peft.utils.constants", "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING"),
    ],
)
def test_without_librarys_table_model_still_builds_and_saves(module, table, monkeypatch):
    pytest.importorskip(module)
    model = build_random_model("gdr-a")
    monkeypatch.delattr(sys.modules[module], table)
    assert type(model)(model.config).config.to_dict()["model_type"] == "gdr"
