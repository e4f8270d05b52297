"""Nothing is lost and nothing is silently wrong, in a run's directory or in the caller's process."""

import json
import os
import random
import re
import shutil
import stat
import threading

import numpy as np
import pytest
import slmzoo
import torch
from safetensors import SafetensorError
from slmzoo import UsageError
from slmzoo.cards.plots import smooth_curve
from slmzoo.evaluation.memorization import detect_memorized_text
from slmzoo.inference.sampling import Sampler, SamplingParams
from slmzoo.preprocessing.token_cache import find_corpus
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.records.run_record import read_record
from synthetic_text import make_sentences
from testing_utils import DOCUMENTS, build_random_model
from transformers import AutoTokenizer, PreTrainedModel


def test_damaged_checkpoint_does_not_resume(train, tmp_path):
    train("gdr-a", tmp_path)
    content = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    content[len(content) // 2] ^= 0xFF
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(UsageError, match="damaged"):
        train("gdr-a", tmp_path, steps=8)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_finished_run_that_lost_file_gets_it_back(name, train, tmp_path):
    first = train("gdr-a", tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    assert train("gdr-a", tmp_path).scores == first.scores and (tmp_path / name).read_bytes() == content
    for lost in (name, "checkpoint.pt"):
        (tmp_path / lost).unlink()
    with pytest.raises(UsageError, match="lost its checkpoint"):
        train("gdr-a", tmp_path)


def test_rejected_or_crashed_start_does_not_block_corrected_command(train, tmp_path, monkeypatch):
    for settings in ({"optimizer": "count"}, {"batch_size": 10**13}):
        with pytest.raises(UsageError):
            train("gdr-a", tmp_path / "run", set=settings)
        assert not (tmp_path / "run").exists()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("slmzoo.training.training_session.initialize_embeddings", lambda *_: 1 / 0)
        train("gdr-a", tmp_path / "run", seed=5)
    assert train("gdr-b", tmp_path / "run").settings.seed == 0


def test_run_keeps_user_files_and_uses_default_mode(train, tmp_path):
    train("gdr-a", tmp_path)
    for name in (".staging-area", "finished-4"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("mine")
    train("gdr-a", tmp_path, steps=8)
    assert {(tmp_path / name / "README.md").read_text() for name in (".staging-area", "finished-4")} == {"mine"}
    assert (
        len({stat.S_IMODE(os.stat(tmp_path / name).st_mode) for name in ("model.safetensors", "finished-4/README.md")})
        == 1
    )


def test_full_disk_at_last_save_is_named_and_same_command_finishes(train, tmp_path, monkeypatch):
    def fill_disk(*_, **__):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    with monkeypatch.context() as patch, pytest.raises(UsageError, match="make room"):
        patch.setattr(PreTrainedModel, "save_pretrained", fill_disk)
        train("gdr-a", tmp_path)
    assert train("gdr-a", tmp_path).status == "finished"


def test_tokenizer_larger_than_its_model_is_named(get_trained_directory, text_dataset_path, tmp_path):
    directory = shutil.copytree(get_trained_directory("gdr-a"), tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["one more"])
    tokenizer.save_pretrained(directory)
    for call in (
        lambda: slmzoo.eval(directory, text_dataset_path),
        lambda: slmzoo.generate(directory),
        lambda: slmzoo.finetune(directory, text_dataset_path, out=tmp_path / "tuned"),
        lambda: slmzoo.export(directory, "gguf", tmp_path / "a.gguf"),
    ):
        with pytest.raises(UsageError, match="resize_token_embeddings"):
            call()


def test_progress_lines_give_their_own_steps_loss(train, tmp_path, capsys):
    record = train("gdr-a", tmp_path, set={"validations": 4})
    printed = capsys.readouterr().err
    assert re.findall(r"  loss (\S+)", printed) == [f"{point.loss:.3f}" for point in record.curve]
    assert "Scoring the model on" in printed and "Read 200 documents" in printed


def test_large_models_final_scoring_is_bounded_unless_asked_for(text_dataset_path):
    def chars(**options):
        return resolve_train_config("c4-gpt-mini", text_dataset_path, out="unused", **options).recipe.score_chars

    if not torch.accelerator.is_available():
        assert chars(size="paper") < chars() / 4 and chars(size="paper", set={"score_chars": 10**7}) == 10**7


def test_smooth_curve_reduces_noise_and_keeps_endpoints():
    values = list(5 + np.random.default_rng(0).normal(size=100))
    calm = smooth_curve(values)
    assert np.std(calm[15:90]) < np.std(values) / 2 and (calm[0], calm[-1]) == (values[0], values[-1])


@pytest.mark.slow
def test_samples_that_quote_training_text_are_left_out(train, tmp_path):
    lines = make_sentences(45)
    # Without a copy head, the default sampling is sharp enough to recite.
    settings = {"samples": 3, "keep_best": False, "dropout": "never", "sequence_length": 64, "copy_head": False}
    record = train("sprint", tmp_path, slmzoo.Texts(lines), steps=200, set=settings)
    recited = slmzoo.generate(tmp_path, n=10, seed=0)
    assert sum(any(line[:40] in text for line in lines) for text in recited) > 3
    assert not any(line[:40] in (tmp_path / "README.md").read_text() for line in lines)
    corpus = find_corpus(record.data.fingerprint)
    trained_on = next(line for line in lines if line not in corpus.texts("test") + corpus.texts("validation"))
    texts = [f"Then {trained_on[10:]} And more.", *make_sentences(3, seed=9)]
    assert detect_memorized_text(texts, corpus.load_tokenizer(), corpus) == [True, False, False, False]


def get_rng_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


@pytest.mark.slow
def test_no_call_changes_random_state_model_or_tokenizer(train, get_trained_directory, text_dataset_path, tmp_path):
    model_and_tokenizer = model, tokenizer = slmzoo.load(get_trained_directory("mor"))
    model.train()
    tokenizer.backend_tokenizer.enable_truncation(5)
    modes = []
    model.model.norm.register_forward_hook(lambda *_: modes.append(model.training))
    before = get_rng_states(), tokenizer.backend_tokenizer.to_str()
    train("gdr-a", tmp_path / "run", set={"samples": 1})
    slmzoo.finetune(
        tmp_path / "run",
        text_dataset_path,
        out=tmp_path / "tuned",
        lora=True,
        max_steps=1,
        set={"samples": 0, "score_chars": 9},
    )
    slmzoo.export(tmp_path / "run", "transformers", tmp_path / "stock")
    slmzoo.eval(model_and_tokenizer, text_dataset_path, limit=2)
    texts = [slmzoo.generate(model_and_tokenizer, "The", seed=seed, max_new_tokens=20) for seed in (1, 1, None, None)]
    list(slmzoo.stream(model_and_tokenizer, show_depth=True, max_new_tokens=3))
    assert (get_rng_states(), tokenizer.backend_tokenizer.to_str()) == before and modes and all(modes)
    assert texts[0] == texts[1] and texts[2] != texts[3]


@pytest.mark.parametrize("stock", [False, True])
def test_scoring_leaves_other_threads_outputs_alone(stock, get_trained_directory, tmp_path):
    directory = (
        slmzoo.export(get_trained_directory("gdr-a"), "transformers", tmp_path / "stock")
        if stock
        else get_trained_directory("gdr-a")
    )
    model_and_tokenizer = model, _ = slmzoo.load(directory)
    ids = torch.arange(12, device=model.device).view(3, 4)
    matches = []
    main = threading.current_thread()
    expected = model(ids).logits

    def run_in_other_thread(*_):
        if threading.current_thread() is main:
            other = threading.Thread(target=lambda: matches.append(model(ids).logits))
            other.start()
            other.join()

    model.get_input_embeddings().register_forward_hook(run_in_other_thread)
    slmzoo.eval(model_and_tokenizer, slmzoo.Texts(DOCUMENTS[:1]))
    assert matches and all(torch.equal(logits, expected) for logits in matches)


def test_repetition_penalty_spares_start_token():
    sampler = Sampler(build_random_model("gdr-a"), SamplingParams(temperature=0, repetition_penalty=2))
    assert sampler.adjust_logits(torch.ones(3), [0, 1], []).tolist() == [1, 0.5, 1]


def test_record_has_short_repr_and_reads_as_its_json(get_trained_directory):
    record = read_record(get_trained_directory("mor"))
    stored = json.loads((get_trained_directory("mor") / "run.json").read_text())
    assert (
        len(repr(record)) < 100 and record.scores["test"]["bits_per_byte"] == stored["scores"]["test"]["bits_per_byte"]
    )
