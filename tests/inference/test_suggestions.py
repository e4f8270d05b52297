"""Word suggestions and keystroke savings."""

import itertools
import json
import math

import numpy as np
import pytest
import slmzoo
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from slmzoo.cli.main import main
from slmzoo.evaluation.keystrokes import WordNgramSuggester, measure_keystrokes
from slmzoo.evaluation.kneser_ney import KneserNeyModel
from slmzoo.inference.suggestions import WordSuggester
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_character_tokenizer, train_sentencepiece
from slmzoo.preprocessing.words import BROKEN_CLUSTER, WORD, split_final_word
from testing_utils import DOCUMENTS, build_random_model, build_reference_model

HINDI = ["विद्यार्थी किताबें पढ़ते हैं। यह मेरी किताब है।"] * 20
TOKENIZERS = {
    "bytes": train_byte_bpe(DOCUMENTS[:10] + HINDI, 400, False),
    "prefix space": train_byte_bpe(DOCUMENTS[:10] + HINDI, 400, False, prefix_space=True),
    "pieces": train_sentencepiece(DOCUMENTS[:10] + HINDI, 450, False),
}
TYPED_TEXT = "The function returns the value, and (then) it ends.\nThe value"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the ci", ("the ", "ci")),
        ("the ", ("the ", "")),
        ("यह (विद्", ("यह (", "विद्")),
        ("है।", ("है।", "")),
        ("", ("", "")),
    ],
)
def test_split_final_word(text, expected):
    assert split_final_word(text) == expected


@torch.no_grad()
def test_scores_are_probabilities_of_whole_words():
    tokenizer = train_character_tokenizer(set("ab ."))
    model = build_reference_model("llama", len(tokenizer) - 1)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    end_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids([" ", "."])]
    context_length = len(tokenizer("ba").input_ids)

    def score_word(word):
        input_ids = torch.tensor([tokenizer(f"ba {word}").input_ids])
        logprobs = model(input_ids).logits[0].log_softmax(-1)
        word_logprob = logprobs[:-1].gather(1, input_ids[0, 1:, None])[context_length - 1 :].sum()
        return (word_logprob + logprobs[-1, end_ids].logsumexp(0)).item()

    words = ["a" + "".join(rest) for length in range(6) for rest in itertools.product("ab", repeat=length)]
    expected = dict(sorted(((word, score_word(word)) for word in words), key=lambda entry: -entry[1])[:4])
    actual = WordSuggester((model, tokenizer)).score_words("ba a", 4)
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=10)
@given(text=st.lists(st.sampled_from([" ", "\n", "the", "विद्", "कि", "।", "😀", "</s>", "é"]), max_size=6).map("".join))
def test_suggestions_are_distinct_whole_words_that_complete_text(name, text):
    tokenizer = TOKENIZERS[name]
    typed = split_final_word(text)[1]
    words = slmzoo.suggest((build_random_model("sprint", vocab_size=len(tokenizer)), tokenizer), text, n=4)
    assert 0 < len(words) == len(set(words)) <= 4
    for word in words:
        assert WORD.fullmatch(word) and word.startswith(typed) and not BROKEN_CLUSTER.search(word)


@pytest.mark.parametrize(
    ("word", "is_broken"), [("मोदीा", True), ("अ्", True), ("छन्", False), ("ज़्यादा", False), ("ที่", False)]
)
def test_broken_clusters(word, is_broken):
    assert bool(BROKEN_CLUSTER.search(word)) == is_broken


@pytest.mark.parametrize("preset", ["sprint", "mor", "gdr-b"])
def test_typing_reuses_cache_and_gives_what_fresh_suggester_gives(preset, get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory(preset))
    suggester = WordSuggester((model, tokenizer))
    lengths = []
    for end in [*range(len(TYPED_TEXT) - 22, len(TYPED_TEXT) + 1, 2), 12]:
        with model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1])):
            actual = suggester.score_words(TYPED_TEXT[:end], 3)
        suggester_without_cache = WordSuggester((model, tokenizer))
        assert actual == pytest.approx(suggester_without_cache.score_words(TYPED_TEXT[:end], 3), abs=1e-3)
    assert sum(length > 1 for length in lengths) <= 3


