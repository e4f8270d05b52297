"""`push_to_hub`: slmzoo's uploader where it is installed, and otherwise a plain upload that leaves nothing stale."""

import json
import shutil
from importlib import import_module
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
CARD_FILE = "README.md"
RUN_RECORD_FILE = "run.json"
PLOT_FILE = "loss.png"
CONFIG_FILE = "config.json"
JSON_CONFIG_FILES = (CONFIG_FILE, "generation_config.json", "tokenizer_config.json")
# Left by another model, these would be read together with a new tokenizer.json.
STALE_TOKENIZER_FILES = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json", "tokenizer.model")
# Only an ONNX export of ours has these settings beside its graphs.
ONNX_CONFIG_FILE = "onnx/config.json"
ONNX_GRAPHS = tuple(f"onnx/model{kind}.onnx{part}" for kind in ("", "_int8", "_q4") for part in ("", "_data"))


def remove_paths(value: object) -> object:
    """Drop the entries in which Transformers notes where a model was loaded from."""
    if not isinstance(value, dict):
        return value

    def is_path(name: str, entry: object) -> bool:
        if not isinstance(entry, str) or name.endswith("token") or name in ("content", "chat_template"):
            return False
        if name.endswith(("name_or_path", "_file", "_dir")):
            return True
        return len(entry) > 1 and (PurePosixPath(entry).is_absolute() or PureWindowsPath(entry).is_absolute())

    return {name: remove_paths(entry) for name, entry in value.items() if not is_path(name, entry)}


def serialize_without_paths(path: Path) -> str:
    return json.dumps(remove_paths(json.loads(path.read_bytes())), indent=1, ensure_ascii=False) + "\n"


def remove_local_paths(directory: Path) -> None:
    for path in filter(Path.exists, (directory / name for name in JSON_CONFIG_FILES)):
        path.write_text(serialize_without_paths(path), encoding="utf-8")


def get_pipeline_tag(config: dict[str, Any]) -> str:
    """Return the Hub's name for the task of the model whose config.json holds `config`."""
    (class_name, *_) = config.get("architectures") or [""]
    if class_name.endswith("ForSequenceClassification"):
        return "text-classification"
    return "token-classification" if class_name.endswith("ForTokenClassification") else "text-generation"


def write_minimal_card(directory: Path, tags: list[str]) -> None:
    pipeline_tag = get_pipeline_tag(json.loads((directory / CONFIG_FILE).read_bytes()))
    header = f"library_name: transformers\npipeline_tag: {pipeline_tag}\ntags: {json.dumps(tags)}"
    (directory / CARD_FILE).write_text(f"---\n{header}\n---\n", encoding="utf-8")


def upload_without_slmzoo(directory: Path, repo_id: str, tags: list[str], **options: Any) -> Any:
    api = import_module("huggingface_hub").HfApi(token=options.pop("token", None))
    repo_id = api.create_repo(repo_id, private=options.pop("private", None), exist_ok=True).repo_id
    revision = options.get("revision")
    if revision and not revision.startswith("refs/pr") and not options.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)
    existing_files = [file.rfilename for file in api.model_info(repo_id, revision=revision).siblings or []]
    if not options.pop("replace", False) and RUN_RECORD_FILE in existing_files:
        raise ValueError(f"{repo_id} holds a model with a scored card. Choose another repo, or pass replace=True.")
    stale_patterns = ["model.safetensors*", "model-*-of-*.safetensors", "modeling_*.py", "configuration_*.py"]
    if RUN_RECORD_FILE in existing_files:
        stale_patterns += [RUN_RECORD_FILE, PLOT_FILE, ONNX_CONFIG_FILE, *ONNX_GRAPHS]
    if (directory / "tokenizer.json").exists():
        stale_patterns += STALE_TOKENIZER_FILES
    if RUN_RECORD_FILE in existing_files or CARD_FILE not in existing_files:
        write_minimal_card(directory, tags)
    return api.upload_folder(repo_id=repo_id, folder_path=directory, delete_patterns=stale_patterns, **options)


def push_directory(directory: Path, loaded_from: str, repo_id: str, tags: list[str], **options: Any) -> Any:
    """Upload a saved model with the tokenizer of the directory `loaded_from`. `options` are `push_to_hub`'s."""
    source_directory = Path(loaded_from) if loaded_from and Path(loaded_from).is_dir() else None
    for name in TOKENIZER_FILES:
        if source_directory and (source_directory / name).exists():
            shutil.copyfile(source_directory / name, directory / name)
    remove_local_paths(directory)
    try:
        uploader = import_module("slmzoo.cards.model_upload")
    except ImportError:
        return upload_without_slmzoo(directory, repo_id, tags, **options)
    return uploader.push_saved_model(directory, source_directory, repo_id, tags, **options)
