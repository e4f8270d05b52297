"""Configs reject values of the wrong type or range."""

import math

import pytest
import slmzoo
from transformers import AutoConfig, AutoModelForCausalLM


@pytest.mark.parametrize(
    ("preset", "name", "value"),
    [
        ("sprint", "norm_eps", -1),
        ("sprint", "norm_eps", math.nan),
        ("sprint", "rope_theta", -5),
        ("sprint", "hidden_act", "rleu"),
        ("sprint", "hidden_size", True),
        ("sprint", "pair_embeddings", 1.5),
        ("gdr-a", "use_loop", "no"),
        ("gdr-d", "scalar_momentum", 2),
        ("gdr-d", "grade_sizes", "8,32,32,8"),
        ("mor", "routing", "random"),
        ("mor", "router_loss_weight", -0.1),
        ("names-cnn", "hidden_dropout", 1.5),
        ("names-mlp", "batch_norm", 1),
    ],
)
def test_config_rejects_invalid_field(preset, name, value):
    (model_type,) = (entry.model_type for entry in slmzoo.list() if entry.name == preset)
    with pytest.raises(ValueError, match=name):
        AutoConfig.for_model(model_type, **{name: value})


def test_from_pretrained_rejects_invalid_override(get_trained_directory):
    with pytest.raises(ValueError, match="use_loop"):
        AutoModelForCausalLM.from_pretrained(get_trained_directory("gdr-b"), use_loop="no")


def test_train_rejects_invalid_dropout(train, tmp_path):
    with pytest.raises(slmzoo.UsageError, match="hidden_dropout must be at least 0 and below 1"):
        train("names-cnn", tmp_path, set={"hidden_dropout": 1.5})
