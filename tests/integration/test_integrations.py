"""PEFT, TRL, torch.compile, lm-evaluation-harness, evaluate and `slmzoo finetune`, with the real libraries."""

import gzip
import json

import numpy as np
import pytest
import slmzoo
import torch
from safetensors.torch import load_file
from slmzoo.evaluation.perplexity import score_documents
from slmzoo.preprocessing.tokenization import encode_texts
from testing_utils import (
    DOCUMENTS,
    FAMILIES,
    TRANSFORMERS,
    WORDS,
    assert_close,
    build_random_model,
    every_architecture,
    make_input_ids,
    run_python,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

QUICK = {"batch_size": 2, "samples": 0, "validations": 1, "score_chars": 3000, "sequence_length": 32}
TEXT_FAMILIES = [name for name in FAMILIES if not name.startswith("names")]


@every_architecture
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_lora_needs_no_targets_and_adapter_merged_and_reloaded_agree(name, tmp_path):
    peft = pytest.importorskip("peft")
    ids = make_input_ids(2, 10)
    before = build_random_model(name)(ids).logits
    model = peft.get_peft_model(build_random_model(name), peft.LoraConfig(task_type="CAUSAL_LM"))
    model(ids, labels=ids).loss.backward()
    torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 0.01).step()
    adapted = model.eval()(ids).logits
    assert not torch.allclose(adapted, before, atol=1e-3)
    assert model.generate(ids, max_new_tokens=3, pad_token_id=0).shape == (2, 13)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(peft.PeftModel.from_pretrained(build_random_model(name), tmp_path / "adapter")(ids).logits, adapted)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")(ids).logits, adapted)


@every_architecture
@pytest.mark.slow
def test_default_sft_trainer_trains_every_weight_router_too(name, get_trained_directory, tmp_path):
    trl = pytest.importorskip("trl")
    datasets = pytest.importorskip("datasets")
    texts = datasets.Dataset.from_dict(
        {"text": WORDS[:4] if name.startswith("names") else [text[:99] for text in DOCUMENTS[:4]]}
    )
    directory = get_trained_directory(name)
    arguments = trl.SFTConfig(tmp_path, max_steps=2, learning_rate=1e-3, use_cpu=True, disable_tqdm=True)
    trl.SFTTrainer(str(directory), arguments, train_dataset=texts).train()
    before, after = (load_file(index / "model.safetensors") for index in (directory, tmp_path / "checkpoint-2"))
    idle = ("geo_", "gdr.gate_") if name == "gdr-d-nogeo" else ("k_proj.bias", "copy_head")
    assert not [key for key in before if torch.equal(before[key], after[key]) and not any(part in key for part in idle)]


@every_architecture
@pytest.mark.slow
def test_torch_compile_gives_same_loss(name):
    torch.compiler.reset()
    model = build_random_model(name)
    ids = make_input_ids(2, 6)
    compiled = torch.compile(model, backend="eager", fullgraph=model._can_compile_fullgraph)
    assert_close(compiled(ids, labels=ids, use_cache=False).loss, model(ids, labels=ids).loss)


@every_architecture
def test_sampling_streamers_and_stop_strings(name, get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory(name))
    inputs = tokenizer("the", return_tensors="pt").to(model.device)

    def sample_text(**options):
        torch.manual_seed(0)
        output = model.generate(**inputs, do_sample=True, top_p=0.9, min_new_tokens=20, max_new_tokens=20, **options)
        return tokenizer.decode(output[0], skip_special_tokens=True)

    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    complete = sample_text(streamer=streamer)
    assert "".join(streamer) == complete
    stop = next(letter for letter in complete[5:] if letter.isalpha() and letter.isascii())
    cut = sample_text(stop_strings=[stop], tokenizer=tokenizer)
    assert complete.startswith(cut) and len(cut) < len(complete) and stop in cut[3:]


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["mor", "names-lstm"])
@pytest.mark.slow
def test_finetuning_improves_held_out_text_from_bf16_weights(
    name, lora, get_trained_directory, text_dataset_path, word_list_path, tmp_path
):
    model, tokenizer = slmzoo.load(get_trained_directory(name))
    for part in (model.bfloat16(), tokenizer):
        part.save_pretrained(tmp_path / "base")
    out = tmp_path / "out"
    data = word_list_path if name.startswith("names") else text_dataset_path
    settings = QUICK | {"batch_size": 16}
    slmzoo.finetune(tmp_path / "base", data, out=out, lora=lora, max_steps=4, set=settings)
    record = slmzoo.finetune(tmp_path / "base", data, out=out, lora=lora, max_steps=12, set=settings)
    assert record.scores["test"]["bits_per_byte"] < record.base_scores["test"]["bits_per_byte"]
    assert {weight.dtype for weight in load_file(out / "model.safetensors").values()} == {torch.float32}
    assert (
        json.loads((out / "config.json").read_text())["use_cache"]
        and "fine-tuned from base" in (out / "README.md").read_text()
    )
    if lora:
        adapted = pytest.importorskip("peft").PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32), out / "adapter"
        )
        assert_close(
            adapted(make_input_ids(1, 9) % 20).logits,
            AutoModelForCausalLM.from_pretrained(out)(make_input_ids(1, 9) % 20).logits,
        )


