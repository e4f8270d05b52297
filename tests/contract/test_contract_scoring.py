"""The scoring rule, against a slow reference and lm-evaluation-harness's metrics."""

import json
import math

import pytest
import slmzoo
import torch
from slmzoo.evaluation.perplexity import score_documents
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_character_tokenizer
from testing_utils import DEVICE, VOCAB_SIZE, build_random_model, every_architecture, make_input_ids, read_texts
from transformers import AutoModelForCausalLM, CohereConfig

# One, two and three bytes a character, so that bytes and tokens cannot be confused.
ALPHABET = "abcdefghijklmnopqrstuvwxyz0123456789éकि"
TOKENIZER = train_character_tokenizer(set(ALPHABET))
WIDTH = 8


def make_text(length):
    return TOKENIZER.decode(make_input_ids(1, length, seed=length)[0])


def compute_reference_loss(model, text):
    """One forward pass for each token, with the context that the harness's windows give it."""
    ids = TOKENIZER(text)["input_ids"] + [0] * getattr(model.config, "character_level", False)
    total = 0.0
    for target in range(1, len(ids)):
        window_end = min(math.ceil(target / WIDTH) * WIDTH, len(ids) - 1)
        context = torch.tensor([ids[max(0, window_end - WIDTH) : target]], device=DEVICE)
        total -= model(context).logits[0, -1].log_softmax(-1)[ids[target]].item()
    return total, len(ids) - 1


@pytest.mark.on_device
@every_architecture
def test_scores_match_slow_reference_at_any_batch_size(name):
    model = build_random_model(name)
    texts = [make_text(length) for length in (1, WIDTH - 1, WIDTH, WIDTH + 1, 3 * WIDTH + 5)]
    nats, count = map(sum, zip(*(compute_reference_loss(model, text) for text in texts), strict=True))
    for batch_tokens in (1, 20, 4096):
        score = score_documents(model, TOKENIZER, texts, context=WIDTH, batch_tokens=batch_tokens)
        assert (score["tokens"], score["bytes"]) == (count, len("".join(texts).encode()))
        assert score["nats_per_token"] == pytest.approx(nats / count, abs=1e-4)
        assert score["bits_per_byte"] == pytest.approx(nats / math.log(2) / score["bytes"], abs=1e-4)
        assert not score["lossy_tokenizer"]


@pytest.mark.on_device
@every_architecture
def test_uniform_model_scores_its_vocabulary_size(name):
    model = build_random_model(name)
    for weight in model.parameters():
        weight.data.zero_()
    assert score_documents(model, TOKENIZER, [make_text(100)])["perplexity"] == pytest.approx(VOCAB_SIZE, rel=1e-4)


def test_model_that_scales_its_logits_is_scored_by_them():
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CohereConfig(vocab_size=VOCAB_SIZE, logit_scale=9.0, eos_token_id=0, **shape)
    model = AutoModelForCausalLM.from_config(config).eval()
    text = make_text(20)
    assert score_documents(model, TOKENIZER, [text], context=WIDTH).nats == pytest.approx(
        compute_reference_loss(model, text)[0], rel=1e-5
    )


def test_lossy_tokenizer_is_named_and_bytes_are_sources():
    tokenizer = train_byte_bpe(["some text"], 259, published=True)
    score = score_documents(build_random_model("c4-gpt-mini", vocab_size=259), tokenizer, ["\ufb01ne", "fine"])
    assert (score["lossy_tokenizer"], score["lossy_documents"], score["bytes"], score["tokens"]) == (True, 1, 9, 8)


@pytest.mark.parametrize(
    ("file", "count", "expected"),
    [("flores_dev_en", 100, (2796, 13305, 1.2498)), ("wikitext2_raw_test", 2, (6779, None, 1.2258))],
)
@pytest.mark.slow
def test_distilgpt2_scores_match_lm_eval(shared, file, count, expected):
    path = shared / "data" / f"{file}.jsonl.gz"
    score = slmzoo.eval("distilbert/distilgpt2", path, limit=count)
    assert score["tokens"] == expected[0]
    assert score["bytes"] == (expected[1] or len("".join(read_texts(path, count)).encode()))
    assert score["bits_per_byte"] == pytest.approx(expected[2], abs=6e-5)


def test_models_are_ranked_by_bits_per_byte_not_perplexity(get_trained_directory, train, text_dataset_path, tmp_path):
    train("c4-gpt-mini", tmp_path / "bytes", steps=1, set={"vocab_size": 259, "warm_start": False})
    best, worst = slmzoo.compare([tmp_path / "bytes", get_trained_directory("c4-gpt-mini")], text_dataset_path, limit=5)
    assert best["bits_per_byte"] < worst["bits_per_byte"] and best["perplexity"] > worst["perplexity"]
    assert json.dumps(best)
