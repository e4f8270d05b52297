"""Classification heads under Trainer, pipelines and TRL."""

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from testing_utils import DOCUMENTS, HEADED, PRESETS, TRANSFORMERS, read_texts
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

QUIET = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True}


def test_every_transformer_of_zoo_has_heads():
    assert HEADED == TRANSFORMERS and len({PRESETS[name].model_type for name in HEADED}) >= 5


@pytest.mark.slow
def test_head_on_hindi_model_tells_hindi_from_nepali(train, shared, tmp_path):
    train("hindi-gpt", tmp_path / "base", shared / "data/hi_web.jsonl.gz", 60, {"max_documents": 300})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", id2label={0: "hi", 1: "ne"})
    texts = [read_texts(shared / f"data/flores_dev_{code}.jsonl.gz") for code in ("hi", "ne")]
    rows = [dict(tokenizer(text, truncation=True), label=label) for label in (0, 1) for text in texts[label][:700]]
    arguments = TrainingArguments(
        tmp_path, learning_rate=3e-3, num_train_epochs=2, per_device_train_batch_size=16, **QUIET
    )
    Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()
    classify = pipeline("text-classification", model, tokenizer=tokenizer, batch_size=32, truncation=True)
    right = [
        matches["label"] == code
        for code, local in zip(("hi", "ne"), texts, strict=True)
        for matches in classify(local[700:])
    ]
    assert sum(right) > 0.97 * len(right)


def test_accumulation_gives_heads_gradient_of_one_batch(get_trained_directory, tmp_path):
    rows = [{"input_ids": [5 + index, 9, 7], "label": index % 2} for index in range(8)]
    weights = []
    for passes in (1, 4):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(get_trained_directory("gdr-b"))
        settings = {"per_device_train_batch_size": 8 // passes, "gradient_accumulation_steps": passes}
        arguments = TrainingArguments(
            tmp_path, max_steps=1, optim="sgd", learning_rate=1, max_grad_norm=0, **settings, **QUIET
        )
        Trainer(model, arguments, train_dataset=rows).train()
        weights.append(model.score.weight)
    torch.testing.assert_close(*weights)


def test_token_pipeline_labels_each_token(get_trained_directory):
    model = AutoModelForTokenClassification.from_pretrained(get_trained_directory("sprint"), id2label={0: "A", 1: "B"})
    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory("sprint"))
    tag = pipeline("token-classification", model, tokenizer=tokenizer)
    texts = ["The first one", "Another and longer one, this"]
    alone = tag(texts)
    together = tag(texts, batch_size=2)
    assert [len(matches) for matches in alone] == [len(tokenizer.tokenize(text)) for text in texts]
    assert [[token["entity"] for token in row] for row in alone] == [
        [token["entity"] for token in row] for row in together
    ]


@pytest.mark.parametrize("name", ["mor", "sprint"])
def test_trls_reward_trainer_moves_router_too(name, get_trained_directory, tmp_path):
    trl = pytest.importorskip("trl")
    pairs = Dataset.from_dict({"chosen": [text[:80] for text in DOCUMENTS[:8]], "rejected": ["zz qq"] * 8})
    options = {"max_steps": 2, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True, "bf16": False}
    trl.RewardTrainer(
        str(get_trained_directory(name)), trl.RewardConfig(tmp_path, **options), train_dataset=pairs
    ).train()
    before, after = (
        load_file(index / "model.safetensors") for index in (get_trained_directory(name), tmp_path / "checkpoint-2")
    )
    watched = [key for key in before if "router" in key or "up_proj" in key]
    assert watched and not any(torch.equal(before[key], after[key]) for key in watched)
