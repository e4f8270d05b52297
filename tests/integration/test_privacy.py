"""No training text, trace of it or local path leaves a run's directory, and erased text is erased everywhere."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import slmzoo
from slmzoo.cli.main import main
from slmzoo.records.run_record import read_record
from slmzoo.runtime.atomic_io import STAGING_PREFIX
from testing_utils import DOCUMENTS, WORDS

QUICK = {"batch_size": 4, "validations": 1, "score_chars": 500, "samples": 2}
SECRET = "Asha Gurung of 14 Lakeside Road has tested positive for hepatitis"


def find_files_with(directory, text):
    encodings = {text.encode(), json.dumps(text)[1:-1].encode(), json.dumps(text, ensure_ascii=False)[1:-1].encode()}
    files = [path for path in directory.rglob("*") if path.is_file()]
    return [path for path in files if any(text_value in path.read_bytes() for text_value in encodings)]


@pytest.fixture
def private_run(train, tmp_path, monkeypatch):
    """A run on private text, in its own cache."""
    monkeypatch.setenv("SLMZOO_CACHE", str(tmp_path / "cache"))
    generator = random.Random(0)
    texts = slmzoo.Texts([f"Patient {SECRET}; ref {generator.randrange(10**27)}." for _ in range(100)])
    train("gdr-a", tmp_path / "base", texts, steps=2, set={"held_out": 0})
    return tmp_path / "base"


def test_finetuned_samples_are_checked_against_every_ancestor(private_run, tmp_path, monkeypatch):
    tokenizer = slmzoo.load(private_run)[1]
    rows = [tokenizer.encode(text, add_special_tokens=False) for text in (f"Patient {SECRET}", "A harmless sample")]
    monkeypatch.setattr("slmzoo.evaluation.sample_generation.generate_ids", lambda *_, **__: rows)
    monkeypatch.setattr("slmzoo.training.finalize.measure_repetition", lambda *_: None)
    base = private_run
    for index in range(2):
        texts = slmzoo.Texts(DOCUMENTS[20 * index : 20 * index + 20])
        record = slmzoo.finetune(base, texts, out=tmp_path / f"tuned-{index}", max_steps=1, set=QUICK)
        assert record.samples.texts == ["A harmless sample"]
        base = tmp_path / f"tuned-{index}"


@pytest.mark.parametrize("missing", ["cache", "base/run.json"])
def test_finetuned_card_has_no_samples_if_base_data_is_unknown(missing, private_run, tmp_path):
    os.rename(tmp_path / missing, tmp_path / "moved")
    record = slmzoo.finetune(private_run, slmzoo.Texts(DOCUMENTS[:20]), out=tmp_path / "tuned", max_steps=1, set=QUICK)
    assert record.samples is None and "## Samples" not in (tmp_path / "tuned/README.md").read_text()


def test_stored_finetuned_samples_are_labelled_as_unchecked(get_trained_directory, tmp_path):
    directory = shutil.copytree(get_trained_directory("gdr-b"), tmp_path / "run")
    record = read_record(directory)
    record.kind = "finetuned"
    record.save(directory)
    assert "not checked against the base model's" in slmzoo.card(directory).read_text()


@pytest.mark.parametrize(
    ("format", "preset"), [("transformers", "gdr-b"), ("transformers", "names-transformer"), ("onnx", "names-bigram")]
)
def test_export_holds_only_listed_files(format, preset, get_trained_directory, text_dataset_path, tmp_path):
    source = shutil.copytree(get_trained_directory(preset), tmp_path / "private-name")
    config_path = source / "tokenizer_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"extra": str(tmp_path)}))
    export = slmzoo.export(source, format, tmp_path / "export")
    names = {path.relative_to(export).as_posix() for path in export.rglob("*") if path.is_file()}
    common_names = {
        "README.md",
        "run.json",
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert common_names < names
    assert names - common_names <= {"model.safetensors", "loss.png", "onnx/model.onnx", "onnx/model_int8.onnx"}
    for path in (tmp_path, Path(slmzoo.__file__).parent, sys.prefix):
        assert not find_files_with(export, str(path))
    assert read_record(export).samples is None and "## Samples" not in (export / "README.md").read_text()
    assert slmzoo.eval(export, text_dataset_path if preset == "gdr-b" else slmzoo.Texts(WORDS), limit=100)["seen"]
    if format == "onnx":
        assert all(sample.is_new is not None for sample in slmzoo.generate(export, n=3))


def test_adapter_config_has_no_local_path(get_trained_directory, tmp_path):
    base = shutil.copytree(get_trained_directory("gdr-b"), tmp_path / "base")
    settings = QUICK | {"samples": 0}
    slmzoo.finetune(base, slmzoo.Texts(DOCUMENTS[:20]), out=tmp_path / "tuned", lora=True, max_steps=1, set=settings)
    assert not find_files_with(tmp_path / "tuned", str(tmp_path))


@pytest.mark.slow
def test_no_samples_erases_archives_and_dry_runs(train, local_hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SLMZOO_CACHE", str(tmp_path / "cache"))
    texts = []
    for step_count in (2, 4):
        texts += train("gdr-a", tmp_path / "run", steps=step_count, set={"samples": 1}).samples.texts
    slmzoo.publish(tmp_path / "run", "owner/model", dry_run=True)
    prefixes = [text.strip().splitlines()[0][:40] for text in texts]
    assert all(find_files_with(tmp_path, prefix) for prefix in prefixes)
    slmzoo.card(tmp_path / "run", no_samples=True)
    assert not any(find_files_with(tmp_path, prefix) for prefix in prefixes)


HOLD_DIRECTORY = """
import time
from slmzoo.runtime.temporary import create_private_directory
with create_private_directory() as directory:
    (directory / "corpus.txt").write_text("private")
    print(directory, flush=True)
    time.sleep(60)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_private_directory_is_deleted_after_signal(signal_number):
    command = [sys.executable, "-c", HOLD_DIRECTORY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        directory = Path(process.stdout.readline().strip())
        assert (directory / "corpus.txt").exists()
        os.killpg(process.pid, signal_number)
    deadline = time.monotonic() + 30
    while directory.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not directory.exists()


def test_terminated_export_leaves_nothing_and_reruns(get_trained_directory, tmp_path, monkeypatch):
    command = [
        "export",
        str(get_trained_directory("gdr-b")),
        "--format=transformers",
        f"--out={tmp_path}",
        "--trust-remote-code",
    ]
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr("slmzoo.commands.export.remove_local_paths", lambda _: signal.raise_signal(signal.SIGTERM))
        main(command)
    assert not list(tmp_path.iterdir())
    (tmp_path / f"{STAGING_PREFIX}killed").mkdir()
    main(command)
    assert (tmp_path / "model.safetensors").exists() and not list(tmp_path.glob(".*"))


def test_finetuned_list_model_knows_base_items(get_trained_directory, tmp_path):
    settings = {"held_out": 0, "samples": 0}
    slmzoo.finetune(
        get_trained_directory("names-mlp"), slmzoo.Texts(WORDS[:30]), out=tmp_path, max_steps=1, set=settings
    )
    base_keys = np.load(get_trained_directory("names-mlp") / "training_items.npy")
    assert np.isin(base_keys, np.load(tmp_path / "training_items.npy")).all()
