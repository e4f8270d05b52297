"""Published sizes and recipes."""

import math

import pytest
import slmzoo
import torch
from slmzoo.modeling.registry import LANGUAGE_MODELS
from slmzoo.presets.registration import list_export_formats
from slmzoo.training.optimizers import MuonAdamW, make_optimizer, orthogonalize_update
from slmzoo.training.pretrain import initialize_model
from testing_utils import PRESETS
from transformers import AutoConfig, AutoModelForCausalLM

PARAMETERS = {
    "mor": 48_194_051,
    "gdr-a": 113_266_176,
    "gdr-b": 113_267_712,
    "gdr-c": 114_628_610,
    "gdr-d": 114_630_146,
    "gdr-d-nogeo": 114_630_146,
    "hindi-gpt": 27_882_176,
    "nepali-gpt": 27_882_176,
    "hindi-gpt-16k": 25_860_480,
    "nepali-gpt-16k": 25_860_480,
    "c4-gpt-mini": 44_909_056,
}
# Rate, second beta, decay, sequences and tokens a step, steps, warm-up steps, curve, and the share it ends at.
PUBLISHED = {
    "mor": (3e-4, 0.999, 0.01, 32, 32 * 384, 4686, 500, "linear", 0.0),
    "gdr": (3e-4, 0.95, 0.1, 64, 65_536, 7630, 400, "cosine", 0.1),
    "hindi": (3e-3, 0.95, 0.1, 64, 32_768, 15_500, 750, "cosine", 0.1),
    "nepali": (3e-3, 0.95, 0.1, 64, 32_768, 15_500, 750, "cosine", 0.1),
    "c4": (6e-4, 0.95, 0.1, 64, 32_768, 6220, 311, "cosine", 0.0),
}


def get_preset_config(name, size):
    return AutoConfig.for_model(PRESETS[name].model_type, **PRESETS[name].shape(size))


def count_preset_parameters(name, size):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(get_preset_config(name, size)).num_parameters()


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_counts(name):
    assert count_preset_parameters(name, "paper") == PARAMETERS[name]
    assert count_preset_parameters(name, "tiny") < 1e6 < count_preset_parameters(name, "small") < 1e7


@pytest.mark.parametrize(("name", "count"), [("mor-token", 47_801_348), ("sprint", 103_056_142)])
def test_our_own_presets_have_documented_sizes(name, count):
    assert count_preset_parameters(name, "paper") == count
    assert count_preset_parameters(name, "tiny") < 1e6 < count_preset_parameters(name, "small") < 1e7


def test_ladder_sizes_match_reference():
    assert count_preset_parameters("names-neural-bigram", "small") == 27 * 27
    assert count_preset_parameters("names-mlp", "small") == 11_897
    assert count_preset_parameters("names-cnn", "small") == pytest.approx(76_000, rel=0.02)
    assert count_preset_parameters("names-transformer", "small") == pytest.approx(200_000, rel=0.05)


