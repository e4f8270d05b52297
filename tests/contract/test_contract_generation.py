"""Caches, padding, causality and decoding, for every architecture."""

import pytest
import torch
import torch.nn.functional as F
from slmzoo.modeling.linear import Linear
from testing_utils import (
    DEVICE,
    TRANSFORMERS,
    assert_close,
    build_random_model,
    every_architecture,
    get_cache,
    make_input_ids,
)
from transformers import DynamicCache, StaticCache

pytestmark = pytest.mark.on_device
CACHES = {
    "own": lambda config: None,
    "bare": lambda config: DynamicCache(),
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, max_cache_len=32),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def generate_greedily(model, ids, **options):
    return model.generate(ids, **{"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0} | options)


def test_random_router_chooses_mixed_depths():
    depths = build_random_model("mor")(make_input_ids(4, 24)).depths
    assert set(depths.flatten().tolist()) == {1, 3, 5}
    assert (depths.diff() > 0).any() and (depths.diff() < 0).any()


@every_architecture
@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("argument", ["cache", "past_key_values"])
def test_cached_logits_equal_full_ones(name, kind, argument):
    model = build_random_model(name)
    for ids, sizes in (
        (make_input_ids(1, 24, seed=2), 1),
        (make_input_ids(1, 24, seed=5), 1),
        (make_input_ids(3, 24), [5, 1, 7, 1, 10]),
    ):
        cache = CACHES[kind](model.config)
        pieces = []
        for chunk in ids.split(sizes, 1):
            output = model(chunk, use_cache=True, **{argument: cache})
            cache = get_cache(output)
            pieces.append(output.logits)
        assert_close(torch.cat(pieces, 1), model(ids, use_cache=False).logits)


def test_recursion_steps_are_computed_lazily():
    model = build_random_model("mor")
    ids = make_input_ids(2, 12)
    cache = get_cache(model(ids[:, :8], depth=1))
    assert cache.get_seq_length(model.config.num_hidden_layers + 1) == 0
    assert_close(model(ids[:, 8:], cache=cache, depth=5).logits, model(ids, depth=5).logits[:, 8:])


@every_architecture
@pytest.mark.parametrize("padding", [(5, 0), (0, 5), (2, 3)])
@pytest.mark.parametrize("use_cache", [True, False])
def test_padding_changes_nothing(name, padding, use_cache):
    model = build_random_model(name)
    ids = make_input_ids(2, 14)
    alone = model(ids, labels=ids)
    padded = F.pad(ids, padding, value=int(ids[0, 3]))
    mask = F.pad(torch.ones_like(ids), padding)
    output = model(padded, attention_mask=mask, labels=padded, use_cache=use_cache)
    real = slice(padding[0], padding[0] + 14)
    assert output.logits.isfinite().all()
    assert_close(output.logits[:, real], alone.logits)
    assert_close(output.loss, alone.loss)
    if alone.depths is not None:
        assert torch.equal(output.depths[:, real], alone.depths)
        assert_close(output.router_loss, alone.router_loss)


@every_architecture
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"use_cache": False}])
def test_left_padded_batch_generates_as_each_prompt_alone(name, options):
    model = build_random_model(name)
    ids = make_input_ids(2, 9)
    mask = torch.ones(2, 9, dtype=torch.long, device=DEVICE)
    mask[1, :4] = 0
    together = generate_greedily(model, ids, attention_mask=mask, **options)
    assert torch.equal(together[0], generate_greedily(model, ids[:1])[0])
    assert torch.equal(together[1, 4:], generate_greedily(model, ids[1:, 4:])[0])


@every_architecture
def test_logits_are_causal(name):
    model = build_random_model(name)
    ids = make_input_ids(3, 20)
    before = model(ids)
    after = model(torch.cat([ids[:, :11], make_input_ids(3, 9, seed=7)], 1))
    assert_close(after.logits[:, :11], before.logits[:, :11], 1e-5)
    assert not torch.allclose(after.logits[:, 11:], before.logits[:, 11:])
    if before.depths is not None:
        assert torch.equal(after.depths[:, :11], before.depths[:, :11])


@every_architecture
def test_beam_search_equals_its_uncached_run(name):
    model = build_random_model(name)
    ids = make_input_ids(2, 5)
    assert torch.equal(
        generate_greedily(model, ids, num_beams=3), generate_greedily(model, ids, num_beams=3, use_cache=False)
    )


@every_architecture
def test_assisted_decoding_equals_greedy(name):
    model = build_random_model(name)
    other = build_random_model("c4-gpt-mini", seed=3)
    ids = make_input_ids(1, 4).repeat(1, 3)
    for draft in (model, other):
        draft.generation_config.assistant_confidence_threshold = 0
        draft.generation_config.num_assistant_tokens = 4
    assert torch.equal(generate_greedily(model, ids, assistant_model=other), generate_greedily(model, ids))
    assert torch.equal(
        generate_greedily(model, ids, assistant_model=build_random_model(name)), generate_greedily(model, ids)
    )
    assert torch.equal(generate_greedily(other, ids, assistant_model=model), generate_greedily(other, ids))
    assert torch.equal(generate_greedily(model, ids, prompt_lookup_num_tokens=3), generate_greedily(model, ids))


