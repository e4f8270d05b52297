import gzip
import json
import os
import re
import socket
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import slmzoo
import torch
from safetensors.torch import save_file
from slmzoo.modeling.cache import CACHE_NAME
from slmzoo.presets.registration import load_plugin
from slmzoo.runtime.device import get_device
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
)

# `slmzoo check` runs the contract on one preset, which may come from a researcher's own file.
for plugin in filter(None, os.environ.get("SLMZOO_CONTRACT_PLUGINS", "").split(os.pathsep)):
    load_plugin(plugin)
CHECKED = os.environ.get("SLMZOO_CONTRACT_PRESET")

TEXT = "\n\n".join(dict.fromkeys(topics.values()))
DOCUMENTS = [TEXT[start : start + 700] for start in range(0, 140_000, 700)]
WORDS = sorted(set(re.findall(r"\b[a-z]{3,12}\b", TEXT)))
VOCAB_SIZE = 40
DEVICE = get_device()


def list_distinct_presets():
    """Return the first preset of each distinct architecture, so a new preset joins the contract by itself."""
    seen = {}
    for preset in slmzoo.list():
        flags = {name: value for name, value in preset.shape("tiny").items() if isinstance(value, bool | str)}
        seen.setdefault(json.dumps([preset.model_type, flags]), preset.name)
    return list(seen.values())


PRESETS = {preset.name: preset for preset in slmzoo.list()}
ARCHITECTURES = [CHECKED] if CHECKED else list_distinct_presets()
FAMILIES = (
    [CHECKED] if CHECKED else list({preset.model_type: preset.name for preset in reversed(PRESETS.values())}.values())
)
TRANSFORMERS = [name for name in ARCHITECTURES if "num_attention_heads" in PRESETS[name].shape("tiny")]
every_architecture = pytest.mark.parametrize("name", ARCHITECTURES)
# BatchNorm in training mode depends on its batch by design, so equalities of gradients leave it out.
gradient_checked = pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "names-mlp-bn"])


def build_random_model(name, seed=0, **changes):
    """Return a tiny model in evaluation mode, with weights far from their start and no dropout."""
    preset = PRESETS[name]
    shape = preset.shape("tiny") | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 48}
    if "attention_window" in shape:
        shape["attention_window"] = 6
    shape |= {field: 0.0 for field in vars(AutoConfig.for_model(preset.model_type)) if field.endswith("dropout")}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(preset.model_type, **shape | changes)).eval()
    with torch.no_grad():
        for key, weight in model.named_parameters():
            weight.add_(torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.1))
            if "router" in key:
                weight.mul_(3 if weight.ndim > 1 else 0)
        model.to(DEVICE)
        if hasattr(getattr(model.model, "router", None), "classifier"):
            # Centred scores make the router change its mind from token to token.
            scores = []
            with model.model.router.classifier.register_forward_hook(lambda _, __, output: scores.append(output)):
                model(make_input_ids(16, 16, seed=99))
            model.model.router.classifier.bias.copy_(-scores[0].mean((0, 1)))
    return model


def build_reference_model(kind, vocabulary=VOCAB_SIZE, context=48):
    """Return a tiny "gpt2" or "llama" from outside the zoo."""
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": context}
    shape |= {"intermediate_size": 96, "num_key_value_heads": 2} if kind == "llama" else {}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        kind, vocab_size=vocabulary, initializer_range=0.2, bos_token_id=0, eos_token_id=0, **shape
    )
    return AutoModelForCausalLM.from_config(config).eval()


def make_input_ids(rows, length, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCAB_SIZE, (rows, length), generator=generator).to(DEVICE)


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, check_device=False)


def get_cache(output):
    return output[CACHE_NAME]


def collect_gradients(model):
    matches = {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return matches


def read_texts(path, count=None):
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file][:count]


def get_launcher_command():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]


def run_python(code, *arguments, cwd, without=("slmzoo",), env=None, python=sys.executable):
    """Run code in a fresh process that cannot import the given packages, with an empty module cache."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    environment = os.environ | {"HF_MODULES_CACHE": str(cwd / "modules")} | (env or {})
    command = [python, "-c", blocked + code, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


RELOAD = """
import os, torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache
for directory in sys.argv[1:]:
    expected = load_file(os.path.join(directory, "expected"))
    ids = expected["ids"]
    model = AutoModelForCausalLM.from_pretrained(directory, trust_remote_code=True)
    assert type(model).__module__.startswith("transformers_modules")
    copy = f"copy-{len(os.listdir())}"
    model.save_pretrained(copy)
    for loaded in (model, AutoModelForCausalLM.from_pretrained(copy, trust_remote_code=True)):
        torch.testing.assert_close(loaded(ids).logits, expected["logits"])
    states = AutoModel.from_pretrained(directory, trust_remote_code=True)(ids).last_hidden_state
    torch.testing.assert_close(states, model.model(ids).last_hidden_state)
    assert model.config.has_copy_head or torch.allclose(model.lm_head(states), expected["logits"], atol=1e-5)
    assert torch.equal(model.generate(ids, max_new_tokens=6), model.generate(ids, max_new_tokens=6, use_cache=False))
    print("loaded")
"""


PIPELINE = """
from transformers import pipeline
for directory in sys.argv[1:]:
    generator = pipeline("text-generation", model=directory, trust_remote_code=True)
    assert generator("the")[0]["generated_text"].startswith("the")
    assert isinstance(generator("")[0]["generated_text"], str)
    assert len(generator(["a", "the value"[:3]], batch_size=2, max_new_tokens=5)) == 2
    print("generated")
"""


def save_with_logits(name, directory):
    model = build_random_model(name)
    ids = make_input_ids(2, 12)
    model.save_pretrained(directory)
    save_file({"ids": ids, "logits": model(ids).logits.detach()}, directory / "expected")
    return directory


# A researcher's own architecture may go without.
HEADED = [
    name
    for name in TRANSFORMERS
    if CONFIG_MAPPING[PRESETS[name].model_type] in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
]
