"""Datasets and checkpoints read from the loopback Hub by the real clients."""

import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from mock_hub import MockRepo
from slmzoo.records.run_record import read_record
from testing_utils import DOCUMENTS, WORDS, run_python

CONFIGS = b"""---
configs:
- {config_name: main, data_files: [{split: train, path: "main/*.parquet"}]}
- {config_name: other, data_files: [{split: train, path: "other/*.parquet"}]}
---
"""
TRAIN = """
import datasets, slmzoo
datasets.config.USE_PARQUET_EXPORT = False  # That service lives on another host.
data = ["owner/books,config=main,weight=3", "owner/notes,split=test,weight=1"]
for out, steps in zip(sys.argv[1::2], sys.argv[2::2]):
    slmzoo.train("gdr-a", data, out=out, size="tiny", max_steps=int(steps), set={"samples": 0, "max_documents": 40, "batch_size": 2})
try:
    slmzoo.train("gdr-a", "owner/notes,split=nothing", out="never", size="tiny")
except slmzoo.UsageError as error:
    print(error)
"""


def parquet(texts):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": list(map(str, range(len(texts)))), "Text": texts}), buffer)
    return buffer.getvalue()


@pytest.mark.slow
def test_streamed_mixture_trains_and_resumes_without_streaming_again(hub, tmp_path):
    shards = {"main/0.parquet": DOCUMENTS[:30], "main/1.parquet": DOCUMENTS[30:90], "other/0.parquet": ["wrong config"]}
    hub.repos["owner/books"] = MockRepo(
        files={"README.md": CONFIGS} | {path: parquet(texts) for path, texts in shards.items()}
    )
    notes = "".join(json.dumps({"body": text}) + "\n" for text in DOCUMENTS[100:160])
    hub.repos["owner/notes"] = MockRepo(files={"test.jsonl": notes.encode()})
    options = {"cwd": tmp_path, "without": (), "env": hub.environment(tmp_path / "home")}
    assert "reading it from the Hub failed" in run_python(TRAIN, "run", 2, **options)
    first = read_record(tmp_path / "run")
    assert first.data["documents"] == 40 and first.data["sources"][0]["revision"] == hub.repos["owner/books"].sha
    assert "- owner/books\n- owner/notes\n" in (tmp_path / "run/README.md").read_text()

    hub.repos["owner/books"].files["main/0.parquet"] = parquet(DOCUMENTS[170:])
    hub.requests.clear()
    run_python(TRAIN, "run", 4, "fresh", 1, **options)
    assert read_record(tmp_path / "run").data == first.data and read_record(tmp_path / "run").training["steps"] == 4
    assert not any(first.data["sources"][0]["revision"] in request for request in hub.requests)
    assert read_record(tmp_path / "fresh").data["fingerprint"] != first.data["fingerprint"]


def test_list_is_fetched_from_web(hub, train, tmp_path):
    hub.repos["owner/lists"] = MockRepo(files={"names.txt": "\n".join(WORDS).encode()})
    record = train(
        "names-bigram", tmp_path, f"{hub.url}/owner/lists/resolve/main/names.txt?key=secret", set={"held_out": 0}
    )
    assert record.data["documents"] == len(WORDS) and len(hub.requests) == 1
    assert "secret" not in (tmp_path / "run.json").read_text()


@pytest.mark.slow
def test_import_from_hub_subfolder_fetches_no_code(hub, shared, tmp_path):
    files = {f"24k/hindi/{path.name}": path.read_bytes() for path in (shared / "reference/lma-hindi").iterdir()}
    hub.repos["Prateek-Tiwari10/LMA_phase2"] = MockRepo(
        files=files | {"24k/hindi/model.py": b"raise SystemExit", "README.md": b"---\nlicense: eupl-1.2\n---\n"}
    )
    code = "import slmzoo; slmzoo.import_checkpoint('Prateek-Tiwari10/LMA_phase2', 'out', subfolder='24k/hindi')"
    run_python(code, cwd=tmp_path, without=(), env=hub.environment(tmp_path / "home"))
    assert not any(request.endswith((".py", "expected.safetensors")) for request in hub.requests)
    header, card = (tmp_path / "out/README.md").read_text().split("\n---\n", 1)
    assert "0.4883" in card.split("## The original authors' figures")[1]
    assert "## Results" not in card and "model-index" not in header and "- hi\n" in header
    assert "license: eupl-1.2" in header


TRAIN_DEFAULTS = """
import datasets, slmzoo
datasets.config.USE_PARQUET_EXPORT = False
options = {"max_steps": 1, "set": {"samples": 0, "batch_size": 2, "score_chars": 500}}
slmzoo.train("sprint", "owner/books", out=sys.argv[1], **options)
slmzoo.finetune("online", "owner/books", out=sys.argv[1] + "-tuned", **options)
"""


@pytest.mark.slow
def test_cached_dataset_trains_while_hub_is_down(hub, tmp_path):
    hub.repos["owner/books"] = MockRepo(files={"train.parquet": parquet(DOCUMENTS[:40])})
    options = {"cwd": tmp_path, "without": (), "env": hub.environment(tmp_path / "home")}
    run_python(TRAIN_DEFAULTS, "online", **options)
    hub.faults = {".": 503}
    run_python("import time; time.sleep = lambda _: None" + TRAIN_DEFAULTS, "offline", **options)
    for suffix in ("", "-tuned"):
        assert read_record(tmp_path / f"offline{suffix}").data == read_record(tmp_path / f"online{suffix}").data
