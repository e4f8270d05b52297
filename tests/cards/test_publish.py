"""The real huggingface_hub client against the loopback Hub."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import slmzoo
from huggingface_hub import ModelCard
from mock_hub import MockRepo
from slmzoo import UsageError
from slmzoo.records.run_record import read_record
from testing_utils import FAMILIES, run_python
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)

ROOT = Path(__file__).parents[2]
# Runs each published card's snippets as they stand; the first is the pipeline.
SNIPPETS = """
import re
from huggingface_hub import ModelCard
for repo in sys.argv[1:]:
    scope = {}
    for snippet in re.findall(r"(?ms)^```python\\n(.*?)^```", ModelCard.load(repo).text):
        exec(snippet, scope)
    assert scope["trainer"].state.global_step == 1 and scope["generator"]("a", max_new_tokens=2)
    print("snippets ran")
"""
OTHER_UPLOAD_PATHS = """
import slmzoo, torch
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling, TrainingArguments, pipeline
model, tokenizer = slmzoo.load(sys.argv[1])
model.push_to_hub("owner/pushed")
arguments = TrainingArguments("out", max_steps=2, save_steps=1, push_to_hub=True, hub_model_id="tuned", disable_tqdm=True)
collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
trainer = slmzoo.ZooTrainer(model, arguments, collator, [tokenizer("some text")] * 4)
trainer.train()
trainer.push_to_hub()
model.push_to_hub("owner/changed")
"""
PIPELINES = """
from transformers import pipeline
for repo in sys.argv[1:]:
    print(pipeline("text-generation", model=repo, trust_remote_code=True)("Loaded", max_new_tokens=2)[0]["generated_text"][:6])
