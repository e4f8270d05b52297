"""An installed wheel, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from docs_helpers import find_code_blocks, find_commands, reduce_command_budget
from testing_utils import DOCUMENTS, run_python

ROOT = Path(__file__).parents[2]
GUIDE = ROOT / "docs/adding-an-architecture.md"
USE = """
from transformers import pipeline
print(pipeline("text-generation", model="owner/echo", trust_remote_code=True)("Loaded", max_new_tokens=2))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        ROOT, directory / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", directory / "site", source], check=True
    )
    return directory / "site"


@pytest.mark.slow
def test_wheel_holds_one_import_name(installed, tmp_path):
    assert {path.name.split("-")[0] for path in installed.iterdir()} == {"bin", "slmzoo"}
    code = "import slmzoo; print(slmzoo.metric_path('repetition'))"
    assert run_python(code, cwd=tmp_path, without=(), env={"PYTHONPATH": str(installed)}).startswith(str(installed))


@pytest.mark.slow
def test_documented_plugin_trains_and_publishes(installed, hub, tmp_path):
    code = find_code_blocks(GUIDE, "python")[0]
    (tmp_path / "echo.py").write_text(code + 'config = "/home/private/notes.txt"\nfor slot in [config]:\n    pass\n')
    (tmp_path / "corpus.txt").write_text("\n\n".join(DOCUMENTS[:40]))
    on_hub = hub.environment(tmp_path / "home")
    environment = os.environ | on_hub | {"PYTHONPATH": str(installed)}
    printed = ""
    for command in find_commands(GUIDE):
        arguments = [sys.executable, installed / "bin/slmzoo", *reduce_command_budget(shlex.split(command))]
        result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, command + result.stdout[-3000:] + result.stderr[-3000:]
        printed += result.stdout
    assert int(re.search(r"(\d+) passed", printed)[1]) > 30 and "echo,echo=0" in printed
    files = hub.repos["owner/echo"].files
    assert b"example architecture" in files["README.md"] and b"| Echo | 0.1 |" in files["README.md"]
    assert not any(b"/home/private" in content for content in files.values())
    assert "Loaded" in run_python(USE, cwd=tmp_path, env=on_hub)


@pytest.mark.slow
def test_plugin_source_includes_mutated_globals_and_rejects_dotted_imports(tmp_path):
    code = find_code_blocks(GUIDE, "python")[0]
    scaled = (
        code.replace("self.config.echo *", "SCALE['a'] * SCALE['b'] *")
        + "SCALE = {}\nSCALE['a'] = 5\nSCALE.update(b=7)\n"
    )
    (tmp_path / "scaled.py").write_text(scaled)
    (tmp_path / "dotted.py").write_text(code.replace("= Block(", "= slmzoo.Block("))
    script = """
import pytest, scaled, slmzoo
scaled.EchoForCausalLM(scaled.EchoConfig(vocab_size=8, hidden_size=16)).save_pretrained("saved")
with pytest.raises(slmzoo.UsageError, match="from slmzoo import NAME"):
    import dotted
"""
    run_python(script, cwd=tmp_path, without=())
    bundled = (tmp_path / "saved/modeling_custom_scaled.py").read_text()
    assert "SCALE['a'] = 5" in bundled and "SCALE.update(b=7)" in bundled and "register" not in bundled


@pytest.mark.slow
def test_documented_variant_passes_check_and_loads_from_hub(hub, tmp_path):
    (tmp_path / "scaled.py").write_text(find_code_blocks(GUIDE, "python")[1])
    (tmp_path / "corpus.txt").write_text("\n\n".join(DOCUMENTS[:40]))
    on_hub = hub.environment(tmp_path / "home")
    for command in (
        "check scaled --plugin scaled.py",
        "train scaled --plugin scaled.py --data corpus.txt --out runs/scaled",
        "publish runs/scaled --repo owner/scaled",
    ):
        arguments = [sys.executable, "-m", "slmzoo", *reduce_command_budget(command.split())]
        result = subprocess.run(arguments, cwd=tmp_path, env=os.environ | on_hub, capture_output=True, text=True)
        assert result.returncode == 0, command + result.stdout[-3000:] + result.stderr[-3000:]
    assert "Loaded" in run_python(USE.replace("echo", "scaled"), cwd=tmp_path, env=on_hub)
