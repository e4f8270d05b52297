"""What makes the fast recipe fast must not change what it computes."""

import numpy as np
import pytest
import slmzoo
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from slmzoo.modeling.linear import Linear
from slmzoo.modeling.loss import compute_linear_cross_entropy, sum_cross_entropy
from slmzoo.records.schema import TrainingBudget
from slmzoo.training import chunked_attention
from slmzoo.training import compile as compiling
from slmzoo.training.cooccurrence_init import initialize_embeddings
from slmzoo.training.induction_init import initialize_induction_heads
from slmzoo.training.overrides import make_config
from slmzoo.training.pretrain import initialize_model
from slmzoo.training.recipes import Recipe
from testing_utils import (
    PRESETS,
    TRANSFORMERS,
    VOCAB_SIZE,
    assert_close,
    build_random_model,
    collect_gradients,
    make_input_ids,
)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_chunked_attention_matches_sdpa_gradients(name, monkeypatch):
    monkeypatch.setattr(chunked_attention, "QUERY_CHUNK_SIZE", 6)
    model = build_random_model(name).train()
    ids = make_input_ids(3, 20)
    mask = torch.ones(3, 20, dtype=torch.long)
    results = []
    mask[1, 15:] = 0
    for implementation in ("sdpa", chunked_attention.CHUNKED_ATTENTION):
        model.config._attn_implementation = implementation
        model(ids, mask, labels=ids).loss.backward()
        results.append(collect_gradients(model))
    assert_close(*results)


@pytest.mark.parametrize("scale", [1, 300])
def test_chunked_loss_holds_where_probability_underflows_or_target_is_ignored(scale):
    torch.manual_seed(0)
    head = Linear(8, 70, bias=False)
    hidden_states = scale * torch.randn(2, 9, 8)
    targets = torch.randint(70, (2, 9))
    targets[0, 3] = -100
    # Past 87 nats, a token's loss lacks the entropy of its prediction.
    tolerance = 1e-4 if scale == 1 else 1e-3
    assert_close(
        compute_linear_cross_entropy(head, hidden_states, targets),
        sum_cross_entropy(head(hidden_states), targets),
        tolerance,
    )


def test_large_products_are_same_without_gradients():
    layer = Linear(96, 300)
    rows = torch.randn(5, 96, 40).mT
    with torch.no_grad():
        assert_close(layer(rows), F.linear(rows, layer.weight, layer.bias), 1e-5)


@pytest.mark.parametrize("name", ["c4-gpt-mini", "sprint"])
def test_warm_start_puts_interchangeable_tokens_together(name):
    random = np.random.default_rng(0)
    model = build_random_model(name)
    # Tokens 0 to 9, 10 to 19 and 20 to 29 take turns, and the rest never occur.
    text = np.arange(30_000) % 3 * 10 + random.integers(10, size=30_000)
    unseen = model.lm_head.weight[30:].clone()
    initialize_embeddings(model, text, 0)
    for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
        alike = F.cosine_similarity(weight[:30, None], weight[:30], -1)
        groups = torch.arange(30) // 10
        assert alike[groups[:, None] == groups].min() > alike[groups[:, None] != groups].max()
    assert torch.equal(model.lm_head.weight[30:], unseen)


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=2, max_size=60), st.sampled_from(["sprint", "gdr-a"]))
def test_warm_start_is_finite_on_any_text(text, name):
    model = build_random_model(name)
    initialize_embeddings(model, np.array(text, dtype=np.uint16), 0)
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.slow
def test_warm_start_lowers_short_runs_loss_and_is_for_new_models_only(train, text_dataset_path, tmp_path):
    warm, cold = (train("sprint", tmp_path / str(on), steps=20, set={"warm_start": on}) for on in (True, False))
    assert warm.scores["test"]["nats_per_token"] < cold.scores["test"]["nats_per_token"] - 0.1
    with pytest.raises(slmzoo.UsageError, match="warm_start"):
        slmzoo.finetune(tmp_path / "True", text_dataset_path, out=tmp_path / "tuned", set={"warm_start": True})


def test_only_long_runs_of_one_shape_compile():
    def compiles(name, budget, **changes):
        return compiling.should_compile(build_random_model(name), Recipe(**changes), budget, 4096)

    assert compiles("gdr-a", TrainingBudget(minutes=60)) and compiles("gdr-a", TrainingBudget(10**6))
    assert not compiles("gdr-a", TrainingBudget(minutes=1)) and not compiles("gdr-a", TrainingBudget(100))
    assert not compiles("gdr-a", TrainingBudget(minutes=60), packing=False) and not compiles(
        "mor-token", TrainingBudget(minutes=60)
    )


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.slow
def test_compiled_run_and_one_with_no_compiler_give_plain_weights(works, train, tmp_path, monkeypatch, capsys):
    graphs = []
    original = torch.compile

    def backend(graph, _):
        graphs.append(graph)
        if not works:
            raise OSError("no compiler")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **options: original(function, backend=backend, **options))
    monkeypatch.setattr(
        "slmzoo.training.training_session.should_compile", lambda _, recipe, *__: recipe.compile != "never"
    )
    for mode in ("never", "auto"):
        train("gdr-b", tmp_path / mode, set={"compile": mode, "validations": 2})
    assert len(graphs) == 1 and ("without compiling" in capsys.readouterr().err) != works
    assert_close(*(load_file(tmp_path / mode / "model.safetensors") for mode in ("never", "auto")))
    if not works:
        with pytest.raises(ValueError, match="compile=always, but compilation failed"):
            train("gdr-b", tmp_path / "always", set={"compile": "always"})


@pytest.mark.parametrize("name", ["c4-gpt-mini", "gdr-a", "mor"])
def test_induction_init_predicts_repeats_before_training(name):
    preset = PRESETS[name]
    random = np.random.default_rng(0)
    config = make_config(preset.model_type, preset.shape("small") | {"vocab_size": 300})
    model = initialize_model(config, 0, True).eval()
    span = torch.from_numpy(random.permutation(300)[:40])
    initialize_embeddings(model, random.integers(300, size=50_000), 0)

    def gain_on_the_repeat():
        ids = span.repeat(2)[None]
        losses = F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
        return (losses[:39].mean() - losses[40:].mean()).item()

    assert abs(gain_on_the_repeat()) < 0.2
    initialize_induction_heads(model)
    assert gain_on_the_repeat() > 1
