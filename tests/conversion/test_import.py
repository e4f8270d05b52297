import json
import shutil

import pytest
import sentencepiece
import slmzoo
import torch
from safetensors.torch import load_file, save_file
from slmzoo import UsageError
from slmzoo.modeling.gdr import GradeUpdate, compute_geometric_square
from testing_utils import assert_close, read_texts
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture
def copy_reference(shared, tmp_path):
    def copy(name):
        (tmp_path / name).mkdir()
        for path in (shared / "reference" / name).iterdir():
            shutil.copyfile(path, tmp_path / name / path.name)
        return tmp_path / name

    return copy


@pytest.mark.parametrize("name", ["mor", "gdr-a", "gdr-b", "gdr-c", "gdr-d", "gdr-d-nogeo", "lma-hindi"])
def test_reference_checkpoints_give_their_logits(shared, name, tmp_path, capsys):
    slmzoo.import_checkpoint(shared / "reference" / name, tmp_path)
    expected = load_file(shared / "reference" / name / "expected.safetensors")
    output = AutoModelForCausalLM.from_pretrained(tmp_path)(expected["input_ids"])
    assert (output.logits - expected["logits"]).abs().max() < 1e-4
    if name == "mor":
        assert output.depths.tolist() == expected["depths"].tolist()
    assert ("No tokenizer fits" in capsys.readouterr().err) == (name != "lma-hindi")
    assert (tmp_path / "README.md").exists()


def test_geometric_product_matches_clifford_algebra_library():
    algebra = pytest.importorskip("kingdon").Algebra(3)
    blades = ("e", "e1", "e2", "e12", "e3", "e13", "e23", "e123")
    multivectors = torch.randn(5, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for values, *actual in zip(multivectors, *compute_geometric_square(multivectors), strict=True):
        m = algebra.multivector(**dict(zip(blades, values.tolist(), strict=True)))
        for grade, part in zip((0, 2), actual, strict=True):
            assert part.tolist() == pytest.approx([getattr((m * m).grade(grade), blade) for blade in blades])


def test_geometric_product_does_not_overflow_fp16():
    update = GradeUpdate(slmzoo.GDRConfig(hidden_size=32, num_attention_heads=4, grade_sizes=[4, 8, 8, 4]))
    vector = torch.full((1, 8), 300.0)
    assert_close(
        update.half().compute_geometric_terms(vector.half()), update.float().compute_geometric_terms(vector), 1e-2
    )


def test_imported_hindi_tokenizer_cleans_and_then_matches_sentencepiece(shared, tmp_path):
    slmzoo.import_checkpoint(shared / "reference/lma-hindi", tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    clean = tokenizer.backend_tokenizer.normalizer.normalize_str
    messy = " हूँ\u200d  \u201cयह\u201d १०००० \u2014 है ।और\u2026\x07 ? \n\n\n\n अंत\u00a0"
    assert clean(messy) == ' हूं "यह" 10000 - है। और...?\n\nअंत'
    original = sentencepiece.SentencePieceProcessor(model_file=str(shared / "reference/lma-hindi/hindi_bpe_1000.model"))
    texts = read_texts(shared / "data/hi_web.jsonl.gz", 40)
    assert tokenizer(texts)["input_ids"] == original.encode([clean(text) for text in texts])
    assert (len(tokenizer), tokenizer.bos_token_id, tokenizer.pad_token_id) == (1000, 2, 1)


@pytest.mark.slow
def test_stock_gpt2_imports_from_hub_with_its_tokenizer(tmp_path):
    record = slmzoo.import_checkpoint("distilbert/distilgpt2", tmp_path)
    inputs = AutoTokenizer.from_pretrained(tmp_path)("Hello, small world", return_tensors="pt")
    assert inputs["input_ids"].tolist() == [
        AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode("Hello, small world")
    ]
    actual, stock = (
        AutoModelForCausalLM.from_pretrained(name)(**inputs).logits for name in (tmp_path, "distilbert/distilgpt2")
    )
    assert_close(actual, stock)
    assert record.about["base_model"] == "distilbert/distilgpt2"


@pytest.mark.parametrize("scale", [1, 2])
def test_stored_head_is_tied_only_if_it_equals_embedding(copy_reference, scale, tmp_path):
    directory = copy_reference("mor")
    weights = load_file(directory / "model.safetensors")
    expected = load_file(directory / "expected.safetensors")
    save_file(
        weights | {"language_model_head.weight": weights["embedding_layer.weight"] * scale},
        directory / "changed.safetensors",
    )
    slmzoo.import_checkpoint(directory / "changed.safetensors", tmp_path / "out")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model.config.tie_word_embeddings == (scale == 1)
    assert_close(model(expected["input_ids"]).logits, scale * expected["logits"])


@pytest.mark.parametrize(
    ("name", "weights", "settings", "message"),
    [
        ("mor", {"router.scorer.weight": torch.ones(1)}, {}, r"does not know: router\.scorer\.weight"),
        ("mor", {"final_layer_norm.bias": None}, {}, r"lacks the weights for model\.norm\.bias"),
        ("mor", {"final_layer_norm.bias": torch.ones(3)}, {}, r"shape.*final_layer_norm\.bias"),
        ("mor", {"transformer_layers.0.weight": torch.ones(1)}, {}, "older, different model"),
        ("lma-hindi", {}, {"positional": "none"}, "positional: 'none'"),
        ("lma-hindi", {}, {"window": 3}, "does not know: window"),
    ],
)
def test_import_rejects_unknown_keys_by_name(copy_reference, name, weights, settings, message, tmp_path):
    directory = copy_reference(name)
    changed = {
        key: value.clone()
        for key, value in (load_file(directory / "model.safetensors") | weights).items()
        if value is not None
    }
    save_file(changed, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | settings))
    with pytest.raises(UsageError, match=message):
        slmzoo.import_checkpoint(directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


class MaliciousPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_later_gdr_files_import_unless_gated_and_objects_are_never_unpickled(copy_reference, tmp_path):
    path = copy_reference("gdr-d") / "step-00007630.pt"
    content = torch.load(path)
    content["config"] |= {"gradient_checkpointing": True, "ce_chunk_size": 9}
    torch.save(content | {"optimizer": {"state": {}}}, path)
    assert slmzoo.import_checkpoint(path, tmp_path / "later").parameters > 0
    content["config"]["grades"]["gated"] = True
    for extra, message in (({}, "grades.gated"), ({"extra": MaliciousPickle(tmp_path / "ran")}, "never loaded")):
        torch.save(content | extra, path)
        with pytest.raises(UsageError, match=message):
            slmzoo.import_checkpoint(path, tmp_path / "out")
    assert not (tmp_path / "ran").exists()
