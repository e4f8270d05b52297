"""Saving and loading, for every architecture, with and without the package."""

import ast
import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from testing_utils import (
    ARCHITECTURES,
    DEVICE,
    FAMILIES,
    PIPELINE,
    RELOAD,
    assert_close,
    build_random_model,
    every_architecture,
    make_input_ids,
    run_python,
    save_with_logits,
)
from transformers import AutoModel, AutoModelForCausalLM

OPTIONAL = ("slmzoo", "datasets", "sentencepiece", "peft", "scipy", "sklearn", "google.protobuf")
FINETUNE = """
import os, torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling
from transformers import Trainer, TrainingArguments
for directory in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=True)
    rows = [tokenizer(text * 2) for text in ("statement", "expression", "value", "object")]
    ids = torch.tensor([rows[0]["input_ids"]])
    before, out = model(ids).logits, "tuned-" + os.path.basename(directory)
    arguments = TrainingArguments(out, max_steps=2, save_steps=2, learning_rate=1e-2, use_cpu=True, disable_tqdm=True)
    Trainer(model, arguments, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows).train()
    again = AutoModelForCausalLM.from_pretrained(out + "/checkpoint-2", trust_remote_code=True)
    torch.testing.assert_close(again(ids).logits, model.eval()(ids).logits)
    assert again.config.use_cache, directory
    assert not torch.allclose(again(ids).logits, before), directory
    print("finetuned")
"""


@pytest.mark.on_device
@every_architecture
def test_reloading_gives_same_logits(name, tmp_path):
    model = build_random_model(name)
    ids = make_input_ids(2, 12)
    model.save_pretrained(tmp_path)
    for loaded in (type(model).from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(loaded.to(DEVICE)(ids).logits, model(ids).logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path).to(DEVICE)(ids)[0], model.model(ids)[0])
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="auto")(ids).logits, model(ids).logits)


@every_architecture
def test_head_stays_tied_and_embeddings_resize(name, tmp_path):
    build_random_model(name).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    ids = make_input_ids(1, 8)
    if name == "names-bigram":
        with pytest.raises(ValueError, match="cannot be resized"):
            model.resize_token_embeddings(50)
        return
    tied = model.config.tie_word_embeddings
    before = model(ids).logits
    assert ("lm_head.weight" not in load_file(tmp_path / "model.safetensors")) == tied
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.resize_token_embeddings(50, mean_resizing=False)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path)
    after = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert after.shape[-1] == 50
    # A copy head's mixture is normalized over the new tokens too.
    assert_close(after[..., :40], before, 0.3 if model.config.has_copy_head else 1e-4)


@every_architecture
def test_checkpoint_ships_only_its_own_code_with_no_other_dependency(name, tmp_path):
    model = build_random_model(name)
    model.save_pretrained(tmp_path)
    nodes = [node for path in tmp_path.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert {module.split(".")[0] for module in imported} - sys.stdlib_module_names == {"torch", "transformers"}
    assert (tmp_path / "modeling_mor.py").exists() == (model.config.model_type == "mixture_of_recursion")
    auto_map = json.loads((tmp_path / "config.json").read_text())["auto_map"]
    heads = {"AutoModelForSequenceClassification", "AutoModelForTokenClassification"}
    assert auto_map.keys() - heads == {"AutoConfig", "AutoModel", "AutoModelForCausalLM"}


def test_saving_again_renews_bundled_code(tmp_path):
    directory = save_with_logits("gdr-d", tmp_path)
    current = (directory / "modeling_layers.py").read_text()
    (directory / "modeling_layers.py").write_text("from transformers import SomethingRemoved")
    AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True).save_pretrained(directory)
    expected = load_file(directory / "expected")
    assert (directory / "modeling_layers.py").read_text() == current
    assert torch.equal(AutoModelForCausalLM.from_pretrained(directory)(expected["ids"]).logits, expected["logits"])


@pytest.mark.for_all_architectures
@pytest.mark.slow
def test_every_architecture_loads_and_saves_itself_without_package(tmp_path):
    directories = [save_with_logits(name, tmp_path / name) for name in ARCHITECTURES]
    odd = [shutil.copytree(directories[0], tmp_path / name) for name in ("m-0.1", "24k", "my model", "here")]
    # The Hub cache keeps files under other names and links to them.
    (snapshot := tmp_path / "snapshot").mkdir()
    for index, path in enumerate(directories[-1].iterdir()):
        (snapshot / path.name).symlink_to(shutil.copy(path, tmp_path / f"blob{index}"))
    indices = [*directories, *odd[:-1], snapshot, "."]
    assert run_python(RELOAD, *indices, cwd=odd[-1], without=(*OPTIONAL, "accelerate")).count("loaded") == len(indices)


@pytest.mark.for_all_architectures
@pytest.mark.slow
def test_saved_runs_work_with_pipeline_and_trainer_without_slmzoo(get_trained_directory, tmp_path):
    directories = [get_trained_directory(name) for name in (*FAMILIES, "mor-token")]
    assert run_python(PIPELINE, *directories, cwd=tmp_path, without=(*OPTIONAL, "accelerate")).count(
        "generated"
    ) == len(directories)
    assert run_python(FINETUNE, *directories, cwd=tmp_path, without=OPTIONAL).count("finetuned") == len(directories)


@pytest.mark.parametrize("imports", ["import slmzoo, transformers", "import slmzoo.configuration.gdr, transformers"])
@pytest.mark.slow
def test_importing_package_registers_zoo(imports, tmp_path):
    code = f"{imports}\nprint(type(transformers.AutoConfig.for_model('gdr', use_loop=True)).__name__)"
    assert run_python(code, cwd=tmp_path, without=()) == "GDRConfig\n"
