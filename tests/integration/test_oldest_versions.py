"""The oldest supported environments, which `make test-all` installs, and the Python that `make` selects."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import slmzoo
import torch
from testing_utils import (
    ARCHITECTURES,
    DOCUMENTS,
    FAMILIES,
    PIPELINE,
    RELOAD,
    assert_close,
    run_python,
    save_with_logits,
)

ROOT = Path(__file__).parents[2]
CHECK_VERSIONS = """
import torch, transformers
assert sys.version_info[:2] == (3, 12) and torch.__version__.startswith("2.11")
assert transformers.__version__.startswith("5.17")
"""
TRAIN_FROM_SOURCE = """
import slmzoo
settings = {"batch_size": 4, "validations": 1, "samples": 1, "score_chars": 2000}
for preset in ("sprint", "mor", "gdr-d", "hindi-gpt", "c4-gpt-mini"):
    slmzoo.train(preset, sys.argv[1], out=preset, size="tiny", max_steps=3, set=settings)
slmzoo.train("names-lstm", sys.argv[2], out="names-lstm", size="tiny", max_steps=3, set=settings)
slmzoo.finetune("sprint", sys.argv[1], out="tuned", max_steps=2, set=settings)
"""
TRANSFORMERS_4_LOGITS = """
import json, torch, transformers
assert transformers.__version__.startswith("4.57")
for directory in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(directory)(sys.argv[1], return_tensors="pt").input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(directory)(ids).logits
    print(json.dumps([ids.tolist(), logits[0, -1].tolist()]))
"""


@pytest.fixture
def oldest_environment():
    if not (directory := os.environ.get("SLMZOO_OLDEST_ENVIRONMENT")):
        pytest.skip("`make test-all` installs Python 3.12 with Transformers 5.17")
    return Path(directory)


@pytest.mark.slow
def test_checkpoints_load_and_generate_in_oldest_environment(oldest_environment, get_trained_directory, tmp_path):
    options = {"cwd": tmp_path, "python": oldest_environment / "bin/python"}
    directories = [save_with_logits(name, tmp_path / name) for name in ARCHITECTURES]
    assert run_python(CHECK_VERSIONS + RELOAD, *directories, **options).count("loaded") == len(directories)
    assert run_python(PIPELINE, *map(get_trained_directory, FAMILIES), **options).count("generated") == len(FAMILIES)


@pytest.mark.slow
def test_training_runs_from_source_in_oldest_environment(
    oldest_environment, text_dataset_path, word_list_path, tmp_path
):
    source_directory = tmp_path / "source"
    source_directory.mkdir()
    (source_directory / "slmzoo").symlink_to(ROOT)
    run_python(
        CHECK_VERSIONS + TRAIN_FROM_SOURCE,
        text_dataset_path,
        word_list_path,
        cwd=tmp_path,
        without=(),
        env={"PYTHONPATH": str(source_directory)},
        python=oldest_environment / "bin/python",
    )
    for name in ("sprint", "names-lstm", "tuned"):
        assert slmzoo.generate(tmp_path / name, "the", max_new_tokens=2).startswith("the")


@pytest.mark.slow
def test_stock_exports_open_under_transformers_4(oldest_environment, get_trained_directory, train, tmp_path):
    train("gdr-b", tmp_path / "llama", steps=20, set={"rope_theta": 500_000})
    sources = [tmp_path / "llama", get_trained_directory("hindi-gpt"), get_trained_directory("c4-gpt-mini")]
    exports = [slmzoo.export(source, "transformers", tmp_path / str(index)) for index, source in enumerate(sources)]
    text = DOCUMENTS[0][:200]
    output = run_python(
        TRANSFORMERS_4_LOGITS,
        text,
        *exports,
        cwd=tmp_path,
        env={"PYTHONPATH": str(oldest_environment / "transformers-4")},
        python=oldest_environment / "bin/python",
    )
    for source, line in zip(sources, output.splitlines(), strict=True):
        ids, logits = json.loads(line)
        model, tokenizer = slmzoo.load(source)
        assert ids == [tokenizer.encode(text)]
        assert_close(torch.tensor(logits), model.cpu()(torch.tensor(ids)).logits[0, -1])


def test_constraints_pin_every_dependency_at_its_lower_bound():
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    pins = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in map(Requirement, lines)}
    extras = [entry for name, entries in project["optional-dependencies"].items() if name != "dev" for entry in entries]
    for requirement in map(Requirement, project["dependencies"] + extras):
        (lower_bound,) = (clause.version for clause in requirement.specifier if clause.operator == ">=")
        assert pins[canonicalize_name(requirement.name)] == lower_bound, requirement.name


def run_ensure_venv(version, directory, *python):
    command = [ROOT / "scripts/ensure-venv", version, directory, *python]
    return subprocess.run(command, capture_output=True, text=True)


def test_missing_python_is_reported_in_one_line(tmp_path):
    result = run_ensure_venv("3.99", tmp_path / "venv")
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1 and "uv python install 3.99" in result.stderr
    assert not (tmp_path / "venv").exists()


@pytest.mark.slow
def test_environment_from_another_python_is_rebuilt_once(oldest_environment, tmp_path):
    version = "{}.{}".format(*sys.version_info)
    directory = tmp_path / "venv"
    subprocess.run([oldest_environment / "bin/python", "-m", "venv", "--without-pip", directory], check=True)
    assert run_ensure_venv(version, directory, sys.executable).returncode == 0
    assert f"version = {version}." in (directory / "pyvenv.cfg").read_text()
    (directory / "marker").touch()
    assert run_ensure_venv(version, directory).returncode == 0
    assert (directory / "marker").exists()
