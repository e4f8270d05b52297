import json
import os
import shutil
import subprocess

import pytest
import slmzoo
import torch
from slmzoo import UsageError
from slmzoo.preprocessing.tokenizer_training import train_sentencepiece
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.training.data_loading import build_dataset
from testing_utils import (
    DOCUMENTS,
    assert_close,
    build_random_model,
    build_reference_model,
    make_input_ids,
    read_texts,
    run_python,
)
from tokenizers import normalizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

SAMPLES = ["It's 2024: naïve  spaces\n\n and a tab\t.", "विद्यार्थी किताबें पढ़ते हैं। १२३"]


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("c4-gpt-mini", "gpt2"),
        ("hindi-gpt", "gpt2"),
        ("names-transformer", "gpt2"),
        ("gdr-a", "llama"),
        ("gdr-b", "llama"),
    ],
)
def test_stock_exports_give_equal_logits_and_ids(name, stock, get_trained_directory, tmp_path):
    build_random_model(name).save_pretrained(tmp_path / "lively")
    for source, out in ((tmp_path / "lively", tmp_path / "first"), (get_trained_directory(name), tmp_path / "second")):
        slmzoo.export(source, "transformers", out)
        exported, actual = (AutoModelForCausalLM.from_pretrained(directory) for directory in (out, source))
        assert exported.config.model_type == stock and not list(out.glob("*.py"))
        assert_close(exported(make_input_ids(2, 30) % 27).logits, actual(make_input_ids(2, 30) % 27).logits)
    assert AutoTokenizer.from_pretrained(out)(SAMPLES) == AutoTokenizer.from_pretrained(source)(SAMPLES)
    assert f"{exported.num_parameters():,} parameters" in (out / "README.md").read_text()