def test_text_beyond_context_and_names_get_suggestions(get_trained_directory, capsys):
    assert len(slmzoo.suggest(get_trained_directory("gdr-b"), " ".join(DOCUMENTS) + " the ")) == 3
    main(["suggest", str(get_trained_directory("names-gru")), "--prompt", "co", "-n", "2"])
    words = capsys.readouterr().out.split()
    assert len(words) == 2 and all(word.startswith("co") for word in words)
    assert slmzoo.suggest(get_trained_directory("gdr-b"), "x" * 100) == []
    with pytest.raises(slmzoo.UsageError, match="n must be from 1 to 20"):
        slmzoo.suggest(get_trained_directory("gdr-b"), "The", n=0)


def test_changed_weights_are_not_served_from_cache(get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory("gdr-b"))
    before = slmzoo.suggest((model, tokenizer), "The ")
    with torch.no_grad():
        model.model.norm.weight.neg_()
    assert slmzoo.suggest((model, tokenizer), "The ") != before


@pytest.mark.slow
def test_export_suggests_as_its_model_does(get_trained_directory, tmp_path):
    directory = get_trained_directory("sprint")
    export = slmzoo.export(directory, "onnx", tmp_path / "export", precision="f32")
    expected, actual = (WordSuggester(slmzoo.load(source)) for source in (directory, export))
    for end in range(0, len(TYPED_TEXT), 3):
        assert actual.score_words(TYPED_TEXT[:end], 3) == pytest.approx(
            expected.score_words(TYPED_TEXT[:end], 3), abs=1e-3
        )


def test_keystrokes_count_letters_that_suggestions_spare():
    def suggest_words(text):
        return ["hello"] if not text else ["world"] if text.endswith("wo") else []

    metrics = measure_keystrokes(suggest_words, ["hello world. No"])
    # "hello " takes one keystroke in place of six, and "world" three in place of five.
    assert (metrics.savings, metrics.top3_accuracy, metrics.words) == (7 / 15, 1 / 3, 3)


def test_word_ngram_suggests_by_context_and_prefix():
    baseline = WordNgramSuggester(["the red fox runs. a red hen sits. the red fox runs. the red hen sits. a fig"] * 3)
    assert baseline.suggest("the red fox ")[0] == "runs"
    assert baseline.suggest("the red f") == ["fox", "fig"]


def test_ngram_prediction_equals_its_scoring():
    tokens = np.random.default_rng(0).integers(6, size=500)
    ngram = KneserNeyModel(np.concatenate([[0], tokens]), 7, 0)
    sequence = [0, 3, 1, 6, 2, 2, 4, 5, 1]
    expected = np.exp(-ngram.compute_token_nats(np.array(sequence), np.array([0])))[1:]
    distributions = [ngram.predict(sequence[:end]) for end in range(1, len(sequence))]
    assert [row[token] for row, token in zip(distributions, sequence[1:], strict=True)] == pytest.approx(
        expected, rel=1e-4
    )
    assert all(math.isclose(row.sum(), 1, rel_tol=1e-4) for row in distributions)


def test_eval_reports_keystrokes_beside_word_ngram(get_trained_directory, tmp_path, capsys):
    (tmp_path / "typed.txt").write_text("The value of the object is the same as the name.")
    command = ["eval", str(get_trained_directory("sprint")), "--data", str(tmp_path / "typed.txt"), "--keystrokes"]
    main([*command, "--json"])
    result = json.loads(capsys.readouterr().out)["keystrokes"]
    assert result["words"] == result["baseline"]["words"] == 11
    assert 0 < result["savings"] < 1 and 0.3 < result["baseline"]["savings"] < 1
    main(command)
    assert f"A word 5-gram's save {result['baseline']['savings']:.1%}" in capsys.readouterr().out
