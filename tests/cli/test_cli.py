import json
import os
import shlex
import subprocess
import sys

import pytest
import slmzoo
from slmzoo.cli.arguments import EXAMPLES, parse_arguments
from slmzoo.cli.main import main
from slmzoo.records.run_record import read_record
from testing_utils import PRESETS, run_python


def test_help_and_list_do_not_import_torch(tmp_path):
    code = "from slmzoo.cli.main import main; main(['list']); main(['train', '--help'])"
    output = run_python(code, cwd=tmp_path, without=("torch", "transformers", "numpy"))
    assert all(name in output for name in PRESETS) and "--minutes" in output


def test_train_eval_and_generate(text_dataset_path, tmp_path, capsys):
    out = str(tmp_path / "run")
    main(
        [
            "train",
            "mor",
            "--data",
            str(text_dataset_path),
            "--out",
            out,
            "--size",
            "tiny",
            "--max-steps",
            "3",
            "--set",
            "batch_size=2",
        ]
    )
    printed = capsys.readouterr()
    assert "bits per byte" in printed.out and "sample:" in printed.out and "router loss" in printed.err
    main(["eval", out, "--data", str(text_dataset_path), "--limit", "2", "--json"])
    assert json.loads(capsys.readouterr().out) == slmzoo.eval(out, text_dataset_path, limit=2) | {"model": out}
    main(["generate", out, "--prompt", "The value", "--seed", "3", "--max-new-tokens", "9", "--temperature", "0"])
    assert capsys.readouterr().out == slmzoo.generate(out, "The value", max_new_tokens=9, temperature=0) + "\n"


@pytest.mark.slow
def test_devanagari_survives_locale_that_is_not_utf8(get_trained_directory):
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [
        sys.executable,
        "-m",
        "slmzoo",
        "generate",
        get_trained_directory("hindi-gpt"),
        "--prompt",
        "भारत",
        "--max-new-tokens",
        "2",
    ]
    assert subprocess.run(command, env=environment, capture_output=True, check=True).stdout.decode().startswith("भारत")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train hindi --out new", "Did you mean hindi-gpt"),
        ("train mor --data missing.txt --out new", "no such file"),
        ("train mor --data a.txt --out new --language Nepali", "such as ne,"),
        ("train mor --data a.txt --out new --max-steps 0", "above 0"),
        ("train mor --data a.txt,colum=x --out new", "no option 'colum'"),
        ("generate ./missing", "no such directory"),
        ("generate .", "not a model directory"),
        ("generate . --top-p 2", "top_p"),
        ("eval .", "--data"),
        ("train --out new", "Name your text"),
        ("train mor --data a.txt --out new --size small --set hidden_size=3000000", "of memory"),
        ("train mor --data a.txt --out new --size small --set num_hidden_layers=99999999999", "at most"),
        ("train gdr-b --data a.txt --out new --size small --set loop_count=100000", "passes at most"),
        ("train mor --config missing.toml", "cannot be read as TOML"),
        ("train mor --plugin missing.py --out new", "no such Python file"),
        ("plot . --out a.png", "has no run.json"),
        ("import . --out new", "holds none of"),
        ("publish . --repo a/b", "has no run.json"),
        ("publish . --repo nameless", "OWNER/NAME"),
        ("study ablation mor --out new", "two or more"),
        ("study sweep mor --data missing.txt --out new", "no such file"),
    ],
)
def test_invalid_command_prints_message_and_creates_nothing(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(arguments.split())
    assert not list(tmp_path.iterdir())


def test_wrong_flag_prints_its_own_commands_usage(capsys):
    with pytest.raises(SystemExit):
        main(["study", "sweep", "mor", "--out", "x", "--minuets", "3"])
    assert capsys.readouterr().err.startswith("usage: slmzoo study sweep")


def test_every_example_in_help_parses():
    for name, examples in EXAMPLES.items():
        for example in examples:
            options = parse_arguments(shlex.split(example))
            assert name in (options.command, getattr(options, "kind", None))


@pytest.mark.slow
def test_data_shows_what_run_would_read(text_dataset_path, get_trained_directory, capsys):
    main(["data", str(text_dataset_path), "--json"])
    report = json.loads(capsys.readouterr().out)
    recorded = read_record(get_trained_directory("sprint")).data
    assert report["read"]["documents"] == 200 and report["training"]["bytes"] == recorded.bytes
    main(["data", str(text_dataset_path)])
    assert "the field 'text'" in capsys.readouterr().out


@pytest.mark.slow
def test_train_completes_after_broken_pipe(text_dataset_path, tmp_path):
    arguments = ["train", "gdr-a", "--data", text_dataset_path, "--out", tmp_path, "--size", "tiny", "--max-steps", "3"]
    with subprocess.Popen(
        [sys.executable, "-m", "slmzoo", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        run.stdout.close()
    assert run.returncode == 0 and read_record(tmp_path).status == "finished"


@pytest.mark.parametrize("command", [["export", "--format=onnx", "--out=onnx"], ["generate", "--int8"]])
def test_onnx_command_without_onnx_runtime_names_python_version(command, get_trained_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("slmzoo.inference.onnx.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="Python 3.14"):
        main([command[0], str(get_trained_directory("mor")), *command[1:]])