@pytest.mark.parametrize(("name", "reason"), [("mor", "router"), ("gdr-d", "grade update"), ("names-lstm", "char_rnn")])
@pytest.mark.parametrize("format", ["transformers", "gguf"])
def test_export_rejects_models_without_stock_equivalent(name, reason, format, get_trained_directory, tmp_path):
    with pytest.raises(UsageError, match=reason):
        slmzoo.export(get_trained_directory(name), format, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_gguf_rejects_to_drop_tokenizers_cleaning_unasked(shared, tmp_path):
    slmzoo.import_checkpoint(shared / "reference/lma-hindi", tmp_path / "model")
    with pytest.raises(UsageError, match="`skip_cleaning`"):
        slmzoo.export(tmp_path / "model", "gguf", tmp_path / "a.gguf")
    assert slmzoo.export(tmp_path / "model", "gguf", tmp_path / "a.gguf", precision="q8_0", skip_cleaning=True).exists()


def llama_cpp(tool, *arguments):
    if not (program := shutil.which(tool, path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama.cpp is not on PATH or in LLAMA_CPP_BIN")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout.decode(errors="replace")


@pytest.mark.parametrize("name", ["c4-gpt-mini", "hindi-gpt", "gdr-b"])
@pytest.mark.slow
def test_llama_cpp_gives_same_ids_and_greedy_text(name, train, shared, tmp_path):
    texts = read_texts(shared / "data/hi_web.jsonl.gz", 30) if name == "hindi-gpt" else DOCUMENTS[:30]
    (tmp_path / "data.json").write_text(json.dumps(texts))
    # Learning the text verbatim keeps greedy choices clear of rounding.
    by_heart = {"max_documents": 1, "dropout": "never", "keep_best": False, "sequence_length": 64}
    train(name, tmp_path / "model", tmp_path / "data.json", steps=100, set=by_heart)
    model, tokenizer = slmzoo.load(tmp_path / "model")
    corpus = build_dataset(
        resolve_train_config(name, tmp_path / "data.json", out=tmp_path / "unused", size="tiny", set=by_heart)
    )[0]
    prompt = tokenizer.decode(corpus.tokens[1:60].tolist()).strip()[:60].rsplit(" ", 1)[0]
    inputs = tokenizer(prompt, return_tensors="pt").to(model.device)
    with torch.no_grad():
        expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=16)[0], skip_special_tokens=True)
    for precision in ("f16", "q8_0"):
        path = slmzoo.export(tmp_path / "model", "gguf", tmp_path / f"{precision}.gguf", precision=precision)
        # This tool is greedy and prints directly; the others' background logger can lose the last tokens on exit.
        assert llama_cpp("llama-simple", "-m", path, "-n", 16, prompt).strip() == expected.strip()
    complete = "\n".join([*SAMPLES, *texts[:5], "end"])
    (tmp_path / "text.txt").write_text(complete, encoding="utf-8")
    ids = llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode(complete)


WRITE_UP = """
import re, textwrap, datasets, transformers
mor_source, c4_source, mor, c4 = sys.argv[1:]
datasets.load_dataset = lambda name: datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["some words here"] * 4}))
scope, text = {}, open(mor_source, encoding="utf-8").read().split("## Technical Architecture")[0]
for snippet in re.findall(r"(?ms)^```python\\n(.*?)^```", text):
    exec(snippet.replace("Girinath11/recursive-language-model-48m", mor), scope)
assert scope["trainer"].state.global_step == 1 and scope["greedy_output"].ndim == 2

# This write-up's code has lost its fences and indentation.
text = open(c4_source, encoding="utf-8").read().replace("GiangSon-5/c4-gpt-mini-causallm", c4)
code = text[text.index("import torch") : text.index("Verbatim continuations")]
exec(re.sub("Or run via.*", "", code).replace("no_grad():\\n", "no_grad(): "), scope)
assert scope["result"][0]["generated_text"].startswith("The future")
print("examples ran")
"""


@pytest.mark.parametrize("form", ["exported", "registered"])
@pytest.mark.slow
def test_write_ups_examples_run_with_only_name_changed(form, shared, get_trained_directory, tmp_path):
    # The C4 examples do not trust remote code, so they need the stock export or `import slmzoo`.
    c4 = (
        slmzoo.export(get_trained_directory("c4-gpt-mini"), "transformers", tmp_path / "c4")
        if form == "exported"
        else get_trained_directory("c4-gpt-mini")
    )
    code, without = (WRITE_UP, ["slmzoo"]) if form == "exported" else ("import slmzoo" + WRITE_UP, [])
    sources = [shared.resolve() / "sources" / name for name in ("mixture-of-recursion.md", "c4-gpt-mini.md")]
    assert "examples ran" in run_python(code, *sources, get_trained_directory("mor"), c4, cwd=tmp_path, without=without)


@pytest.mark.slow
def test_llama_cpp_generates_past_short_position_table(get_trained_directory, tmp_path):
    path = slmzoo.export(get_trained_directory("c4-gpt-mini"), "gguf", tmp_path / "a.gguf")
    assert (
        llama_cpp("llama-completion", "-m", path, "-p", "The", "-n", 400, "--ignore-eos", "-t", 1)
        .strip()
        .startswith("The")
    )


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
@pytest.mark.slow
def test_external_model_runs_in_llama_cpp(name, tmp_path):
    model, tokenizer = slmzoo.load(name)
    inputs = tokenizer("In 1969 the first", return_tensors="pt").to(model.device)
    expected = tokenizer.decode(model.generate(**inputs, max_new_tokens=10, do_sample=False)[0])
    path = slmzoo.export(name, "gguf", tmp_path / "model.gguf")
    assert llama_cpp("llama-simple", "-m", path, "-n", 10, "In 1969 the first").strip() == expected.strip()
    (tmp_path / "text.txt").write_text(complete := "\n".join([*SAMPLES, "end"]), encoding="utf-8")
    ids = llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode(complete)


def test_another_layout_is_sent_to_llama_cpps_own_converter(get_trained_directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory("gdr-b"))
    model = build_reference_model("llama", len(tokenizer))
    model.config.rope_parameters |= {"rope_type": "linear", "factor": 2.0}
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    with pytest.raises(UsageError, match="convert_hf_to_gguf.py"):
        slmzoo.export(tmp_path / "model", "gguf", tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()


@pytest.mark.slow
@pytest.mark.parametrize("style", ["normalizer", "metaspace"])
def test_llama_2_tokenizer_gives_same_ids_in_llama_cpp(style, tmp_path):
    backend = json.loads(train_sentencepiece(DOCUMENTS[:40], 600, False).backend_tokenizer.to_str())["model"]
    vocabulary = {token.replace(" ", "▁"): index for token, index in backend["vocab"].items()}
    merges = [
        tuple(part.replace(" ", "▁") for part in model_and_tokenizer) for model_and_tokenizer in backend["merges"]
    ]
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True)
    if style == "normalizer":
        legacy = tokenizer.backend_tokenizer
        legacy.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        legacy.pre_tokenizer = None
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=legacy, **tokenizer.special_tokens_map)
    build_reference_model("llama", len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    path = slmzoo.export(tmp_path, "gguf", tmp_path / "model.gguf")
    text = "\n".join([*SAMPLES, DOCUMENTS[50], "end"])
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    ids = llama_cpp("llama-tokenize", "-m", path, "-f", tmp_path / "text.txt", "--ids", "--no-escape", "--log-disable")
    assert json.loads(ids) == tokenizer.encode(text)
