"""Conversations and base models for the chat tests."""

import json

import torch
from synthetic_text import make_sentences
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig, MambaConfig

QUICK = {"validations": 1, "score_chars": 3000}


ANSWERS = ("Yes.", "No, it is not.")


def make_exchanges(count=300):
    """Return the question's last character decides the answer."""
    return [
        (text[:-1] + "?!"[index % 2], ANSWERS[index % 2]) for index, text in enumerate(make_sentences(count, words=3))
    ]


def make_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def build_chat_base_model(kind, size=600):
    torch.manual_seed(0)
    shared = {"vocab_size": size, "bos_token_id": 2, "eos_token_id": 2}
    sizes = {"hidden_size": 32, "num_hidden_layers": 2}
    config = {
        "gpt2": lambda: GPT2Config(n_embd=32, n_layer=2, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **shared),
        "llama": lambda: LlamaConfig(
            num_attention_heads=4, num_key_value_heads=2, intermediate_size=64, **sizes, **shared
        ),
        "mamba": lambda: MambaConfig(**sizes, **shared),
    }[kind]()
    return AutoModelForCausalLM.from_config(config)
