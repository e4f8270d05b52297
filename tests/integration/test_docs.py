"""The docs' commands and Python examples, run at tiny size on stand-ins for their data."""

import csv
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import slmzoo
from classifier_helpers import make_examples, write_examples
from docs_helpers import ROOT, find_code_blocks, find_commands, reduce_command_budget
from slmzoo.cli.main import main
from testing_utils import DOCUMENTS, WORDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_packaging.py runs the first against an installed wheel, and test_serving.py the second against a server.
RUN_HERE = [page for page in PAGES if page.name not in ("adding-an-architecture.md", "serving.md")]
# Runs that a page may take as given.
RUNS = {"hindi": "hindi-gpt", "english": "c4-gpt-mini", "names": "names-mlp", "first": "mor", "second": "sprint"}
RUNS |= {name: name for name in ("mor-token", "gdr-a", "gdr-b")}


@pytest.fixture
def docs_workspace(page, get_trained_directory, shared, local_hub, tmp_path, monkeypatch):
    """A working directory with the files that the docs mention."""
    monkeypatch.chdir(tmp_path)
    files = ("corpus.txt", "poems.txt", "corpus/a.txt", "books/a.txt", "en_wikipedia.jsonl.gz")
    for number, name in enumerate(files[:-1]):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("\n\n".join(DOCUMENTS[30 * number : 30 * number + 30]), encoding="utf-8")
    with open("news.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("title", "body"), *((text[:20], text) for text in DOCUMENTS[150:170])])
    for name in ("test.txt", "held-out.txt"):
        Path(name).write_text(DOCUMENTS[-1][:200], encoding="utf-8")
    Path("chats.jsonl").write_text(
        "".join(json.dumps({"prompt": word, "completion": "Yes."}) + "\n" for word in WORDS[:40])
    )
    write_examples("topics.csv", make_examples(40))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    Path("names.txt").write_text("\n".join(WORDS))
    Path("rows.jsonl").write_text('{"text": "Some words."}')
    Path(files[-1]).symlink_to(shared / "data/flores_dev_en.jsonl.gz")
    Path("reference").symlink_to(shared / "reference")
    loading = {"data_files": {"test": "rows.jsonl"}, "cache_dir": "datasets"}
    task = {"task": "my_task", "dataset_path": "json", "dataset_kwargs": loading, "test_split": "test"}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"}
    Path("my_task.yaml").write_text(json.dumps(task))
    Path("run.toml").write_text("".join(find_code_blocks(page, "toml")))
    text = page.read_text(encoding="utf-8")
    for name, preset in RUNS.items():
        if re.search(rf"runs/{name}\b", text) and not re.search(rf"--out runs/{name}\b", text):
            shutil.copytree(get_trained_directory(preset), f"runs/{name}")
    if "gpt2" in text:
        slmzoo.export(get_trained_directory("c4-gpt-mini"), "transformers", "stock")
    monkeypatch.setattr("slmzoo.studies.depth_sweep.TIMINGS", 1)


@pytest.mark.parametrize("page", [page for page in RUN_HERE if find_commands(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_every_documented_command_runs(page, docs_workspace, capsys):
    for command in find_commands(page):
        main(reduce_command_budget(shlex.split(command, comments=True)))
        output = capsys.readouterr().out
        assert output.strip() or (output and command.startswith("chat")), command


@pytest.mark.parametrize(
    "page", [page for page in RUN_HERE if find_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_every_documented_example_runs(page, docs_workspace, get_trained_directory, request):
    # Only a tutorial's blocks depend on each other.
    tutorial_scope = {}
    for code in find_code_blocks(page, "python"):
        code = code.replace("openai-community/gpt2", "stock")
        if "runs/hindi" in code and "slmzoo.train" not in code and not Path("runs/hindi").exists():
            shutil.copytree(get_trained_directory("hindi-gpt"), "runs/hindi")
        if "runs/chat" in code and not Path("runs/chat").exists():
            slmzoo.finetune(get_trained_directory("gdr-b"), "chats.jsonl", out="runs/chat", max_steps=2)
        if "runs/topics" in code:
            shutil.copytree(request.getfixturevalue("classifier_directory"), "runs/topics")
        scope = tutorial_scope if page.name.startswith("tutorial") else {}
        exec(re.sub(r"minutes=\d+", 'max_steps=2, size="tiny"', code), scope)


def test_every_link_resolves():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
                assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor
