"""Training runs: directories, data, budgets, resuming and failure."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import slmzoo
import torch
from safetensors.torch import load_file
from slmzoo import UsageError
from slmzoo.modeling.layers import MLP
from slmzoo.preprocessing.token_cache import build_or_load_corpus
from slmzoo.presets.registry import PRESETS
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.records.run_directory import lock_directory
from slmzoo.records.run_record import read_record, to_json_dict
from slmzoo.runtime.errors import SignalInterrupt
from slmzoo.training import callbacks, memory, run_trainer
from slmzoo.training.dataset import StepBatchDataset
from synthetic_text import make_sentences
from testing_utils import DOCUMENTS, TEXT, assert_close
from transformers import EarlyStoppingCallback, TrainerCallback


def load_weights(directory):
    return load_file(directory / "model.safetensors")


def load_corpus(data, preset="c4-gpt-mini", **settings):
    config = resolve_train_config(preset, data, out="unused", size="tiny", set=settings)
    return build_or_load_corpus(config.sources, config.recipe, config.tokenizer), config.recipe


def patch_training_step(monkeypatch, step, action):
    original = run_trainer.RunTrainer.training_step

    def training_step(trainer, *arguments):
        if trainer.progress.steps + 1 == step:
            action(trainer)
        return original(trainer, *arguments)

    monkeypatch.setattr(run_trainer.RunTrainer, "training_step", training_step)


def test_run_learns_and_records_itself(get_trained_directory):
    record = read_record(get_trained_directory("mor"))
    assert record.status == "finished" and record.training["steps"] == 20
    assert record.scores["test"]["nats_per_token"] < record.curve[0]["lm_loss"] - 0.5
    assert {"lm_loss", "router_loss", "mean_depth", "learning_rate"} <= to_json_dict(record.curve[-1]).keys()
    assert str(get_trained_directory("mor").parents[1]) not in (get_trained_directory("mor") / "run.json").read_text()


@pytest.mark.parametrize("text", [TEXT[:20_000], " ".join(TEXT[:30_000].split())], ids=["prose", "one line"])
def test_one_small_file_trains_with_fair_split(train, text, tmp_path):
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    record = train("c4-gpt-mini", tmp_path / "run", f"{tmp_path}/a.txt,unit=file")
    assert 0.02 < record.scores["validation"]["bytes"] / len(text) < 0.1
    assert record.data["bytes"] > 0.8 * len(text)


def test_train_rejects_tiny_corpus_and_creates_no_directory(train, tmp_path):
    (tmp_path / "a.txt").write_text("the same line\n" * 1000)
    with pytest.raises(UsageError, match="training needs 2,000"):
        train("mor", tmp_path / "run", tmp_path / "a.txt")
    assert not (tmp_path / "run").exists()


def test_cache_follows_text_and_tokenizer(tmp_path):
    path = tmp_path / "a.json"
    path.write_text(json.dumps(DOCUMENTS[:40]))
    first = load_corpus(path)[0]
    stamp = path.stat()
    written = (first.directory / "train.bin").stat().st_mtime_ns
    assert (load_corpus(path)[0].directory / "train.bin").stat().st_mtime_ns == written
    assert load_corpus(path, vocab_size=500)[0].token_info.tokens > first.token_info.tokens
    path.write_text(json.dumps(DOCUMENTS[:40]).replace("the", "teh"))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert load_corpus(path)[0].token_info.fingerprint != first.token_info.fingerprint


def test_stream_holds_each_training_document_whole_and_no_held_out_one(tmp_path):
    texts = [f"{text} </s> end" for text in make_sentences(60)]
    (tmp_path / "a.json").write_text(json.dumps(texts * 2))
    corpus, _ = load_corpus(tmp_path / "a.json", drop_copies=False)
    rows = [ids[1:].tolist() for ids in np.split(corpus.tokens, corpus.bounds[1:-1])]
    held_out = corpus.texts("validation") + corpus.texts("test")
    assert corpus.load_tokenizer().batch_decode(rows) == [text for text in texts * 2 if text not in held_out]


def test_epoch_drops_only_last_partial_block_and_isolation_restarts_positions(text_dataset_path):
    corpus, recipe = load_corpus(text_dataset_path)
    rows = len(corpus.tokens) // 50
    batch = StepBatchDataset(corpus, replace(recipe, batch_size=rows), 50, True, 0)[0]
    assert sorted(batch["input_ids"].tolist()) == sorted(corpus.tokens[: rows * 50].reshape(rows, 50).tolist())
    assert torch.equal(batch["input_ids"][:, 1:], batch["shift_labels"][:, :-1])
    assert torch.equal(batch["position_ids"][:, 1:] == 0, batch["input_ids"][:, 1:] == corpus.separator)


def test_token_budget_ends_reading(text_dataset_path):
    assert 5000 <= load_corpus(text_dataset_path, max_tokens=5000)[0].token_info.tokens < 5700


@pytest.mark.parametrize("preset", ["mor", "names-mlp-bn"])
@pytest.mark.slow
def test_signals_save_and_resumed_run_equals_uninterrupted_one(train, preset, tmp_path, monkeypatch):
    # The data is cut so that the second stop falls in a later epoch, with dropout on.
    options = {"steps": 12, "set": {"max_documents": 14, "validations": 3}}
    unbroken = train(preset, tmp_path / "unbroken", **options)
    assert unbroken.training["epochs"] > 1.3
    for step, number in ((3, signal.SIGINT), (10, signal.SIGTERM)):
        with monkeypatch.context() as patch, pytest.raises(SignalInterrupt, match=f"step {step}"):
            patch_training_step(patch, step, lambda _, number=number: signal.raise_signal(number))
            train(preset, tmp_path / "run", **options)
        assert slmzoo.generate(tmp_path / "run", max_new_tokens=3, seed=0)
    resumed = train(preset, tmp_path / "run", **options)
    assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "unbroken"), 0)
    assert [point["loss"] for point in resumed.curve] == [point["loss"] for point in unbroken.curve]


@pytest.mark.slow
def test_same_command_does_nothing_more_and_larger_budget_extends(train, tmp_path):
    first = train("gdr-a", tmp_path)
    assert train("gdr-a", tmp_path) == first
    longer = train("gdr-a", tmp_path, steps=8)
    assert longer.curve[:4] == first.curve and longer.training["steps"] == 8
    assert read_record(tmp_path / "finished-4") == first and slmzoo.card(tmp_path / "finished-4").exists()


def test_mistyped_budget_can_be_corrected(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SignalInterrupt):
        patch_training_step(patch, 2, lambda _: signal.raise_signal(signal.SIGINT))
        train("gdr-a", tmp_path, steps=30000)
    assert train("gdr-a", tmp_path, steps=3).training["steps"] == 3


def test_finite_loss_explosion_is_divergence(train, tmp_path):
    with pytest.raises(run_trainer.DivergenceError, match="lower learning_rate"):
        train("gdr-a", tmp_path, set={"learning_rate": 30})


def test_launchers_precision_does_not_override_recipe(train, tmp_path, monkeypatch):
    expected = train("gdr-a", tmp_path / "plain", set={"precision": "fp32"}).scores
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert train("gdr-a", tmp_path / "launched", set={"precision": "fp32"}).scores == expected


def test_another_command_is_rejected(train, word_list_path, tmp_path):
    train("gdr-a", tmp_path / "run")
    before = {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    for message, preset, options in [
        ("preset was 'gdr-a'", "gdr-b", {}),
        ("seed was 0", "gdr-a", {"seed": 1}),
        ("learning_rate was", "gdr-a", {"set": {"learning_rate": 0.5}}),
        ("different data", "gdr-a", {"data": word_list_path}),
        ("already trained for 4 steps", "gdr-a", {"steps": 2}),
    ]:
        with pytest.raises(UsageError, match=message):
            train(preset, tmp_path / "run", **options)
    assert {path.name: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before
    with pytest.raises(UsageError, match="not empty"):
        train("gdr-a", tmp_path)


def test_concurrent_runs_cannot_share_directory(train, tmp_path):
    with lock_directory(tmp_path), pytest.raises(UsageError, match="Another run"):
        train("gdr-a", tmp_path)


@pytest.mark.slow
def test_time_budget_fits_whole_schedule_and_resumes_with_what_is_left(train, tmp_path, monkeypatch):
    class Clock:
        now = 0.0

        @classmethod
        def perf_counter(cls):
            cls.now += 2.0
            return cls.now

    monkeypatch.setattr(callbacks, "time", Clock)
    options = {"steps": None, "minutes": 1, "set": {"checkpoint_seconds": 999}}
    with monkeypatch.context() as patch, pytest.raises(SignalInterrupt):
        patch_training_step(patch, 10, lambda _: signal.raise_signal(signal.SIGTERM))
        train("gdr-a", tmp_path, **options)
    Clock.now += 1000
    record = train("gdr-a", tmp_path, **options)
    learning_rates = [point["learning_rate"] for point in record.curve]
    assert (record.training["seconds"], record.training["steps"]) == (60, 30)
    assert max(learning_rates) == record.settings["recipe"]["learning_rate"] > 10 * learning_rates[-1]


@pytest.mark.slow
def test_full_disk_leaves_last_checkpoint(train, tmp_path, monkeypatch):
    def fill_disk(state, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    options = {"steps": 6, "set": {"checkpoint_seconds": 0}}
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="last checkpoint is unharmed"):
        patch_training_step(patch, 4, lambda _: patch.setattr(torch, "save", fill_disk))
        train("gdr-a", tmp_path / "run", **options)
    assert torch.load(tmp_path / "run/checkpoint.pt")["progress"]["steps"] == 3
    for name in ("run", "unbroken"):
        train("gdr-a", tmp_path / name, **options)
    assert_close(load_weights(tmp_path / "run"), load_weights(tmp_path / "unbroken"), 0)


@pytest.mark.parametrize("settings", [{"checkpoint_seconds": 0, "keep_best": False}, {"validations": 2}])
def test_non_finite_loss_stops_run_and_keeps_last_good_weights(train, settings, tmp_path, monkeypatch):
    patch_training_step(monkeypatch, 4, lambda trainer: trainer.unwrapped_model.model.norm.weight.data.fill_(torch.inf))
    with pytest.raises(run_trainer.DivergenceError, match="loss became nan at step 4.*weights of step 3"):
        train("gdr-a", tmp_path, steps=6, set=settings)
    assert read_record(tmp_path).status == "diverged"
    assert all(weight.isfinite().all() for weight in load_weights(tmp_path).values())


def test_early_stopping_keeps_best_weights(train, tmp_path):
    overfit = {
        "max_documents": 2,
        "validations": 40,
        "patience": 2,
        "dropout": "never",
        "precision": "fp32",
        "score_chars": 10**6,
    }
    record = train("gdr-a", tmp_path, steps=200, set=overfit)
    losses = [point["loss"] for point in record.validation_curve]
    assert record.training["stopped_early"] and losses.index(min(losses)) == len(losses) - 3
    assert record.scores["validation"]["nats_per_token"] == pytest.approx(min(losses), abs=1e-4)


@pytest.mark.slow
def test_micro_batch_fits_memory_and_changes_no_loss(train, tmp_path, monkeypatch):
    def losses(name):
        record = train("mor", tmp_path / name, set={"precision": "fp32"})
        return record.training["micro_batch"], [point["loss"] for point in record.curve]

    size, expected = losses("roomy")
    assert size == 4
    with monkeypatch.context() as patch:
        patch.setattr(memory, "get_free_bytes", lambda device: 1)
        assert losses("tight") == (1, pytest.approx(expected, abs=1e-3))

    original = run_trainer.RunTrainer.accumulate

    def runs_out(trainer, *arguments):
        loss = original(trainer, *arguments)
        if trainer.progress.micro_batch > 2:
            raise torch.OutOfMemoryError
        return loss

    monkeypatch.setattr(run_trainer.RunTrainer, "accumulate", runs_out)
    assert losses("surprised") == (2, pytest.approx(expected, abs=1e-3))


def test_report_to_reaches_tensorboard(train, tmp_path):
    pytest.importorskip("tensorboardX")
    train("mor", tmp_path, set={"report_to": "tensorboard"})
    events = b"".join(path.read_bytes() for path in tmp_path.rglob("events.out.*"))
    assert b"train/router_loss" in events and b"eval/loss" in events


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lerning_rate": "1"}, "Did you mean learning_rate"),
        ({"batch_size": "many"}, "batch_size must be int"),
        ({"learning_rate": "-1"}, "above 0"),
        ({"schedule": "zigzag"}, "trapezoid or linear"),
        ({"hidden_size": "30"}, "multiple of num_attention_heads"),
        ({"sequence_length": "1024"}, "exceeds the model's context"),
        ({"initializer_range": "-1"}, "initializer_range"),
        ({"report_to": "nowhere"}, "report_to"),
    ],
)
def test_bad_settings_are_named(train, settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train("mor", tmp_path / "run", set=settings)
    assert not (tmp_path / "run").exists()


def test_count_bigram_gets_reference_loss(shared, tmp_path):
    names = shared / "data/names.txt"
    slmzoo.train("names-bigram", names, out=tmp_path, set={"held_out": 0})
    score = slmzoo.eval(tmp_path, names)
    assert (score["documents"], round(score["nats_per_token"], 5)) == (32_033, 2.45458)


def test_list_in_any_script_trains_and_samples_are_marked(train, tmp_path):
    items = [first + second for first in "कखगघचछजझ" for second in ("ा", "ि", "ी", "ुल")]
    (tmp_path / "names.txt").write_text("\r\n".join(items), encoding="utf-8-sig")
    train("names-bigram", tmp_path / "run", tmp_path / "names.txt", set={"held_out": 0})
    samples = slmzoo.generate(tmp_path / "run", n=100, seed=0)
    assert [sample.is_new for sample in samples] == [sample not in items for sample in samples]
    assert {sample.is_new for sample in samples} == {True, False} and " " not in "".join(samples)
    with pytest.raises(UsageError, match="alphabet has no 'x'"):
        slmzoo.generate(tmp_path / "run", "x")
    (tmp_path / "latin.txt").write_text("x")
    with pytest.raises(UsageError, match="alphabet has no 'x'"):
        slmzoo.eval(tmp_path / "run", tmp_path / "latin.txt")


def test_long_lists_rarest_letter_is_in_its_alphabet(tmp_path, monkeypatch):
    monkeypatch.setattr("slmzoo.preprocessing.splits.SAMPLE_BYTES", 2000)
    monkeypatch.setattr("slmzoo.preprocessing.splits.HELD_OUT_BYTES", 500)
    (tmp_path / "a.txt").write_text("\n".join([*map(str, range(5000)), "x"]))
    assert "x" in load_corpus(tmp_path / "a.txt", "names-mlp")[0].load_tokenizer().get_vocab()


def test_resumed_run_takes_what_is_not_named_from_its_record(train, tmp_path, monkeypatch):
    first = train("gdr-a", tmp_path, seed=2, set={"learning_rate": 0.005, "hidden_size": 32})
    monkeypatch.setitem(PRESETS, "gdr-a", replace(PRESETS["gdr-a"], fast=slmzoo.Recipe(momentum=0.5)))
    assert slmzoo.train(out=tmp_path) == first
    assert slmzoo.train(out=tmp_path, max_steps=6).settings == first.settings


@pytest.mark.slow
def test_config_file_or_record_stands_for_options_and_command_wins(train, text_dataset_path, tmp_path):
    first = train("gdr-a", tmp_path / "first", seed=2, set={"hidden_size": 32})
    again = slmzoo.train(data=text_dataset_path, config=tmp_path / "first/run.json", out=tmp_path / "again")
    assert again.weights_digest == first.weights_digest
    options = f'preset = "gdr-a"\ndata = "{text_dataset_path}"\nsize = "tiny"\nminutes = 9\nseed = 1\n'
    settings = "[set]\nhidden_size = 16\nbatch_size = 4\nvalidations = 1\nsamples = 0\nscore_chars = 3000"
    (tmp_path / "run.toml").write_text(options + settings, encoding="utf-8-sig")
    explicit = {"max_steps": 4, "seed": 2, "set": {"hidden_size": 32}}
    assert (
        slmzoo.train(config=tmp_path / "run.toml", out=tmp_path / "toml", **explicit).weights_digest
        == first.weights_digest
    )
    (tmp_path / "run.toml").write_text(options + "hidden_size = 16")
    with pytest.raises(UsageError, match="under .set."):
        slmzoo.train(config=tmp_path / "run.toml", out=tmp_path / "never")


@pytest.mark.slow
def test_callbacks_see_true_steps_and_evaluations_and_can_stop_run(train, tmp_path):
    seen = []

    class Watch(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            seen.append((state.global_step, state.max_steps))

        def on_evaluate(self, args, state, control, metrics, **_):
            seen.append(metrics["eval_loss"])

    for steps in (2, 4):
        record = train("gdr-a", tmp_path / "run", steps=steps, callbacks=[Watch()])
    first, second = (point.loss for point in record.validation_curve)
    assert seen == [(1, 2), (2, 2), first, (3, 4), (4, 4), second]
    impatient = EarlyStoppingCallback(1, early_stopping_threshold=99)
    record = train("gdr-a", tmp_path / "short", steps=10, set={"validations": 5}, callbacks=[impatient])
    assert (record.status, record.training.steps, record.training.stopped_early) == ("finished", 4, True)


@pytest.mark.parametrize("preset", ["gdr-b", "mor-token"])
@pytest.mark.slow
def test_gradient_checkpointing_recomputes_and_changes_no_weight(preset, train, tmp_path, monkeypatch):
    calls = []
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda *provided: calls.append(1) or forward(*provided))
    counts = []
    for choice in ("false", "true"):
        calls.clear()
        train(preset, tmp_path / choice, set={"gradient_checkpointing": choice, "micro_batch": 4, "precision": "fp32"})
        counts.append(len(calls))
    assert counts[1] > 1.2 * counts[0]
    assert_close(load_weights(tmp_path / "true"), load_weights(tmp_path / "false"))


def test_sources_options_come_from_record_too(train, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"title": "x", "body": text}) + "\n" for text in DOCUMENTS[:30])
    )
    first = train("gdr-a", tmp_path / "run", f"{tmp_path}/a.jsonl,column=body")
    assert train("gdr-a", tmp_path / "run", tmp_path / "a.jsonl", steps=6).data == first.data
