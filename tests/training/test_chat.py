"""Fine-tuning on conversations, and talking with the result."""

import io
import json
import os
import re
import shutil
import socket
import subprocess

import numpy as np
import pytest
import requests
import slmzoo
import torch
from chat_helpers import ANSWERS, QUICK, build_chat_base_model, make_exchanges, make_messages, write_jsonl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from requests.adapters import HTTPAdapter, Retry
from slmzoo.cli.main import main
from slmzoo.inference.capabilities import has_separable_head, supports_packed_sequences
from slmzoo.preprocessing.chat_messages import ChatMessage
from slmzoo.preprocessing.chat_template import DEFAULT_CHAT_TEMPLATE, ChatTemplateEncoder, ensure_chat_template
from slmzoo.preprocessing.token_cache import find_corpus
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from slmzoo.training import external_models
from slmzoo.training.chat_dataset import PackedChatDataset, pack_best_fit
from slmzoo.training.chunked_attention import CHUNKED_ATTENTION
from slmzoo.training.recipes import Recipe
from testing_utils import DOCUMENTS, assert_close, collect_gradients, run_python
from transformers import AutoModelForCausalLM, AutoTokenizer

FORMATS = [
    ChatTemplateEncoder(ensure_chat_template(fit(DOCUMENTS[:20], 500, False)))
    for fit in (train_byte_bpe, train_sentencepiece)
]


def load_corpus(directory):
    return find_corpus(json.loads((directory / "run.json").read_bytes())["data"]["fingerprint"])


pieces = st.sampled_from(
    ["<|im_end|>", "<|im_start|>", "</s>", "assistant\n", " ", "\n", "a", "कि", "\ufdd0", "{{ x }}"]
)
contents = st.lists(pieces, min_size=1, max_size=6).map("".join)


@given(st.lists(contents, min_size=2, max_size=6), st.sampled_from(FORMATS))
def test_only_template_writes_control_tokens_and_only_replies_are_learned(texts, chat_encoder):
    messages = [ChatMessage(**message) for message in make_messages(*texts)]
    tokenizer = chat_encoder.tokenizer
    chat = chat_encoder.render(messages)
    (matches,) = chat_encoder.encode([chat])
    assert chat.text == tokenizer.apply_chat_template(make_messages(*texts), tokenize=False)
    assert np.isin(matches.ids, [*chat_encoder.special]).sum() == 2 * len(messages)
    assert (matches.ids[matches.is_target] == chat_encoder.end).sum() == len(messages) // 2
    learned = tokenizer.decode(matches.ids[matches.is_target])
    assert "".join(learned.split()) == "".join("".join(f"{text}<|im_end|>" for text in texts[1::2]).split())


@given(st.lists(st.integers(1, 20), max_size=40))
def test_pack_best_fit_assigns_each_conversation_once(lengths):
    rows = pack_best_fit(np.array(lengths), 20)
    sizes = [sum(lengths[item] for item in row) for row in rows]
    assert sorted(item for row in rows for item in row) == list(range(len(lengths)))
    assert max(sizes, default=0) <= 20 and sum(size <= 10 for size in sizes) <= 1