@pytest.mark.parametrize("name", PARAMETERS)
def test_published_recipes(name):
    learning_rate, beta2, decay, sequences, tokens, steps, warmup, curve, floor = PUBLISHED[name.split("-")[0]]
    recipe = PRESETS[name].recipe("published", "paper")
    model = AutoModelForCausalLM.from_config(get_preset_config(name, "tiny"))
    optimizer = make_optimizer(model, recipe, torch.float32)
    assert type(optimizer) is torch.optim.AdamW and recipe.max_grad_norm == 1 and not recipe.zero_init
    for group in optimizer.param_groups:
        assert group["betas"] == (0.9, beta2)
        assert all(group["weight_decay"] == decay * (weight.ndim >= 2) for weight in group["params"])
    length = recipe.sequence_length or get_preset_config(name, "paper").max_position_embeddings
    assert (recipe.batch_size, recipe.batch_size * length, recipe.packing) == (sequences, tokens, name != "mor")
    for step in range(0, steps, 7):
        x = (step - warmup) / (steps - warmup)
        height = 1 - x if curve == "linear" else (1 + math.cos(math.pi * x)) / 2
        expected = (step + 1) / warmup if step < warmup else floor + (1 - floor) * height
        assert recipe.compute_learning_rate(step / steps, 1 / steps) == pytest.approx(learning_rate * expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", PARAMETERS)
def test_paper_presets_take_published_steps(name, text_dataset_path, tmp_path):
    # Short rows keep this to seconds on a CPU; the test above checks the full batch.
    quick = {"batch_size": 2, "sequence_length": 48, "samples": 0, "validations": 0, "score_chars": 1}
    record = slmzoo.train(
        name, text_dataset_path, out=tmp_path, size="paper", recipe="published", max_steps=3, set=quick
    )
    assert record.parameters == PARAMETERS[name] and len(record.curve) == 3
    assert record.scores["test"]["nats_per_token"] < record.curve[0]["loss"]
    for path in tmp_path.glob("*.*"):
        path.unlink()


def test_arms_start_alike_wherever_they_share_tensor():
    plain, graded, reseeded = (
        initialize_model(get_preset_config(name, "tiny"), seed, False).state_dict()
        for name, seed in (("gdr-a", 1), ("gdr-d", 1), ("gdr-a", 2))
    )
    assert all(torch.equal(weight, graded[name]) for name, weight in plain.items() if "iter_embed" not in name)
    assert not torch.equal(plain["lm_head.weight"], reseeded["lm_head.weight"])
    assert not graded["model.iter_embed.weight"].any() and not graded["model.gdr.gate_scalar"].any()


def test_gpt_residual_outputs_start_smaller():
    block = initialize_model(get_preset_config("hindi-gpt", "small"), 0, False).model.layers[0]
    layers = get_preset_config("hindi-gpt", "small").num_hidden_layers
    assert block.mlp.up_proj.weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert block.mlp.down_proj.weight.std().item() == pytest.approx(0.02 / math.sqrt(2 * layers), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_updates_are_nearly_orthogonal(dtype):
    updates = torch.randn(3, 16, 48, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 16)[:, None]
    values = torch.linalg.svdvals(orthogonalize_update(updates.to(dtype)).float())
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize("rank", [1, 3, 32])
def test_iteration_on_gram_matrix_equals_plain_one(rank):
    generator = torch.Generator().manual_seed(0)
    updates = torch.randn(4, 32, rank, generator=generator) @ torch.randn(4, rank, 128, generator=generator)
    expected = orthogonalize_update(updates.double())
    assert (orthogonalize_update(updates) - expected).norm() < 1e-3 * expected.norm()
    assert not orthogonalize_update(torch.zeros_like(updates)).any()


@pytest.mark.parametrize("name", PRESETS)
def test_list_shows_true_counts_and_exports(name):
    preset = PRESETS[name]
    assert preset.parameters == tuple(
        count_preset_parameters(name, size) for size in ("small", "paper") if size in preset.sizes
    )
    formats = list_export_formats(LANGUAGE_MODELS[preset.model_type], get_preset_config(name, "tiny"))
    assert preset.exports == (formats[:1] if preset.is_list else formats)


@pytest.mark.parametrize("name", PRESETS)
def test_every_setting_is_listed_with_its_meaning(name):
    settings = slmzoo.settings(name)
    assert all(setting.meaning for setting in settings)
    assert {"hidden_size", *vars(PRESETS[name].fast)} <= {setting.name for setting in settings}


@pytest.mark.parametrize("shape", [(48, 16), (16, 48), (32, 32)])
def test_muon_takes_steps_of_torchs_own(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    recipe = slmzoo.Recipe(learning_rate=0.02, momentum=0.9, weight_decay=0.3)
    actual, expected = (torch.nn.Parameter(start.clone()) for _ in range(2))
    optimizers = [
        MuonAdamW([{"params": [actual], "muon": True, "weight_decay": 0.3}], recipe, torch.bfloat16),
        torch.optim.Muon([expected], 0.02, weight_decay=0.3, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        actual.grad = torch.randn(shape)
        expected.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual - expected).norm() < 0.02 * (expected - start).norm()
