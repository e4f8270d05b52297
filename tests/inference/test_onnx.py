"""ONNX exports against the models that they were traced from."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import slmzoo
import torch
from docs_helpers import ROOT, find_code_blocks
from hypothesis import given
from hypothesis import strategies as st
from onnx_helpers import export_and_load_onnx, run_node
from slmzoo.cli.main import main
from slmzoo.conversion.export_onnx import write_onnx
from slmzoo.inference.loading import load_tokenizer
from slmzoo.inference.onnx import export as writing
from slmzoo.inference.onnx.config import OnnxModelConfig, to_config_dict
from slmzoo.inference.onnx.constants import GRAPH_FILES
from slmzoo.inference.onnx.quantization import quantize_blocks
from slmzoo.modeling.forward_context import find_last_true_index
from testing_utils import (
    ARCHITECTURES,
    DOCUMENTS,
    assert_close,
    build_random_model,
    build_reference_model,
    make_input_ids,
    run_python,
)
from tokenizers import pre_tokenizers
from transformers import AutoModelForCausalLM, Gemma2Config, pipeline


@pytest.fixture(scope="session")
def exported(get_trained_directory, tmp_path_factory):
    @functools.cache
    def get_directory(preset):
        out = tmp_path_factory.mktemp("onnx") / preset
        main(["export", str(get_trained_directory(preset)), "--format", "onnx", "--out", str(out)])
        return out

    return get_directory


@pytest.mark.parametrize("name", [*ARCHITECTURES, "gpt2", "llama", "odd heads"])
@pytest.mark.slow
def test_every_architecture_gives_same_text_to_end_of_its_context(name, tmp_path):
    if name == "odd heads":
        model = build_random_model("gdr-a", hidden_size=36, num_attention_heads=2, num_key_value_heads=1)
    else:
        model = build_random_model(name) if name in ARCHITECTURES else build_reference_model(name)
    exact, small = export_and_load_onnx(model, tmp_path, ("f32", "int8"))
    ids = make_input_ids(3, 48)
    expected = model(ids)
    actual = exact(ids)
    assert_close(actual.logits, expected.logits)
    assert_close(exact(ids, logits_to_keep=2).logits, expected.logits[:, -2:])
    assert_close(exact(ids, labels=ids).loss, model(ids, labels=ids).loss)
    if name.startswith("mor"):
        assert torch.equal(actual.depths, expected.depths) and len(actual.depths.unique()) > 1
    errors = (small(ids).logits - expected.logits).norm(dim=-1) / expected.logits.norm(dim=-1)
    assert errors.median() < 0.06
    with pytest.raises(slmzoo.UsageError, match="one document a row"):
        exact(ids[:, :4], position_ids=torch.tensor([[0, 1, 0, 1]]))
    assert "one_document_a_row" not in model.config.to_dict()

    mask = (torch.arange(7) >= torch.tensor([[0], [2], [6]])).long()
    original = {"do_sample": False, "max_length": 48, "eos_token_id": [], "pad_token_id": 0}
    for inputs, options in (
        (ids[:1, :1], {}),
        (ids[:, :7], {"attention_mask": mask}),
        (ids[:, :7], {"attention_mask": mask, "num_beams": 2, "max_length": 12, "eos_token_id": 0}),
        (ids[:1, :3].repeat(1, 3), {"prompt_lookup_num_tokens": 3, "max_length": 40, "eos_token_id": 0}),
    ):
        assert torch.equal(exact.generate(inputs, **original | options), model.generate(inputs, **original | options))


BY_HAND = """
import json, numpy as np, onnxruntime
session, ids = onnxruntime.InferenceSession(sys.argv[1]), json.loads(sys.argv[2])
past = {entry.name: np.zeros((1, entry.shape[1], 0, entry.shape[3]), np.float32) for entry in session.get_inputs()[3:]}
done = 0
for _ in range(12):
    feeds = {"input_ids": np.array([ids[done:]]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    feeds["position_ids"] = np.arange(done, len(ids))[None]
    outputs = dict(zip([entry.name for entry in session.get_outputs()], session.run(None, feeds | past)))
    past = {name: outputs[name.replace("past_key_values", "present")] for name in past}
    done, ids = len(ids), [*ids, int(outputs["logits"][0, -1].argmax())]
print(ids)
"""


@pytest.mark.slow
def test_onnx_export_works_with_every_command(exported, get_trained_directory, text_dataset_path, tmp_path, capsys):
    source = get_trained_directory("mor-token")
    directory = exported("mor-token")
    options = {"temperature": 0, "max_new_tokens": 30}
    assert slmzoo.generate(directory, "The", **options) == slmzoo.generate(source, "The", **options)
    assert slmzoo.generate(directory, "The", seed=3, n=3) == slmzoo.generate(source, "The", seed=3, n=3)
    depths = [
        [piece.depth for piece in slmzoo.stream(one, "The", show_depth=True, **options)] for one in (directory, source)
    ]
    assert depths[0] == depths[1] and depths[0][-1]

    expected = slmzoo.eval(source)
    actual = slmzoo.eval(directory)
    small = slmzoo.eval(directory, int8=True)
    assert actual["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=1e-5) and actual["onnx"] == "f32"
    assert actual["mean_depth"] == pytest.approx(expected["mean_depth"]) and "baseline" in actual
    assert small["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=0.005) and small["int8"]
    assert slmzoo.eval(directory, text_dataset_path, limit=20)["seen"]

    graph = directory / "onnx/model.onnx"
    model = slmzoo.load(source)[0]
    printed = run_python(BY_HAND, graph, "[0, 70, 71]", cwd=tmp_path, without=("slmzoo", "torch"))
    assert (
        json.loads(printed)
        == model.generate(torch.tensor([[0, 70, 71]]), max_new_tokens=12, min_new_tokens=12, do_sample=False)[
            0
        ].tolist()
    )
    assert str(ROOT).encode() not in graph.read_bytes() and b"site-packages" not in graph.read_bytes()

    for command, message in (
        (["generate", directory, "--depth", 2], "with --depth 2"),
        (["eval", directory, "--save"], "no card"),
        (["finetune", directory, "--data", text_dataset_path, "--out", tmp_path / "tuned"], "is an ONNX export"),
        (["publish", directory, "--repo", "owner/model", "--dry-run"], "with --onnx"),
        (["export", source, "--format", "onnx", "--out", directory], "not an empty directory"),
        (["export", source, "--format", "onnx", "--precision", "f16", "--out", tmp_path / "a"], "f32, int8, int4"),
        (["export", source, "--format", "gguf", "--out", tmp_path / "a"], "--format onnx"),
    ):
        with pytest.raises(SystemExit, match=message):
            main([*map(str, command)])
    damaged = shutil.copytree(directory, tmp_path / "damaged")
    (damaged / "onnx/model.onnx").write_bytes(graph.read_bytes()[:1000])
    with pytest.raises(slmzoo.UsageError, match="Cannot load"):
        slmzoo.load(damaged)
    for name, remove in (("onnx", shutil.rmtree), ("tokenizer_config.json", Path.unlink)):
        remove(damaged / name)
        with pytest.raises(slmzoo.UsageError, match=f"lacks its .*{name}"):
            slmzoo.load(damaged)
    with pytest.raises(slmzoo.UsageError, match="built in"):
        slmzoo.stream(directory, "The", depth=2)


@pytest.mark.slow
def test_decoding_leaves_cores_to_onnx_runtime_and_other_threads_alone(exported, request):
    before = torch.get_num_threads()
    seen = set()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(2)

    def note_threads(_, scores):
        with ThreadPoolExecutor() as another:
            seen.add((torch.get_num_threads(), another.submit(torch.get_num_threads).result()))
        return scores

    slmzoo.load(exported("mor-token"))[0].generate(
        make_input_ids(1, 2), max_new_tokens=2, logits_processor=[note_threads]
    )
    assert seen == {(1, 2)} and torch.get_num_threads() == 2


@pytest.mark.slow
def test_tied_and_looped_weights_are_stored_once(tmp_path):
    model = build_random_model("gdr-b", vocab_size=8192)
    export_and_load_onnx(model, tmp_path, ("f32", "int8", "int4"))
    sizes = {kind: (tmp_path / name).stat().st_size / model.num_parameters() for kind, name in GRAPH_FILES.items()}
    assert sizes["f32"] < 4.4 and sizes["int8"] < 1.6 and sizes["int4"] < 1.1


@pytest.mark.slow
def test_onnx_export_supports_depth_int4_and_external_data(get_trained_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 1000)
    source = get_trained_directory("gdr-b")
    out = slmzoo.export(get_trained_directory("gdr-b"), "onnx", tmp_path / "out", precision="int4", depth=1)
    assert {path.name for path in (out / "onnx").iterdir()} == {"model_q4.onnx", "model_q4.onnx_data"}
    score = slmzoo.eval(out)
    assert score["bits_per_byte"] == pytest.approx(slmzoo.eval(source, depth=1)["bits_per_byte"], rel=0.02)
    assert (score["depth"], score["onnx"]) == (1, "int4")
    with pytest.raises(slmzoo.UsageError, match="no int8 graph"):
        slmzoo.load(out, int8=True)


@pytest.mark.slow
def test_int8_is_traced_once_scores_within_half_percent_and_is_recorded_apart(
    train, text_dataset_path, tmp_path, capsys
):
    train("sprint", tmp_path, steps=30)
    full, small = (slmzoo.eval(tmp_path, text_dataset_path, limit=20, int8=int8, save=True) for int8 in (False, True))
    assert small["bits_per_byte"] == pytest.approx(full["bits_per_byte"], rel=0.005)
    assert small["int8"] and "int8" not in full and small["bits_per_byte"] != full["bits_per_byte"]
    assert "first 20, int8" in (tmp_path / "README.md").read_text()
    model, tokenizer = slmzoo.load(tmp_path, int8=True)
    generator = pipeline("text-generation", model, tokenizer=tokenizer)
    assert len(generator(DOCUMENTS[0][:20], max_new_tokens=8, min_new_tokens=8)[0]["generated_text"]) > 20
    assert capsys.readouterr().err.count("Tracing") == 1
    with pytest.raises(slmzoo.UsageError, match="inference only"):
        model.save_pretrained(tmp_path / "saved")
    with pytest.raises(slmzoo.UsageError, match="slmzoo.load"):
        slmzoo.generate(slmzoo.load(tmp_path), int8=True)


def test_model_that_would_be_traced_wrongly_is_rejected(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    capped = AutoModelForCausalLM.from_config(Gemma2Config(vocab_size=40, num_hidden_layers=1, head_dim=8, **shape))
    with pytest.raises(slmzoo.UsageError, match="soft cap"):
        export_and_load_onnx(capped.eval(), tmp_path)
    model = build_random_model("names-bigram")
    model.register_forward_hook(lambda _, __, output: output.logits.add_(torch.compiler.is_exporting()) is None or None)
    with pytest.raises(slmzoo.UsageError, match="logits differ"):
        export_and_load_onnx(model, tmp_path)
    assert not list(tmp_path.iterdir())


@given(st.sampled_from([4, 8]), st.integers(0, 2**32 - 1), st.sampled_from([0, 1e-6, 1, 1e4]))
def test_quantize_blocks_error_is_within_one_step(bits, seed, scale):
    weight = (np.random.default_rng(seed).normal(size=(3, 64)) * scale).astype(np.float32)
    integers, scales = quantize_blocks(weight, bits, 32)
    if bits == 4:
        integers = np.stack([integers & 15, integers >> 4], -1).reshape(3, 2, 32)
    restored = (integers.astype(np.float32) - 2 ** (bits - 1)) * scales[..., None]
    assert (np.abs(restored - weight.reshape(3, 2, 32)) <= np.abs(scales[..., None]) * 1.001).all()


@given(st.lists(st.booleans(), min_size=1, max_size=12))
def test_find_last_true_index_equals_cumulative_max(flags):
    flags = torch.tensor([flags, flags[::-1]])
    assert torch.equal(
        find_last_true_index(flags), torch.where(flags, torch.arange(flags.shape[1]), -1).cummax(1).values
    )


ENCODE = """
import { AutoTokenizer } from "@huggingface/transformers";
const tokenizer = await AutoTokenizer.from_pretrained("./models/best");
console.log(JSON.stringify(tokenizer.encode(TEXT, { add_special_tokens: false })));
"""


CHAT = """
import { readFileSync } from "node:fs";
import { pipeline } from "@huggingface/transformers";
const config = JSON.parse(readFileSync("repo/onnx/config.json"));
const generator = await pipeline("text-generation", process.cwd() + "/repo", { config, dtype: "fp32" });
const [{ generated_text }] = await generator([{ role: "user", content: "Hello" }], { max_new_tokens: 8, do_sample: false });
console.log(generated_text.at(-1).content);
"""


@pytest.mark.slow
def test_published_chat_model_replies_in_node(get_trained_directory, local_hub, tmp_path):
    chats = slmzoo.Texts([{"prompt": text[:20], "completion": "Yes."} for text in DOCUMENTS[:40]])
    settings = {"held_out": 0, "learning_rate": 5e-3}
    slmzoo.finetune(get_trained_directory("gdr-a"), chats, out=tmp_path / "chat", max_steps=40, set=settings)
    export = slmzoo.export(tmp_path / "chat", "onnx", tmp_path / "export", precision="f32")
    (upload,) = slmzoo.publish(tmp_path / "chat", "owner/chat", onnx=export, dry_run=True)
    shutil.copytree(upload.folder, tmp_path / "repo")
    expected = slmzoo.chat(tmp_path / "chat", temperature=0, max_new_tokens=8).reply("Hello")
    assert run_node(tmp_path / "chat.mjs", CHAT).strip() == expected.strip() == "Yes."
    assert "generated_text" in run_node(export / "card.mjs", find_code_blocks(export / "README.md", "js")[0])


@pytest.mark.parametrize("preset", ["hindi-gpt", "c4-gpt-mini", "sprint"])
@pytest.mark.slow
def test_documented_program_generates_in_node(preset, exported, get_trained_directory, tmp_path):
    shutil.copytree(exported(preset), tmp_path / "models/best")
    assert run_node(tmp_path / "generate.mjs", find_code_blocks(ROOT / "docs/onnx.md", "js")[0]) == (
        slmzoo.generate(
            get_trained_directory(preset), "The city", temperature=0, max_new_tokens=40, token_healing=False
        )
        + "\n"
    )
    text = "भारत  एक देश है। It's 2,027 km.\n\n  नेपाली\u200d 🙂"
    expected = slmzoo.load(get_trained_directory(preset))[1](text, add_special_tokens=False).input_ids
    assert json.loads(run_node(tmp_path / "encode.mjs", ENCODE.replace("TEXT", json.dumps(text)))) == expected


def test_stored_tokenizer_is_exported_in_form_that_javascript_reads(get_trained_directory, tmp_path):
    model, tokenizer = slmzoo.load(get_trained_directory("hindi-gpt"))
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_next")
    expected = tokenizer(" a  b \n c ").input_ids
    with mock.patch("slmzoo.conversion.export_onnx.write_graphs", return_value=(1, 8)):
        write_onnx(model, tokenizer, None, None, tmp_path)
    assert "MergedWithNext" not in (tmp_path / "tokenizer.json").read_text(encoding="utf-8")
    assert load_tokenizer(tmp_path)(" a  b \n c ").input_ids == expected


@pytest.mark.slow
def test_publishing_adds_export_and_never_leaves_stale_one(train, local_hub, exported, tmp_path):
    run = tmp_path / "run"
    out = tmp_path / "onnx"
    train("names-mlp", run)
    slmzoo.export(run, "onnx", out)
    graphs = {"onnx/config.json", "onnx/model.onnx", "onnx/model_int8.onnx"}
    main(["publish", str(run), "--repo", "owner/model", "--onnx", str(out)])
    files = lambda: local_hub.repos["owner/model"].files  # noqa: E731
    assert graphs < files().keys() and files()["onnx/model.onnx"] == (out / "onnx/model.onnx").read_bytes()
    slmzoo.publish(run, "owner/model", license="mit")
    slmzoo.load(run)[0].push_to_hub("owner/model")
    assert graphs < files().keys()

    train("names-mlp", run, steps=8)
    with pytest.raises(slmzoo.UsageError, match="not exported from these weights"):
        slmzoo.publish(run, "owner/model", onnx=out)
    assert set(slmzoo.publish(run, "owner/model")[0].deleted) == graphs and graphs.isdisjoint(files())


def test_config_gives_optimum_head_size_of_cache():
    config = to_config_dict(OnnxModelConfig(vocab_size=8, hidden_size=64, num_hidden_layers=1), key_shape=(2, 16))
    assert config["hidden_size"] // config["num_attention_heads"] == config["head_dim"] == 16
    assert config["num_key_value_heads"] == 2