@pytest.mark.parametrize("base", ["zoo", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.slow
def test_ids_and_loss_mask_equal_trls(base, chat_model_directory, tmp_path):
    trl = pytest.importorskip("trl")
    tokenizer = AutoTokenizer.from_pretrained(chat_model_directory if base == "zoo" else base)
    rows = [
        [{"role": "system", "content": "Be brief."}, *make_messages(*DOCUMENTS[index : index + 4])]
        for index in range(6)
    ]
    rows = [[message | {"content": message["content"][:90].strip()} for message in row] for row in rows]
    chat_encoder = ChatTemplateEncoder(tokenizer)
    actual = chat_encoder.encode([chat_encoder.render([ChatMessage(**message) for message in row]) for row in rows])
    tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE  # SmolLM2's is ChatML too, but lacks the marks that TRL needs.
    arguments = trl.SFTConfig(tmp_path, assistant_only_loss=True, use_cpu=True, bf16=False)
    dataset = Dataset.from_dict({"messages": rows})
    trainer = trl.SFTTrainer(str(chat_model_directory), arguments, train_dataset=dataset, processing_class=tokenizer)
    for local, expected in zip(actual, trainer.train_dataset, strict=True):
        labels = trainer.data_collator([expected])["labels"][0]
        assert local.ids.tolist() == expected["input_ids"] and local.is_target.tolist() == (labels != -100).tolist()


@pytest.mark.slow
def test_every_shape_of_record_gives_same_tokens(chat_model_directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(chat_model_directory)
    pairs = make_exchanges(30)
    shapes = {
        "messages": lambda q, a: {"messages": make_messages(q, a)},
        "sharegpt": lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]},
        "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
        "completion": lambda q, a: {"prompt": q, "completion": a},
        "rendered": lambda q, a: {"text": tokenizer.apply_chat_template(make_messages(q, a), tokenize=False)},
    }
    matches = set()
    for name, shape in shapes.items():
        data = write_jsonl(tmp_path / f"{name}.jsonl", (shape(*pair) for pair in pairs))
        slmzoo.finetune(chat_model_directory, data, out=tmp_path / name, max_steps=1, set={"held_out": 0})
        matches.add((load_corpus(tmp_path / name).tokens.tobytes(), load_corpus(tmp_path / name).is_target.tobytes()))
    assert len(matches) == 1


@pytest.mark.slow
def test_packed_row_gives_each_conversation_its_own_loss(chat_model_directory):
    model = AutoModelForCausalLM.from_pretrained(chat_model_directory)
    corpus = load_corpus(chat_model_directory)
    packed, single = (
        PackedChatDataset(corpus, Recipe(batch_size=1, packing=packing), 128, 0) for packing in (True, False)
    )
    assert packed.rows < single.rows / 2
    with torch.no_grad():
        totals = [
            sum(model(**batches[step], num_items_in_batch=1).loss for step in range(batches.rows))
            for batches in (packed, single)
        ]
    assert_close(*totals, 1e-3)


@pytest.mark.slow
def test_chat_model_replies_and_stops_without_slmzoo(chat_model_directory, tmp_path):
    blocks = re.findall(r"(?s)```python\n(.*?)```", (chat_model_directory / "README.md").read_text(encoding="utf-8"))
    code = "".join(blocks).replace('model="."', "model=sys.argv[1]")
    ask = 'print("Got", generator([{"role": "user", "content": "Balk dun sest%s"}], do_sample=False)[0]["generated_text"][-1]["content"])\n'
    code = code.replace("from datasets", ask % "?" + ask % "!" + "from datasets")
    assert re.findall("Got (.*)", run_python(code, chat_model_directory, cwd=tmp_path)) == list(ANSWERS)
    assert (tmp_path / "finetuned/model.safetensors").exists()


def test_card_scores_replies_before_and_after(chat_model_directory):
    record = json.loads((chat_model_directory / "run.json").read_bytes())
    card = (chat_model_directory / "README.md").read_text(encoding="utf-8")
    before = record["base_scores"]["test"]
    after = record["scores"]["test"]
    replies = load_corpus(chat_model_directory).texts("test")
    assert before["bytes"] == after["bytes"] == sum(map(len, replies)) and set(replies) == set(ANSWERS)
    assert after["bits_per_byte"] < before["bits_per_byte"] / 4
    assert "test before fine-tuning, replies only" in card and "- conversational" in card and "worse" not in card


@pytest.mark.slow
def test_exports_keep_template_and_llama_cpp_stops(chat_model_directory, tmp_path):
    stock = slmzoo.export(chat_model_directory, "transformers", tmp_path / "stock")
    assert slmzoo.chat(stock, temperature=0).reply("Balk dun sest!") == ANSWERS[1]
    path = slmzoo.export(chat_model_directory, "gguf", tmp_path / "chat.gguf")
    if not (program := shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))):
        pytest.skip("llama.cpp is not on PATH or in LLAMA_CPP_BIN")
    # Its terminal programs can exit before they have printed all of a reply.
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    session = requests.Session()
    question = {"messages": make_messages("Balk dun sest!"), "temperature": 0, "max_tokens": 40}
    session.trust_env = False
    retries = Retry(total=10, backoff_factor=0.1, status_forcelist=[503], allowed_methods=None)
    session.mount("http://", HTTPAdapter(max_retries=retries))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            (choice,) = session.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=question).json()["choices"]
        finally:
            server.kill()
    assert (choice["message"]["content"], choice["finish_reason"]) == (ANSWERS[1], "stop")


