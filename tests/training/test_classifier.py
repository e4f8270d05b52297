"""A classifier's path: training, scoring, classifying, its card, export and publishing."""

import io
import json
import re
import shutil

import numpy as np
import pytest
import slmzoo
from classifier_helpers import KEYWORDS, make_examples, write_examples
from docs_helpers import find_code_blocks
from hypothesis import given
from hypothesis import strategies as st
from onnx_helpers import run_node
from slmzoo.cli.classifier_formatting import format_classifier_metrics
from slmzoo.cli.main import main
from slmzoo.evaluation.classification import compute_macro_f1
from slmzoo.records.run_record import read_record, to_json_dict
from slmzoo.training.token_scores import RIDGE_PENALTY, build_bags, build_token_features, fit_linear_classifier
from testing_utils import build_reference_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    pipeline,
)

TEXTS = [text for text, _ in make_examples(4, seed=1)] + ["owl", "hammer " * 600]
QUICK = {"validations": 1}


@pytest.fixture
def examples_path(tmp_path):
    return write_examples(tmp_path / "topics.csv", make_examples(60, seed=2))


def assert_same_predictions(actual, expected, tolerance=1e-3):
    assert [prediction.scores for prediction in actual] == [
        pytest.approx(entry.scores, abs=tolerance) for entry in expected
    ]


def test_classifier_learns_and_agrees_with_pipeline(classifier_directory):
    test = read_record(classifier_directory).classification["test"]
    assert test.accuracy > 0.9 and test.baseline.accuracy > 0.9 and test.seen_share == 0
    assert np.sum(test.confusion_matrix, axis=1).tolist() == [4, 4, 4]
    expected = pipeline("text-classification", classifier_directory)(TEXTS, truncation=True, batch_size=3)
    actual = slmzoo.classify(classifier_directory, TEXTS)
    assert [(entry.label, entry.score) for entry in actual] == [
        (row["label"], pytest.approx(row["score"], abs=1e-4)) for row in expected
    ]
    assert slmzoo.classify(classifier_directory, "a mango").label == "fruit"


def test_card_states_classifier_results_as_text(classifier_directory):
    card = (classifier_directory / "README.md").read_text()
    assert "pipeline_tag: text-classification" in card and "type: accuracy" in card and "TF-IDF's accuracy" in card
    assert "<b>" not in card and "Bits per byte" not in card and "Tokens seen" not in card
    assert not any(word in card for words in KEYWORDS.values() for word in words if len(word) > 4)


def test_eval_repeats_test_score_and_marks_training_examples(classifier_directory, examples_path, tmp_path, capsys):
    stored = to_json_dict(read_record(classifier_directory).classification["test"])
    result = slmzoo.eval(classifier_directory)
    assert {name: result[name] for name in stored} == stored | {
        "nats_per_example": pytest.approx(stored["nats_per_example"])
    }
    directory = shutil.copytree(classifier_directory, tmp_path / "copy")
    main(["eval", str(directory), "--data", str(write_examples(tmp_path / "seen.csv", make_examples())), "--save"])
    assert "NOT HELD OUT: the model was trained on 80.0%" in capsys.readouterr().out
    assert "seen.csv, 80.0% seen in training" in (directory / "README.md").read_text()
    with pytest.raises(slmzoo.UsageError, match="labels that the classifier lacks: fish"):
        slmzoo.eval(directory, slmzoo.Texts([{"text": "A cod", "label": "fish"}]))


def test_report_says_when_tfidf_wins(classifier_directory):
    metrics = to_json_dict(read_record(classifier_directory).classification["test"])
    metrics |= {"accuracy": 0.5, "baseline": {"accuracy": 0.75, "macro_f1": 0.7, "verdict": "worse"}}
    assert "TF-IDF WINS by 25.0 points." in format_classifier_metrics("test", metrics, True)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=20))
def test_macro_f1_is_scikit_learns(pairs):
    from sklearn.metrics import f1_score

    true_ids, predicted_ids = np.array(pairs).T
    assert compute_macro_f1(true_ids, predicted_ids) == pytest.approx(
        f1_score(true_ids, predicted_ids, average="macro")
    )


def test_token_table_is_ridge_regression(get_trained_directory):
    from sklearn.linear_model import Ridge

    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory("sprint"))
    sequences = tokenizer([text for text, _ in make_examples(30)]).input_ids
    label_ids = np.arange(30) % 3
    linear = fit_linear_classifier(tokenizer, sequences, label_ids, (len(tokenizer), 3), None)
    bags = build_bags(sequences, len(tokenizer))
    features = (bags @ build_token_features(tokenizer, bags, None)[0]).toarray()
    expected = Ridge(RIDGE_PENALTY).fit(features, np.eye(3)[label_ids]).predict(features)
    assert linear.compute_scores(sequences) == pytest.approx(expected, abs=0.01)