"""


@pytest.fixture
def model_directory(get_trained_directory, tmp_path):
    return shutil.copytree(get_trained_directory("mor"), tmp_path / "my model")


@pytest.mark.slow
def test_every_family_publishes_and_its_cards_snippets_run_without_package(hub, get_trained_directory, tmp_path):
    if not (ROOT / ".venv/installed").exists():
        pytest.skip("needs `make install`")
    environment = hub.environment(tmp_path / "home")
    for name in FAMILIES:
        odd = shutil.copytree(get_trained_directory(name), tmp_path / f"{name} `id` $(shell false) 'x'")
        command = ["make", "-o", "install", "publish", f"MODEL={odd}", f"REPO=owner/{name}"]
        result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert hub.repos[f"owner/{name}"].commits == 1 and hub.repos[f"owner/{name}"].private
    assert hub.parts, "no file was large enough to go up in parts"
    assert run_python(SNIPPETS, *hub.repos, cwd=tmp_path, env=environment).count("snippets ran") == len(FAMILIES)


@pytest.mark.slow
def test_push_to_hub_and_our_trainer_give_loadable_repos_with_true_cards(hub, model_directory, tmp_path):
    environment = hub.environment(tmp_path / "home")
    settings = json.loads((model_directory / "tokenizer_config.json").read_text())
    (model_directory / "tokenizer_config.json").write_text(json.dumps(settings | {"name_or_path": str(tmp_path)}))
    run_python(OTHER_UPLOAD_PATHS, model_directory, cwd=tmp_path, without=(), env=environment)
    assert not any(bytes(tmp_path) in file for repo in hub.repos.values() for file in repo.files.values())
    pushed, tuned, changed = (hub.repos[f"owner/{name}"].files for name in ("pushed", "tuned", "changed"))
    assert pushed.keys() == tuned.keys() | {"loss.png"}
    assert pushed["README.md"].decode() == (model_directory / "README.md").read_text().replace('"."', '"owner/pushed"')
    assert b"fine-tuned from" in tuned["README.md"]
    assert b"Bits per byte" not in tuned["README.md"] + changed["README.md"]
    assert run_python(PIPELINES, *hub.repos, cwd=tmp_path, env=environment).split() == ["Loaded"] * 3


def test_publish_uploads_only_listed_files_without_local_paths(local_hub, model_directory, tmp_path):
    for name in ("optimizer.pt", "training_args.bin", "corpus.txt", "script.py", "model-00001-of-00002.safetensors"):
        (model_directory / name).write_text("private")
    settings = json.loads((model_directory / "tokenizer_config.json").read_text())
    (model_directory / "tokenizer_config.json").write_text(
        json.dumps(settings | {"name_or_path": "../up", "extra": str(tmp_path)})
    )
    slmzoo.publish(model_directory, "owner/model")
    files = local_hub.repos["owner/model"].files
    assert {name for name in files if not name.startswith(("modeling_", "configuration_"))} == {
        *("README.md", "config.json", "generation_config.json", "loss.png", "model.safetensors", "run.json"),
        *("tokenizer.json", "tokenizer_config.json"),
    }
    for private in (str(tmp_path.parent), "../up"):
        assert not any(private.encode() in content for content in files.values())


def test_publishing_again_commits_only_change_and_removes_stale_shards(local_hub, model_directory):
    slmzoo.publish(model_directory, "owner/model")
    repo = local_hub.repos["owner/model"]
    assert not slmzoo.publish(model_directory, "owner/model")[0].changed and repo.commits == 1
    repo.files |= {
        "model-00001-of-00002.safetensors": b"old",
        "model.safetensors.index.json": b"{}",
        "special_tokens_map.json": b"{}",
        "theirs.txt": b"kept",
    }
    slmzoo.publish(model_directory, "owner/model", public=True, license="MIT")
    assert "special_tokens_map.json" not in repo.files
    assert [name for name in repo.files if "safetensors" in name] == [
        "model.safetensors"
    ] and "theirs.txt" in repo.files
    assert (repo.commits, repo.private, ModelCard(repo.files["README.md"].decode()).data.license) == (2, False, "mit")


@pytest.mark.slow
def test_family_becomes_collection_of_linked_cards(local_hub, get_trained_directory):
    for public in (False, True):
        slmzoo.publish([get_trained_directory("gdr-a"), get_trained_directory("gdr-d")], "owner/gdr", public=public)
        (collection,) = local_hub.collections.values()
        assert (collection["models"], collection["private"]) == (["owner/gdr-a", "owner/gdr-d"], not public)
    assert b"(https://huggingface.co/owner/gdr-d)" in local_hub.repos["owner/gdr-a"].files["README.md"]


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"create": 401}, "did not accept your token"),
        ({"commit": 403}, "rejected the write to owner/model.*own words for 403"),
        ({"preupload": 429}, "limiting your requests"),
        ({r"PUT /lfs/\w+/2": "drop"}, "did not finish"),
        ({"commit": 503}, "did not finish"),
        ({"commit": 422}, "own words for 422"),
        ({"commit": "drop"}, "did not finish"),
    ],
)
def test_failed_upload_is_explained_and_running_again_finishes(local_hub, model_directory, faults, message):
    local_hub.faults = faults
    with pytest.raises(UsageError, match=message) as failure:
        slmzoo.publish(model_directory, "owner/model")
    assert ("same command again" in str(failure.value)) == (set(faults.values()) <= {429, 503, "drop"})
    local_hub.faults = {}
    slmzoo.publish(model_directory, "owner/model")
    repo = local_hub.repos["owner/model"]
    assert repo.commits == 1 and repo.files["model.safetensors"] == (model_directory / "model.safetensors").read_bytes()


def test_dry_run_and_missing_token_send_nothing(local_hub, model_directory, monkeypatch):
    monkeypatch.setattr("slmzoo.commands.publish.get_token", lambda: None)
    assert "model.safetensors" in slmzoo.publish(model_directory, "owner/model", dry_run=True)[0].files
    with pytest.raises(UsageError, match="no Hub token"):
        slmzoo.publish(model_directory, "owner/model")
    assert not local_hub.requests


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"language": ["hindi"]}, "such as hi,"),
        ({"license": "mine"}, "no license 'mine'"),
        ({"base_model": "/home/me/model"}, "must be Hub ids"),
    ],
)
def test_metadata_that_hub_would_reject_is_caught_offline(local_hub, model_directory, metadata, message):
    (model_directory / "README.md").unlink()
    record = read_record(model_directory)
    vars(record.about).update(metadata)
    record.save(model_directory)
    with pytest.raises(UsageError, match=message):
        slmzoo.publish(model_directory, "owner/model")
    assert not local_hub.requests


@pytest.mark.slow
def test_files_that_do_not_load_alone_are_not_uploaded(local_hub, model_directory, monkeypatch):
    monkeypatch.setattr("slmzoo.cards.staging.check_loads", slmzoo.cards.upload_bundle.check_loads)
    (model_directory / "modeling_layers.py").unlink()
    with pytest.raises(UsageError, match="do not load and generate"):
        slmzoo.publish(model_directory, "owner/model")
    assert not local_hub.requests


def test_publish_uploads_reviewed_card_and_no_other_samples(local_hub, model_directory):
    record = read_record(model_directory)
    card = model_directory / "README.md"
    card.write_text(re.sub(r"(?s)## Samples.*?(?=## How it was made)", "**Warning: private.**\n\n", card.read_text()))
    slmzoo.publish(model_directory, "owner/published")
    slmzoo.load(model_directory)[0].push_to_hub("owner/pushed")
    for name, repo in local_hub.repos.items():
        assert repo.files["README.md"].decode() == card.read_text().replace('"."', f'"{name}"')
        assert not {"samples", "example"} & json.loads(repo.files["run.json"]).keys()
        for sample in record.samples.texts:
            assert not any(json.dumps(sample)[1:40].encode() in content for content in repo.files.values())


def test_dry_run_stages_exact_upload_and_lists_changes(local_hub, model_directory, capsys):
    slmzoo.publish(model_directory, "owner/model", public=True)
    assert "anyone can read it" in capsys.readouterr().err
    repo = local_hub.repos["owner/model"]
    repo.files["modeling_old.py"] = b""
    (upload,) = slmzoo.publish(model_directory, "owner/model", dry_run=True, license="eupl-1.2")
    assert (upload.replaced, upload.deleted, upload.public) == (["README.md", "run.json"], ["modeling_old.py"], True)
    assert repo.commits == 1
    slmzoo.publish(model_directory, "owner/model", license="eupl-1.2")
    assert "is public" in capsys.readouterr().err
    assert {path.name: path.read_bytes() for path in upload.folder.iterdir()} == repo.files


@pytest.mark.slow
def test_another_model_and_edits_on_hub_are_rejected_unless_replaced(local_hub, train, model_directory, tmp_path):
    train("gdr-a", tmp_path / "run")
    slmzoo.publish(tmp_path / "run", "owner/model")
    train("gdr-a", tmp_path / "run", steps=8)
    assert slmzoo.publish(tmp_path / "run", "owner/model")[0].changed
    local_hub.repos["owner/foreign"] = MockRepo(files={"pytorch_model.bin": b"theirs"})
    local_hub.repos["owner/model"].files["README.md"] += b"A colleague's note"
    for source, name, message in [
        (model_directory, "owner/model", "another model"),
        (model_directory, "owner/foreign", "another model"),
        (tmp_path / "run", "owner/model", "edited on the Hub"),
    ]:
        before = local_hub.repos[name].sha
        with pytest.raises(UsageError, match=f"{message}.*`replace`"):
            slmzoo.publish(source, name)
        with pytest.raises(ValueError, match=message):
            slmzoo.load(source)[0].push_to_hub(name)
        assert local_hub.repos[name].sha == before
    assert slmzoo.publish(model_directory, "owner/model", replace=True)[0].changed


def test_hub_checks_card_before_repo_is_made_and_takes_bare_dataset_ids(local_hub, model_directory):
    card = model_directory / "README.md"
    card.write_text(card.read_text().replace("tag: text-generation", "tag: poetry\ndatasets: [wikitext]", 1))
    with pytest.raises(UsageError, match="rejects the card's header.*pipeline_tag"):
        slmzoo.publish(model_directory, "owner/model")
    assert not local_hub.repos
    card.write_text(card.read_text().replace("poetry", "text-generation"))
    assert slmzoo.publish(model_directory, "owner/model", license="llama3.2")[0].changed


@pytest.mark.parametrize("lora", [False, True])
def test_our_trainer_keeps_visibility_and_honours_trainers_options(lora, local_hub, model_directory, tmp_path):
    model, tokenizer = slmzoo.load(model_directory)
    if lora:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    repo = local_hub.repos["owner/tuned"] = MockRepo(private=True)
    options = {"hub_model_id": "owner/tuned", "hub_private_repo": False, "hub_revision": "trial", "use_cpu": True}
    arguments = TrainingArguments(tmp_path / "out", max_steps=1, save_strategy="no", disable_tqdm=True, **options)
    trainer = slmzoo.ZooTrainer(
        model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), [tokenizer("some text")]
    )
    for message in ("First", "Second"):
        trainer.train()
        assert trainer.push_to_hub(message).oid == repo.branches["trial"].sha
        assert repo.private and not repo.files and repo.branches["trial"].message == message
    assert {"model.safetensors", "tokenizer.json"} <= repo.branches["trial"].files.keys()
    trainer.args.hub_model_id = "owner/new"
    trainer.push_to_hub(private=True, revision="main")
    assert local_hub.repos["owner/new"].private and local_hub.repos["owner/new"].files


@pytest.mark.parametrize("has_slmzoo", [True, False])
def test_push_to_hub_deletes_weights_of_other_sharding(has_slmzoo, local_hub, model_directory, monkeypatch):
    model = slmzoo.load(model_directory)[0]
    if not has_slmzoo:
        monkeypatch.setitem(sys.modules, "slmzoo.cards.model_upload", None)
    for max_shard_size in ("50GB", "200KB", "50GB"):
        model.push_to_hub("owner/model", max_shard_size=max_shard_size, replace=True)
        names = {name for name in local_hub.repos["owner/model"].files if "safetensors" in name}
        assert names == {"model.safetensors"} if max_shard_size == "50GB" else "model.safetensors" not in names


def test_push_to_hub_without_slmzoo_keeps_scored_card_unless_replaced(local_hub, model_directory, monkeypatch):
    slmzoo.publish(model_directory, "owner/model")
    model = slmzoo.load(model_directory)[0]
    monkeypatch.setitem(sys.modules, "slmzoo.cards.model_upload", None)
    with pytest.raises(ValueError, match="replace=True"):
        model.push_to_hub("owner/model")
    model.push_to_hub("owner/model", replace=True)
    files = local_hub.repos["owner/model"].files
    assert "run.json" not in files and "tokenizer.json" in files and b"Bits per byte" not in files["README.md"]


def test_save_pretrained_deletes_weights_of_other_sharding(model_directory):
    model = slmzoo.load(model_directory)[0]
    for max_shard_size in ("200KB", "50GB"):
        model.save_pretrained(model_directory, max_shard_size=max_shard_size)
        assert (model_directory / "model.safetensors").exists() == (max_shard_size == "50GB")


@pytest.mark.parametrize(
    ("auto_class", "pipeline_tag"),
    [
        (AutoModelForSequenceClassification, "text-classification"),
        (AutoModelForTokenClassification, "token-classification"),
    ],
)
@pytest.mark.slow
def test_classifier_card_names_its_task(auto_class, pipeline_tag, get_trained_directory, tmp_path, monkeypatch):
    auto_class.from_pretrained(get_trained_directory("gdr-b"), num_labels=2).save_pretrained(tmp_path)
    slmzoo.load(get_trained_directory("gdr-b"))[1].save_pretrained(tmp_path)
    card = ModelCard.load(slmzoo.card(tmp_path))
    assert card.data.pipeline_tag == pipeline_tag and "text-generation" not in card.content
    with pytest.raises(UsageError, match="is a classifier"):
        slmzoo.generate(tmp_path)
    monkeypatch.chdir(tmp_path)
    (snippet,) = re.findall(r"(?ms)^```python\n(.*?)^```", card.text)
    scope = {}
    exec(snippet.replace(", trust_remote_code=True", ""), scope)
    assert "score" in scope["classifier"]("Words")[0]


@pytest.mark.slow
def test_classifier_passes_load_check(get_trained_directory, tmp_path):
    AutoModelForSequenceClassification.from_pretrained(get_trained_directory("gdr-b")).save_pretrained(tmp_path)
    assert "model.safetensors" in slmzoo.publish(tmp_path, "owner/classifier", dry_run=True)[0].files