@every_architecture
def test_generation_stops_at_context_or_names_it(name):
    model = build_random_model(name)
    assert generate_greedily(model, make_input_ids(1, 40), max_new_tokens=100).shape == (1, 48)
    with pytest.raises(ValueError, match="context of 48"):
        generate_greedily(model, make_input_ids(1, 48))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize("bias", [False, True])
def test_one_tokens_product_is_same_when_divided_among_threads(threads, bias, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    layer = Linear(512, 1025, bias)
    row = torch.randn(1, 1, 512)
    assert_close(layer(row), F.linear(row, layer.weight, layer.bias), 1e-5)


def test_position_table_names_its_limit():
    with pytest.raises(ValueError, match="context of 48"):
        build_random_model("c4-gpt-mini")(make_input_ids(1, 49))
    model = build_random_model("c4-gpt-mini")
    cache = get_cache(model(make_input_ids(1, 48), cache=StaticCache(model.config, max_cache_len=64)))
    with pytest.raises(ValueError, match="context of 48"):
        model(make_input_ids(1, 1), cache=cache)


@every_architecture
def test_forward_accepts_inputs_embeds_and_returns_hidden_states(name):
    model = build_random_model(name)
    ids = make_input_ids(2, 10)
    embeddings = model.get_input_embeddings()(ids)
    output = model(inputs_embeds=embeddings, output_hidden_states=True)
    assert_close(output.logits, model(ids).logits)
    assert torch.equal(output.hidden_states[0], embeddings)
    assert_close(output.hidden_states[-1], model.model(ids).last_hidden_state)
    assert torch.equal(
        model.generate(inputs_embeds=embeddings, max_new_tokens=12, pad_token_id=0),
        generate_greedily(model, ids)[:, 10:],
    )
    assert_close(model(ids, return_dict=False)[0], output.logits)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_eager_attention_equals_sdpa_and_gives_its_weights(name):
    model = build_random_model(name)
    ids = make_input_ids(2, 10)
    mask = torch.ones(2, 10, dtype=torch.long, device=DEVICE)
    mask[0, :3] = 0
    assert model.config._attn_implementation == "sdpa"
    expected = model(ids, mask).logits
    model.set_attn_implementation("eager")
    output = model(ids, mask, output_attentions=True, output_hidden_states=True)
    assert_close(output.logits[mask.bool()], expected[mask.bool()])
    assert len(output.attentions) == len(output.hidden_states) - 1 >= model.config.num_hidden_layers
    for weights in output.attentions:
        assert_close(weights[1].sum(-1), torch.ones(4, 10))
        assert not weights[1].triu(1).any()


@every_architecture
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_stays_close(name, dtype):
    model = build_random_model(name)
    ids = make_input_ids(2, 8)
    mask = torch.ones(2, 8, dtype=torch.long, device=DEVICE)
    mask[0, :2] = 0
    depth = model.config.max_depth
    expected = model(ids, mask, depth=depth).logits[mask.bool()]
    actual = model.to(dtype)(ids, mask, depth=depth).logits
    assert actual.dtype == dtype and actual.isfinite().all()
    assert (actual[mask.bool()] - expected).norm() < 0.1 * expected.norm()
    assert generate_greedily(model, ids, attention_mask=mask).shape == (2, 20)


@pytest.mark.parametrize("name", ["mor", "gdr-d"])
def test_depth_can_be_fixed_at_run_time(name):
    model = build_random_model(name)
    ids = make_input_ids(1, 6)
    assert not torch.allclose(model(ids, depth=1).logits, model(ids, depth=2).logits)
    assert torch.equal(generate_greedily(model, ids, depth=2), generate_greedily(model, ids, depth=2, use_cache=False))
    with pytest.raises(ValueError, match="`depth` must be from 1 to 64"):
        model(ids, depth=65)


def test_attention_window_masks_distant_tokens():
    model = build_random_model("sprint", num_hidden_layers=1, token_mixing=0, pair_embeddings=0, copy_head=False)
    ids = make_input_ids(1, 20)
    changed = (model(ids).logits != model(torch.cat([ids[:, :1] % 7 + 1, ids[:, 1:]], 1)).logits).any(-1)[0]
    assert changed.tolist() == [True] * 6 + [False] * 14


def test_token_shift_skips_masked_tokens():
    model = build_random_model("sprint", attention_window=None)
    ids = make_input_ids(1, 10)
    holed = torch.cat([ids[:, :5], make_input_ids(1, 3, seed=3), ids[:, 5:]], 1)
    mask = torch.ones(1, 13, dtype=torch.long, device=DEVICE)
    mask[:, 5:8] = 0
    assert_close(model(holed, mask).logits[:, 8:], model(ids).logits[:, 5:])