@pytest.mark.slow
def test_merged_lora_loads_without_package(get_trained_directory, text_dataset_path, tmp_path):
    slmzoo.finetune(
        get_trained_directory("gdr-d"), text_dataset_path, out=tmp_path / "out", lora=True, max_steps=2, set=QUICK
    )
    code = "import transformers; print(transformers.pipeline('text-generation', 'out', trust_remote_code=True)('Hi'))"
    assert "'generated_text': " in run_python(code, cwd=tmp_path, without=("slmzoo", "peft"))


@pytest.mark.slow
def test_stock_model_finetunes_and_its_card_names_it(text_dataset_path, tmp_path):
    record = slmzoo.finetune(
        "distilbert/distilgpt2", text_dataset_path, out=tmp_path, lora=True, max_steps=4, set=QUICK | {"score_chars": 1}
    )
    assert record.scores["test"]["bits_per_byte"] < record.base_scores["test"]["bits_per_byte"]
    card = (tmp_path / "README.md").read_text()
    assert "base_model: distilbert/distilgpt2" in card and "trust_remote_code" not in card


@pytest.fixture(scope="module")
def task_files(shared, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    definitions = {
        "flores_dev_en": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
        "wikitext2_raw_test": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{text}}"},
        "lambada_openai_test": {
            "output_type": "loglikelihood",
            "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
            "doc_to_target": "{{' ' + text.split(' ')[-1]}}",
        },
        "blimp_anaphor_number_agreement": {
            "output_type": "multiple_choice",
            "doc_to_text": "",
            "doc_to_target": 0,
            "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
        },
    }
    for name, definition in definitions.items():
        loading = {
            "data_files": {"test": str(shared.resolve() / "data" / f"{name}.jsonl.gz")},
            "cache_dir": str(directory / "cache"),
        }
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": loading, "test_split": "test"}
        (directory / f"{name}.yaml").write_text(json.dumps(task | definition))
    return sorted(directory.glob("*.yaml"))


@pytest.mark.parametrize("name", TEXT_FAMILIES)
@pytest.mark.slow
def test_harness_scores_each_family_and_agrees_on_bits_per_byte(name, get_trained_directory, shared, task_files):
    pytest.importorskip("lm_eval")
    tasks = slmzoo.eval(get_trained_directory(name), tasks=task_files, limit=3)["tasks"]
    assert tasks["lambada_openai_test"]["metrics"]["perplexity"] > 1
    for text in ("flores_dev_en", "wikitext2_raw_test"):
        actual = slmzoo.eval(get_trained_directory(name), shared / "data" / f"{text}.jsonl.gz", limit=3)
        assert tasks[text]["metrics"]["bits_per_byte"] == pytest.approx(actual["bits_per_byte"], abs=1e-5)


def test_task_accuracy_is_share_of_pairs_that_model_ranks_rightly(get_trained_directory, shared, task_files):
    pytest.importorskip("lm_eval")
    model_and_tokenizer = model, tokenizer = slmzoo.load(get_trained_directory("sprint"))
    with gzip.open(shared / "data/blimp_anaphor_number_agreement.jsonl.gz") as file:
        rows = [json.loads(line) for line in file][:40]

    def nats(text):
        return score_documents(model, tokenizer, [" " + text]).nats

    right = sum(nats(row["sentence_good"]) < nats(row["sentence_bad"]) for row in rows)
    (result,) = slmzoo.eval(model_and_tokenizer, tasks=task_files[:1], limit=40)["tasks"].values()
    assert 0 < right < 40 and result["metrics"]["acc"] == pytest.approx(right / 40)


