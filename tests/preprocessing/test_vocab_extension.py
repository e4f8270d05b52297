"""New tokens for a pretrained model."""

import functools
from types import SimpleNamespace

import pytest
import slmzoo
import torch
from chat_helpers import build_chat_base_model
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.preprocessing.tokenization import encode_texts, wrap_backend
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from slmzoo.preprocessing.vocab_extension import extend_tokenizer, require_extendable
from slmzoo.records.schema import TrainingBudget
from slmzoo.training.embedding_resize import resize_embeddings, split_into_old_tokens
from slmzoo.training.finetune import fit_batch_size_to_budget
from testing_utils import DOCUMENTS, read_texts
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

KINDS = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "own bytes", "own pieces"]
OTHER_SCRIPTS = st.text(st.characters(max_codepoint=0x8FF) | st.sampled_from("ঢাকায় தமிழ் 中文 😀 's"))


@pytest.fixture(scope="module")
def extended(shared, tmp_path_factory):
    @functools.cache
    def model_and_tokenizer(kind):
        fit = {"own bytes": train_byte_bpe, "own pieces": train_sentencepiece}.get(kind)
        old = fit(DOCUMENTS[:40], 600, False) if fit else AutoTokenizer.from_pretrained(kind)
        old.add_tokens(["<added>"], special_tokens=True)
        directory = tmp_path_factory.mktemp("extended")
        extend_tokenizer(old, read_texts(shared / "data/flores_dev_ne.jsonl.gz", 300), 500).save_pretrained(directory)
        build_chat_base_model("gpt2" if "gpt2" in kind else "llama").config.save_pretrained(directory)
        return old, AutoTokenizer.from_pretrained(directory)

    return model_and_tokenizer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_old_ids_stay_and_every_new_token_is_reached(kind, extended, shared):
    old, new = extended(kind)
    assert old.get_vocab().items() < new.get_vocab().items() and len(new) == len(old) + 500
    assert old.special_tokens_map == new.special_tokens_map
    for index, pieces in split_into_old_tokens(old, new).items():
        assert [token.id for token in new.backend_tokenizer.model.tokenize(new.convert_ids_to_tokens(index))] == [index]
        assert old.decode(pieces) == new.decode([index])
    unseen = read_texts(shared / "data/flores_dev_ne.jsonl.gz")[700:]
    before, after = (sum(map(len, encode_texts(tokenizer, unseen))) for tokenizer in (old, new))
    assert after < 0.5 * before
    # Without a change to GPT-2's pattern, no token could hold a letter and its vowel sign.
    assert len(new.tokenize(" भएको")) <= 2


@pytest.mark.parametrize("kind", KINDS)
@given(text=OTHER_SCRIPTS, mixed=st.text(st.sampled_from("नेपाली ्ँ।\u200da1'\n😀")))
def test_other_scripts_keep_their_ids_and_nothing_is_lost(kind, extended, text, mixed):
    old, new = extended(kind)
    assert encode_texts(new, [text]) == encode_texts(old, [text])
    assert new.decode(encode_texts(new, [mixed])[0]) == mixed


def test_other_tokenizers_are_rejected_by_name():
    for model in (models.WordPiece({"a": 0}), models.Unigram([("a", 0.0)], 0, False), models.BPE({"a": 0}, [])):
        with pytest.raises(slmzoo.UsageError, match=f"this tokenizer is {type(model).__name__}"):
            require_extendable(wrap_backend(Tokenizer(model), "</s>", "</s>"))


def test_new_rows_start_as_mean_of_their_pieces(extended):
    old, new = extended("own bytes")
    model = build_chat_base_model("llama", len(old))
    before = [layer.weight.clone() for layer in (model.model.embed_tokens, model.lm_head)]
    last = resize_embeddings(model, old, new)[-1]
    for first, layer in zip(before, (model.model.embed_tokens, model.lm_head), strict=True):
        assert torch.equal(layer.weight[: len(old)], first)
        assert torch.allclose(layer.weight[last], first[split_into_old_tokens(old, new)[last]].mean(0))


@pytest.mark.parametrize(("name", "lora", "max_ratio"), [("sprint", False, 0.6), ("gdr-b", True, 0.5)])
@pytest.mark.slow
def test_run_is_measured_against_base_as_it_was(name, lora, max_ratio, get_trained_directory, shared, tmp_path, capsys):
    data = shared / "data/flores_dev_ne.jsonl.gz"
    settings = {"samples": 0, "score_chars": 2000, "validations": 1}
    plain = slmzoo.finetune(get_trained_directory(name), data, out=tmp_path / "plain", max_steps=1, set=settings)
    assert "--extend-vocab" in capsys.readouterr().err
    options = {"out": tmp_path / "run", "lora": lora, "extend_vocab": 300, "max_steps": 10, "set": settings}
    record = slmzoo.finetune(get_trained_directory(name), data, **options)
    assert "With 300 new tokens" in capsys.readouterr().err
    assert record.base_scores["test"].bits_per_byte == pytest.approx(plain.base_scores["test"].bits_per_byte)
    assert record.scores["test"].bits_per_byte < max_ratio * plain.scores["test"].bits_per_byte
    model, tokenizer = slmzoo.load(tmp_path / "run")
    assert model.config.vocab_size == len(tokenizer) == 1324 and record.parameters == model.num_parameters()
    assert slmzoo.finetune(get_trained_directory(name), data, out=tmp_path / "run", max_steps=12).training.steps == 12


def test_finetune_reports_regression_from_base(get_trained_directory, text_dataset_path, tmp_path, capsys):
    from slmzoo.cli.main import main

    settings = [f"--set={setting}" for setting in ("learning_rate=0.3", "samples=0", "score_chars=2000")]
    main(
        [
            "finetune",
            str(get_trained_directory("gdr-b")),
            f"--data={text_dataset_path}",
            f"--out={tmp_path}",
            "--max-steps=2",
            *settings,
        ]
    )
    assert "WORSE than its base" in capsys.readouterr().out
    assert "made this model worse" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_large_model_with_little_time_gets_smaller_batches(monkeypatch):
    monkeypatch.setattr("slmzoo.training.finetune.get_training_speed", lambda _: 2e11)
    model = SimpleNamespace(num_parameters=lambda: 135e6)
    sizes = [fit_batch_size_to_budget(TrainingBudget(minutes=minutes), model, 512) for minutes in (0.1, 15, 45, 600)]
    assert sizes == [1, 2, 4, 8] and fit_batch_size_to_budget(TrainingBudget(10), model, 512) == 8