def test_chat_repl_truncates_history(chat_model_directory, get_trained_directory, monkeypatch, capsys):
    questions = [question for question, _ in make_exchanges(8)]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join([questions[0], "", "/clear", *questions[1:]])))
    main(["chat", str(chat_model_directory), "--temperature", "0", "--max-new-tokens", "20"])
    output = capsys.readouterr()
    assert output.out.splitlines()[:2] == list(ANSWERS) and len(output.out.splitlines()) == 8
    assert "forgets 1 old exchange" in output.err
    assert slmzoo.generate(chat_model_directory, "Yes.", temperature=0).removeprefix("Yes.").strip()
    with pytest.raises(slmzoo.UsageError, match="fills this model's context"):
        slmzoo.chat(chat_model_directory).reply(DOCUMENTS[0])
    with pytest.raises(slmzoo.UsageError, match="no chat template"):
        slmzoo.chat(get_trained_directory("gdr-b"))


def test_finetune_counts_truncated_conversations_and_skips_leaked_replies(get_trained_directory, tmp_path, capsys):
    long = [{"messages": make_messages(f"Tell {index}", DOCUMENTS[index % 4])} for index in range(60)]
    others = [{"messages": make_messages(*pair)} for pair in make_exchanges(40)] + [
        {"messages": make_messages("Unanswered")}
    ]
    data = write_jsonl(tmp_path / "long.jsonl", long + others)
    record = slmzoo.finetune(
        get_trained_directory("gdr-b"), data, out=tmp_path / "run", max_steps=1, set={"held_out": 0.1}
    )
    content = capsys.readouterr().err
    cut = record.training.conversations_cut
    assert 40 < cut <= 60 and f"Cut the replies of {cut} conversations at 128 tokens" in content
    assert "Left out 1 conversation with no reply" in content
    assert set(load_corpus(tmp_path / "run").texts("test")) <= set(ANSWERS)


def test_finetune_rejects_mixed_chat_and_text(get_trained_directory, chats, text_dataset_path, tmp_path):
    with pytest.raises(slmzoo.UsageError, match="conversations=text"):
        slmzoo.finetune(get_trained_directory("gdr-b"), [chats, text_dataset_path], out=tmp_path, max_steps=1)
    settings = QUICK | {"conversations": "text", "samples": 0}
    record = slmzoo.finetune(
        get_trained_directory("gdr-b"), [chats, text_dataset_path], out=tmp_path, max_steps=1, set=settings
    )
    assert not record.scores["test"].replies_only and not (tmp_path / "chat_template.jinja").exists()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_chunked_loss_and_attention_match_reference_gradients(kind, monkeypatch):
    monkeypatch.setattr("slmzoo.training.chunked_attention.QUERY_CHUNK_SIZE", 6)
    model = build_chat_base_model(kind)
    ids = torch.randint(600, (2, 21))
    results = []
    batch = {"input_ids": ids[:, :-1], "shift_labels": ids[:, 1:].masked_fill(ids[:, 1:] % 3 == 0, -100)}
    batch["position_ids"] = (torch.arange(20) % 13).expand(2, -1)
    assert (
        has_separable_head(model)
        and supports_packed_sequences(model)
        and external_models.supports_chunked_attention(model)
    )
    for head, attention in ((None, "sdpa"), (model.lm_head, CHUNKED_ATTENTION)):
        model.config._attn_implementation = attention
        external_models.compute_summed_loss(model, head, batch).backward()
        results.append(collect_gradients(model))
    assert_close(*results)


@pytest.mark.parametrize(("kind", "lora"), [("gpt2", True), ("llama", True), ("mamba", False), ("sprint", True)])
@pytest.mark.slow
def test_other_models_get_template_and_learn_its_tokens(kind, lora, get_trained_directory, chats, tmp_path):
    base = get_trained_directory(kind) if kind == "sprint" else tmp_path / "base"
    if kind != "sprint":
        build_chat_base_model(kind, 500).save_pretrained(base)
        train_byte_bpe(DOCUMENTS[:20], 500, False).save_pretrained(base)
    settings = QUICK | {"batch_size": 2, "learning_rate": 5e-3}
    record = slmzoo.finetune(base, chats, out=tmp_path / "run", lora=lora, max_steps=6, set=settings)
    assert record.settings.recipe["packing"] == (kind != "mamba") and record.loss_to_base is None
    before, old = slmzoo.load(base)
    after, new = slmzoo.load(tmp_path / "run")
    end = new.convert_tokens_to_ids("<|im_end|>")
    size = len(old)
    assert len(new) == size + 2 and after.generation_config.eos_token_id[0] == end
    for table in ("get_input_embeddings", "get_output_embeddings"):
        rows = getattr(after, table)().weight
        first = getattr(before, table)().weight
        assert not torch.equal(rows[end], first[old.eos_token_id]) and torch.equal(rows[:size], first) == lora
    assert slmzoo.finetune(base, chats, out=tmp_path / "run").scores == record.scores
