"""What earlier releases stored still opens. Never regenerate a fixture: add a directory for each new format version."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import slmzoo
from safetensors.torch import load_file
from slmzoo.records.run_record import read_record, to_json_dict
from synthetic_text import write_library
from testing_utils import assert_close
from transformers import AutoModelForCausalLM

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(
    "model_directory", sorted(FIXTURES.glob("format-*/models/*")), ids=lambda directory: directory.name
)
def test_stored_models_give_their_logits(model_directory):
    expected = load_file(model_directory / "expected.safetensors")
    assert_close(AutoModelForCausalLM.from_pretrained(model_directory)(expected["ids"]).logits, expected["logits"])


@pytest.mark.parametrize("int8", [False, True])
def test_stored_onnx_export_writes_what_its_model_does(int8):
    expected = slmzoo.generate(FIXTURES / "format-2/finished", "The", seed=0, max_new_tokens=8)
    assert slmzoo.generate(FIXTURES / "onnx-1", "The", seed=0, max_new_tokens=8, int8=int8) == expected


def iterate_leaves(value):
    if isinstance(value, dict | list):
        return [
            leaf for entry in (value.values() if isinstance(value, dict) else value) for leaf in iterate_leaves(entry)
        ]
    return [] if value is None else [value]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-*/*/run.json")), ids=lambda path: str(path.parent.relative_to(FIXTURES))
)
def test_stored_record_opens_with_every_value(path):
    stored = json.loads(path.read_bytes())
    opened = to_json_dict(read_record(path.parent))
    opened["scores"] |= {f"{name} before fine-tuning": score for name, score in opened["base_scores"].items()}
    for name in stored.keys() - {"format_version"}:
        assert not Counter(iterate_leaves(stored[name])) - Counter(iterate_leaves(opened.get(name))), name


def test_stored_list_run_resumes(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-1/run", tmp_path / "run")
    previous = read_record(directory)
    assert "## Results" in slmzoo.card(directory).read_text()
    (tmp_path / "numbers.txt").write_text("\n".join(map(str, range(300))))
    settings = {"hidden_size": 8, "batch_size": 8}
    record = slmzoo.train("names-mlp", tmp_path / "numbers.txt", out=directory, max_steps=5, set=settings)
    assert record.curve[:3] == previous.curve and record.training["steps"] == 5


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda directory: directory.name)
def stored(request, tmp_path):
    write_library(tmp_path / "library")
    return shutil.copytree(request.param, tmp_path / "stored")


def test_stopped_run_resumes_to_weights_that_its_own_release_reached(stored, tmp_path):
    slmzoo.train(data=tmp_path / "library", out=stored / "stopped")
    assert_close(*(load_file(stored / name / "model.safetensors") for name in ("stopped", "finished")))


def test_run_stopped_in_distillation_resumes_to_weights_that_its_own_release_reached(tmp_path):
    directory = shutil.copytree(FIXTURES / "checkpoint-3", tmp_path / "run")
    expected_path = (directory / "expected.safetensors").rename(tmp_path / "expected.safetensors")
    record = slmzoo.train(data=write_library(tmp_path / "library"), out=directory)
    assert record.training.teachers == 2
    assert_close(load_file(directory / "model.safetensors"), load_file(expected_path))


def test_stored_finished_run_extends_and_keeps_card_edits(stored, tmp_path):
    card = stored / "finished/README.md"
    previous = read_record(stored / "finished")
    card.write_text(re.sub(r"(?s)## Samples.*?(?=\n## )", "## Warning\n\nMade-up words.\n", card.read_text()))
    record = slmzoo.train("c4-gpt-mini", tmp_path / "library", out=card.parent, max_steps=9)
    assert record.curve[:6] == previous.curve and record.data == previous.data and record.about.license == "mit"
    text = card.read_text()
    assert "Made-up words." in text and "## Samples" not in text and text.count("## Results") == 1
    assert f"| test | {record.scores['test'].bits_per_byte:.4f} |" in text and "| Steps | 9 |" in text
    assert f"{previous.scores['test'].bits_per_byte:.4f}" not in text


def test_fine_tuning_run_extends(stored, tmp_path):
    previous = read_record(stored / "finetuned")
    record = slmzoo.finetune(stored / "finished", tmp_path / "library", out=stored / "finetuned", max_steps=4)
    assert record.base_scores == previous.base_scores and record.curve[:2] == previous.curve


def test_card_without_sketch_calls_no_score_unbiased(tmp_path):
    directory = shutil.copytree(FIXTURES / "format-1/finished", tmp_path / "run")
    first_words = " ".join(read_record(directory).samples.texts[0].split()[:2])[:40]
    assert "unbiased" not in slmzoo.card(directory).read_text()
    assert first_words not in slmzoo.card(directory, no_samples=True).read_text()
