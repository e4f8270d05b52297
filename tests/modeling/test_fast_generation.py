"""The lean decoding loop against Transformers' own."""

import pytest
import slmzoo
import torch
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.cli.main import main
from slmzoo.modeling import generation
from slmzoo.modeling.cache import CACHE_NAME
from testing_utils import assert_close, build_random_model, every_architecture, make_input_ids
from transformers import (
    DynamicCache,
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    pipeline,
)


@pytest.fixture
def feeds(monkeypatch):
    """The calls that the fast loop made."""
    calls = []
    feed = generation.DecodeState.feed
    monkeypatch.setattr(generation.DecodeState, "feed", lambda *arguments: calls.append(1) or feed(*arguments))
    return calls


def make_padded_prompts():
    mask = torch.ones(3, 7, dtype=torch.long)
    mask[1, :3] = 0
    return {"input_ids": make_input_ids(3, 7), "attention_mask": mask}


def generate_fast_and_reference(model, feeds, **options):
    options = {"max_new_tokens": 20, "pad_token_id": 0} | options
    feeds.clear()
    torch.manual_seed(0)
    plain = model.generate(**options, return_dict_in_generate=True).sequences
    assert not feeds
    torch.manual_seed(0)
    fast = model.generate(**options)
    assert feeds and not fast.is_inference() and torch.backends.mkldnn.enabled
    assert torch.equal(fast, plain)
    return fast


@every_architecture
@pytest.mark.slow
def test_fast_generate_matches_transformers_loop(name, feeds):
    model = build_random_model(name)
    generate_fast_and_reference(model, feeds, input_ids=make_input_ids(1, 5))
    free = generate_fast_and_reference(model, feeds, **make_padded_prompts())
    ended = generate_fast_and_reference(
        model, feeds, **make_padded_prompts(), eos_token_id=int(free[0, 9]), min_new_tokens=1
    )
    assert ended.shape != free.shape or not torch.equal(ended, free)
    generate_fast_and_reference(
        model, feeds, **make_padded_prompts(), repetition_penalty=1.5, no_repeat_ngram_size=2, bad_words_ids=[[3]]
    )
    generate_fast_and_reference(
        model, feeds, **make_padded_prompts(), do_sample=True, top_k=0, top_p=0.9, temperature=0.7
    )


def test_callers_cache_is_left_to_transformers_which_fills_it(feeds):
    cache = DynamicCache()
    build_random_model("sprint").generate(make_input_ids(1, 5), max_new_tokens=3, **{CACHE_NAME: cache})
    assert not feeds and cache.get_seq_length() == 7


@given(st.integers(0, 99), st.integers(1, 20), st.floats(0.3, 1), st.floats(0, 0.3))
def test_sampling_from_top_k_alone_has_same_distribution(seed, top_k, top_p, min_p):
    warpers = [TemperatureLogitsWarper(0.8), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    torch.manual_seed(seed)
    processors = LogitsProcessorList(warpers)
    scores = torch.randn(1, 12)
    expected = processors(None, scores).softmax(-1)[0]
    drawn = generation.build_sampler(processors, True)(None, scores.expand(4000, -1))
    fractions = drawn.flatten().bincount(minlength=12) / 4000
    assert not fractions[expected == 0].any()
    assert_close(fractions, expected, 0.03)


@pytest.mark.parametrize("name", ["mor", "mor-token", "gdr-d"])
def test_pipeline_passes_depth_to_fast_generate(name, get_trained_directory, feeds):
    model, tokenizer = slmzoo.load(get_trained_directory(name))
    feeds.clear()
    passes = []
    block = getattr(model.model, "recursion_layer", None) or model.model.layers[1]
    block.register_forward_hook(lambda *_: passes.append(1))
    pipeline("text-generation", model, tokenizer=tokenizer)("A", depth=2, max_new_tokens=5, min_new_tokens=5)
    assert len(feeds) == 5 and len(passes) == 10


def test_show_depth_gives_each_tokens_passes(get_trained_directory, capsys):
    model, tokenizer = slmzoo.load(get_trained_directory("mor-token"))
    model.model.router.classifier.weight.data.normal_(std=3, generator=torch.Generator().manual_seed(0))
    prompt, *pieces = slmzoo.stream(
        (model, tokenizer), "The", show_depth=True, temperature=0, max_new_tokens=12, token_healing=False
    )
    ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode("The", add_special_tokens=False)]])
    expected = model(model.generate(ids, max_new_tokens=12)).depths[0, -13:-1].tolist()
    assert prompt.depth is None and [piece.depth for piece in pieces] == expected

    main(
        [
            "generate",
            str(get_trained_directory("mor")),
            "--show-depth",
            "--depth",
            "3",
            "--max-new-tokens",
            "4",
            "--seed",
            "0",
        ]
    )
    assert "\x1b[30;48;5;229m 3 \x1b[0m 100%" in capsys.readouterr().out
    with pytest.raises(slmzoo.UsageError, match="routed"):
        slmzoo.stream(get_trained_directory("gdr-d"), show_depth=True)