def test_command_classifies_arguments_or_standard_input(classifier_directory, capsys, monkeypatch):
    main(["classify", str(classifier_directory), "a mango", "the hammer"])
    assert [line.split("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["fruit", "tool"]
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffa mango\r\n\r\nthe hammer".encode())))
    main(["classify", str(classifier_directory), "--json"])
    assert [entry["label"] for entry in json.loads(capsys.readouterr().out)] == ["fruit", "tool"]


def test_wrong_kind_of_model_names_right_command(classifier_directory, get_trained_directory, tmp_path):
    for call, message in (
        (lambda: slmzoo.classify(get_trained_directory("sprint"), "a"), "`task` classify"),
        (lambda: slmzoo.generate(classifier_directory), "slmzoo classify"),
        (lambda: slmzoo.export(classifier_directory, "gguf", tmp_path / "a.gguf"), "ONNX only"),
        (lambda: slmzoo.classify(classifier_directory, ["a", " "]), "Text 2 is empty"),
    ):
        with pytest.raises(slmzoo.UsageError, match=message):
            call()


def test_labeled_file_without_task_names_option(get_trained_directory, tmp_path, capsys):
    path = write_examples(tmp_path / "topics.csv", make_examples(300))
    slmzoo.finetune(get_trained_directory("gdr-b"), path, dry_run=True, tflops=1)
    assert capsys.readouterr().err.count("--task classify") == 1


@pytest.mark.slow
def test_run_resumes_extends_and_rejects_other_examples(get_trained_directory, examples_path, tmp_path):
    base = get_trained_directory("mor")
    out = tmp_path / "run"
    plan = slmzoo.finetune(base, examples_path, task="classify", max_steps=2, dry_run=True)
    first = slmzoo.finetune(base, examples_path, task="classify", out=out, max_steps=2, set=QUICK)
    assert (plan.parameters, plan.steps) == (first.parameters, 2)
    assert slmzoo.finetune(base, examples_path, out=out) == read_record(out)
    assert slmzoo.finetune(base, examples_path, out=out, max_steps=4).training.steps == 4
    with pytest.raises(slmzoo.UsageError, match="different examples"):
        slmzoo.finetune(base, write_examples(tmp_path / "other.csv", make_examples(60, seed=3)), out=out)


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", False), ("llama", True), ("sprint", True)])
def test_stock_models_and_lora_become_classifiers(kind, lora, get_trained_directory, examples_path, tmp_path):
    base = get_trained_directory("sprint")
    if kind != "sprint":
        tokenizer = AutoTokenizer.from_pretrained(base)
        base = tmp_path / "base"
        for part in (build_reference_model(kind, len(tokenizer)), tokenizer):
            part.save_pretrained(base)
    record = slmzoo.finetune(
        base, examples_path, task="classify", out=tmp_path / "run", max_steps=3, lora=lora, set=QUICK
    )
    assert slmzoo.eval(tmp_path / "run")["nats_per_example"] == pytest.approx(
        record.classification["test"].nats_per_example, rel=1e-3
    )
    assert_same_predictions(
        slmzoo.classify(tmp_path / "run", TEXTS), [slmzoo.classify(tmp_path / "run", text) for text in TEXTS]
    )


@pytest.fixture
def stock_trained_directory(get_trained_directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory("mor"))
    labels = list(KEYWORDS)
    model = AutoModelForSequenceClassification.from_pretrained(
        get_trained_directory("mor"), id2label=dict(enumerate(labels))
    )
    rows = [dict(tokenizer(text), label=labels.index(label)) for text, label in make_examples(16)]
    arguments = TrainingArguments(tmp_path / "stock", max_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    return tmp_path / "stock"


def test_classifier_of_stock_trainer_is_scored_and_gets_card(stock_trained_directory, examples_path):
    result = slmzoo.eval(stock_trained_directory, examples_path, save=True)
    assert result["examples"] == 60 and "baseline" not in result
    assert f"{result['accuracy']:.3f}" in (stock_trained_directory / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["classifier_directory", "stock_trained_directory"])
def test_export_classifies_alike_and_is_published(fixture, request, examples_path, local_hub, tmp_path):
    directory = request.getfixturevalue(fixture)
    export = slmzoo.export(directory, "onnx", tmp_path / "export")
    expected = slmzoo.classify(directory, TEXTS)
    assert_same_predictions(slmzoo.classify(export, TEXTS), expected)
    assert_same_predictions(slmzoo.classify(export, TEXTS, int8=True), expected, 0.1)
    assert slmzoo.eval(export, examples_path)["accuracy"] == slmzoo.eval(directory, examples_path)["accuracy"]
    assert "pipeline_tag: text-classification" in (export / "README.md").read_text()
    slmzoo.publish(directory, "owner/topics", onnx=[export])
    assert {"model.safetensors", "onnx/model.onnx"} <= local_hub.repos["owner/topics"].files.keys()
    printed = run_node(export / "card.mjs", find_code_blocks(export / "README.md", "js")[0])
    score = float(re.search(r"score: ([\d.]+)", printed)[1])
    assert score == pytest.approx(slmzoo.classify(directory, "Your text").score, abs=1e-3)


@pytest.mark.slow
def test_token_classifier_is_published_with_true_card(get_trained_directory, tmp_path):
    base = get_trained_directory("sprint")
    model = AutoModelForTokenClassification.from_pretrained(base, id2label={0: "O", 1: "PERSON"})
    for part in (model, AutoTokenizer.from_pretrained(base)):
        part.save_pretrained(tmp_path / "tagger")
    (upload,) = slmzoo.publish(tmp_path / "tagger", "owner/tagger", dry_run=True)
    card = (upload.folder / "README.md").read_text()
    assert "pipeline_tag: token-classification" in card and "| Labels | O, PERSON |" in card


@pytest.mark.slow
def test_sentence_transformer_embeds_with_zoo_model(get_trained_directory):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    model = sentence_transformers.SentenceTransformer(str(get_trained_directory("sprint")), trust_remote_code=True)
    together = model.encode(TEXTS[:5])
    assert together.shape == (5, 64)
    assert together[4] == pytest.approx(model.encode(TEXTS[4]), abs=1e-4)
