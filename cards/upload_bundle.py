"""The files that go to the Hub, and the offline check that they work."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ..inference.classifier import load_model_or_classifier
from ..inference.onnx.constants import is_export
from ..modeling.hub_upload import (
    CARD_FILE,
    CONFIG_FILE,
    JSON_CONFIG_FILES,
    ONNX_CONFIG_FILE,
    ONNX_GRAPHS,
    PLOT_FILE,
    RUN_RECORD_FILE,
    STALE_TOKENIZER_FILES,
    serialize_without_paths,
)
from ..records.run_record import RECORD_FILE, RunRecord, to_json_dict
from ..records.weights_digest import hash_parameters
from ..runtime.errors import UsageError
from .metadata import check_metadata
from .plots import plot_losses
from .three_way_merge import ParsedCard

WEIGHTS_PATTERN = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
CODE_PATTERN = re.compile(r"(modeling|configuration)_\w+\.py")
COPIED_FILES = ("tokenizer.json", "chat_template.jinja", "LICENSE")

# Run in a process where importing slmzoo fails, with an empty module cache and no network.
LOAD_CHECK = """
import os, sys
sys.modules["slmzoo"] = None
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
for directory in sys.argv[1:]:
    (class_name, *_) = AutoConfig.from_pretrained(directory, trust_remote_code=True).architectures or [""]
    head = class_name.rpartition("For")[2] if class_name.endswith("Classification") else "CausalLM"
    auto_class = getattr(transformers, "AutoModelFor" + head)
    model, report = auto_class.from_pretrained(directory, trust_remote_code=True, output_loading_info=True)
    if report["missing_keys"]:
        sys.exit(f"weights are missing: {sorted(report['missing_keys'])[:3]}")
    if os.path.exists(os.path.join(directory, "tokenizer_config.json")):
        AutoTokenizer.from_pretrained(directory, trust_remote_code=True)("a")
    ids = torch.zeros(1, 1, dtype=torch.long)
    if head == "CausalLM":
        ids = model.generate(ids, max_new_tokens=3, do_sample=False)
    if not model(ids).logits.isfinite().all():
        sys.exit("its logits are not finite")
"""


def insert_repo_id(card: str, repo: str) -> str:
    """Replace "." with `repo` in the card's snippets."""
    return re.sub(r'(model=|from_pretrained\()"\."', rf'\1"{repo}"', card)


def hash_card(card: bytes) -> str:
    return hashlib.sha256(card).hexdigest()


def serialize_public_record(record: dict[str, Any], card: bytes) -> str:
    """Return `run.json` for the Hub, without samples.

    Those are uploaded only in the card, which the user has reviewed.
    """
    public = {name: value for name, value in record.items() if name not in ("samples", "example")}
    # Format 1 has no field for the digest, by which a later upload detects that the card was edited on the Hub.
    if record["format_version"] > 1:
        public["card_digest"] = hash_card(card)
    return json.dumps(public, indent=1, ensure_ascii=False) + "\n"


def list_file_sizes(directory: Path) -> dict[str, int]:
    files = filter(Path.is_file, sorted(directory.rglob("*")))
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in files}


def list_stale_files(existing_files: Collection[str], new_files: Collection[str]) -> list[str]:
    """Return the files of an earlier upload that would mislead beside `new_files`."""
    stale_names = [RUN_RECORD_FILE, PLOT_FILE] if RUN_RECORD_FILE in existing_files else []
    if "tokenizer.json" in new_files:
        stale_names += STALE_TOKENIZER_FILES
    remote_only_files = [name for name in existing_files if name not in new_files]
    return [
        name
        for name in remote_only_files
        if WEIGHTS_PATTERN.fullmatch(name) or CODE_PATTERN.fullmatch(name) or name in stale_names
    ]


def inline_chat_template(directory: Path) -> None:
    """Copy the chat template into tokenizer_config.json, the only place where Transformers.js reads it."""
    template_path = directory / "chat_template.jinja"
    config_path = directory / "tokenizer_config.json"
    if template_path.exists():
        config = json.loads(config_path.read_bytes()) | {"chat_template": template_path.read_text(encoding="utf-8")}
        config_path.write_text(json.dumps(config, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def add_onnx(exports: Sequence[Path], targets: Sequence[Path]) -> None:
    """Copy each export's graphs beside the weights that they were traced from."""
    from ..inference.onnx.config import read_onnx_config

    by_weights = {hash_parameters(load_model_or_classifier(target)): target for target in targets}
    for export in exports:
        if not is_export(export):
            raise UsageError(f"{export} is not a directory that `slmzoo export --format onnx` wrote")
        if (target := by_weights.get(read_onnx_config(export).source_weights)) is None:
            raise UsageError(f"{export} was not exported from these weights. Export the model again.")
        if (target / ONNX_CONFIG_FILE).exists():
            raise UsageError("Give one ONNX export for each model")
        (target / ONNX_CONFIG_FILE).parent.mkdir()
        shutil.copyfile(export / CONFIG_FILE, target / ONNX_CONFIG_FILE)
        # The export's tokenizer gives the same ids, in a form that Transformers.js reads.
        for name in (*ONNX_GRAPHS, "tokenizer.json"):
            if (export / name).is_file():
                shutil.copyfile(export / name, target / name)
        inline_chat_template(target)


def list_weight_files(directory: Path) -> list[str]:
    """Return the weights that loading would read, and no stale shard beside them."""
    index = directory / "model.safetensors.index.json"
    if (directory / "model.safetensors").exists() or not index.exists():
        return ["model.safetensors"]
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    return [index.name, *sorted(name for name in shards if WEIGHTS_PATTERN.fullmatch(name))]


def assemble_upload(directory: Path, record: RunRecord, card: str, target: Path) -> None:
    """Fill `target` with exactly what will be uploaded."""
    target.mkdir()
    for name in list_weight_files(directory):
        if not (directory / name).is_file():
            raise UsageError(f"{directory} has no {name}, so there is no model to publish")
    code = [path.name for path in directory.iterdir() if CODE_PATTERN.fullmatch(path.name)]
    for name in [*list_weight_files(directory), *code, *COPIED_FILES]:
        if (directory / name).is_file():
            shutil.copyfile(directory / name, target / name)
    for name in JSON_CONFIG_FILES:
        if (path := directory / name).exists():
            try:
                content = serialize_without_paths(path)
            except ValueError as error:
                raise UsageError(f"{path} is not valid JSON ({error})") from error
            (target / name).write_text(content, encoding="utf-8")
    check_metadata(ParsedCard.parse(card).header)
    (target / CARD_FILE).write_bytes(card.encode())
    (target / RECORD_FILE).write_text(serialize_public_record(to_json_dict(record), card.encode()), encoding="utf-8")
    # A plot that the user removed from the card is not uploaded.
    if PLOT_FILE in card and (directory / PLOT_FILE).exists():
        shutil.copyfile(directory / PLOT_FILE, target / PLOT_FILE)
    elif PLOT_FILE in card and record.curve:
        plot_losses(record, target / PLOT_FILE)


def check_loads(directories: list[Path]) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        environment = os.environ | {"HF_MODULES_CACHE": temp_directory, "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-c", LOAD_CHECK, *(str(directory.resolve()) for directory in directories)]
        result = subprocess.run(
            command, env=environment, cwd=temp_directory, capture_output=True, encoding="utf-8", errors="replace"
        )
    if result.returncode:
        reason = (result.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise UsageError(f"Nothing was uploaded: the files do not load and generate on their own ({reason})")