def test_numpy_metrics_are_saved(train, task_files, tmp_path, monkeypatch):
    metrics = {"f1,none": np.float64(0.25), "mcc,none": np.float32(0.5), "count,none": np.int64(2)}
    report = {"results": {"task": metrics}, "n-samples": {}}
    monkeypatch.setattr(pytest.importorskip("lm_eval"), "simple_evaluate", lambda *_, **__: report)
    train("gdr-a", tmp_path)
    slmzoo.eval(tmp_path, tasks=task_files[:1], save=True)
    assert json.loads((tmp_path / "run.json").read_text())["tasks"]["task"]["metrics"] == {
        "f1": 0.25,
        "mcc": 0.5,
        "count": 2,
    }


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_prefix_tuning_trains_and_generates(name):
    peft = pytest.importorskip("peft")
    ids = make_input_ids(2, 9)
    model = peft.get_peft_model(
        build_random_model(name), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    )
    mask = torch.ones_like(ids)
    model(input_ids=ids, attention_mask=mask, labels=ids).loss.backward()
    assert model.prompt_encoder["default"].embedding.weight.grad.any()
    written = model.eval().generate(input_ids=ids, attention_mask=mask, max_new_tokens=5, pad_token_id=0)
    logits = model(input_ids=written, attention_mask=torch.ones_like(written)).logits
    assert torch.equal(logits[:, 8:-1].argmax(-1), written[:, 9:])


@pytest.mark.parametrize("name", ["mor", "mor-token"])
def test_exported_program_keeps_recursion_steps_unused_by_example(name):
    model = build_random_model(name).requires_grad_(False)
    rows = sorted(make_input_ids(200, 2)[:, None], key=lambda ids: int(model(ids).depths.max()))
    assert model(rows[0]).depths.max() < model(rows[-1]).depths.max()
    options = {"attention_mask": torch.ones_like(rows[0]), "use_cache": False, "return_dict": False}
    exported = torch.export.export(model, (rows[0],), options).module()
    assert_close(exported(rows[-1], **options)[0], model(rows[-1]).logits)


@pytest.mark.slow
def test_lm_eval_command_loads_saved_runs_without_slmzoo(get_trained_directory, task_files, tmp_path):
    pytest.importorskip("lm_eval")
    code = "from lm_eval.__main__ import cli_evaluate; cli_evaluate()"
    model = f"pretrained={get_trained_directory('mor')},trust_remote_code=True"
    arguments = ["--model", "hf", "--model_args", model, "--tasks", task_files[0], "--limit", 2, "--device", "cpu"]
    assert "blimp_anaphor_number_agreement" in run_python(code, *arguments, cwd=tmp_path)


def test_harness_scores_names_model_but_for_its_end_marks(get_trained_directory):
    harness = pytest.importorskip("lm_eval.models.huggingface")
    model, tokenizer = slmzoo.load(get_trained_directory("names-gru"))
    request = pytest.importorskip("lm_eval.api.instance").Instance("loglikelihood_rolling", {}, ("value",), 0)
    (likelihood,) = harness.HFLM(model, tokenizer=tokenizer, add_bos_token=False).loglikelihood_rolling([request])
    ids = tokenizer("value", return_tensors="pt")["input_ids"].to(model.device)
    assert likelihood == pytest.approx(-5 * model(ids, labels=ids).loss.item(), abs=1e-4)


def test_task_results_are_saved_to_card(train, task_files, tmp_path):
    pytest.importorskip("lm_eval")
    train("gdr-a", tmp_path)
    slmzoo.eval(tmp_path, tasks=task_files[:1], limit=2, save=True)
    assert "| blimp_anaphor_number_agreement | acc |" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_tasks_follow_depth_and_int8(get_trained_directory, shared, task_files):
    pytest.importorskip("lm_eval")
    matches = set()
    text = shared / "data" / "flores_dev_en.jsonl.gz"
    for options in ({"depth": 1}, {"depth": 5}, {"depth": 5, "int8": True}):
        result = slmzoo.eval(get_trained_directory("mor"), text, tasks=task_files[1:2], limit=2, **options)
        assert result["tasks"]["flores_dev_en"]["metrics"]["bits_per_byte"] == pytest.approx(
            result["bits_per_byte"], abs=1e-4
        )
        matches.add(result["bits_per_byte"])
    assert len(matches) == 3


def test_metrics_load_as_evaluate_modules(get_trained_directory, text_dataset_path, tmp_path):
    evaluate = pytest.importorskip("evaluate")
    directory = get_trained_directory("mor")
    bits, repetition = (
        evaluate.load(slmzoo.metric_path(name), cache_dir=tmp_path) for name in ("bits_per_byte", "repetition")
    )
    assert (
        bits.compute(predictions=DOCUMENTS[:3], model_id=directory)["bits_per_byte"]
        == slmzoo.eval(directory, text_dataset_path, limit=3)["bits_per_byte"]
    )
    assert repetition.compute(predictions=["a b a b a b a", "c d e f"]) == pytest.approx(
        {"repetition_4": 0.25, "distinct_1": 6 / 11, "distinct_2": 5 / 9}
    )
    tokenizer = AutoTokenizer.from_pretrained(directory)
    (ids,) = encode_texts(tokenizer, DOCUMENTS[:1])
    assert repetition.compute(predictions=DOCUMENTS[:1], tokenizer=tokenizer)["distinct_1"] == len(set(ids)) / len(ids)
