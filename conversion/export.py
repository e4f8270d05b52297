"""Writing a model as a stock Transformers class or as an ONNX export."""

import json
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ..cards.render import render_onnx_card
from ..cards.update import write_export_card
from ..inference.capabilities import get_capabilities, make_probe_ids
from ..inference.loading import CLASSIFIER_TASK, ModelName, check_depth, check_vocab_size, get_hub_id, load_tokenizer
from ..modeling.hub_upload import CARD_FILE
from ..records.run_record import RECORD_FILE, RunRecord
from ..records.schema import ArchitectureInfo, ModelMetadata
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from ..runtime.state_isolation import get_eval_model
from .import_checkpoint import build_model
from .state_dict_utils import ConvertedCheckpoint

# A fraction of the largest logit.
LOGIT_TOLERANCE = 1e-3


@torch.no_grad()
def check_same_logits(model: PreTrainedModel, stock_model: PreTrainedModel) -> None:
    """Raise ValueError if the models differ, as when a subclass changes the computation and inherits `to_stock`."""
    input_ids = make_probe_ids(model)[:, : model.config.max_position_embeddings]
    expected = get_eval_model(model)(input_ids).logits.cpu()
    if not (stock_model(input_ids.cpu()).logits - expected).abs().max() <= LOGIT_TOLERANCE * expected.abs().max():
        raise ValueError(f"The stock class does not give the logits of this {model.config.model_type} model")


def to_stock(model: PreTrainedModel) -> ConvertedCheckpoint:
    # With trust_remote_code, a zoo model's classes are the checkpoint's own copies.
    if (convert := getattr(model, "to_stock", None)) is None:
        return ConvertedCheckpoint(model.config, model.state_dict())
    try:
        stock = ConvertedCheckpoint(*convert())
        check_same_logits(model, build_model(stock))
    except ValueError as reason:
        raise UsageError(f"{reason}. `--format onnx` takes every architecture.") from reason
    return stock


def add_transformers_4_keys(directory: Path) -> None:
    """Add Transformers 4's names for two settings, because vLLM and llama.cpp's converter often pin that version."""
    config_path = directory / "config.json"
    tokenizer_path = directory / "tokenizer_config.json"
    config = json.loads(config_path.read_bytes())
    if rope := config.get("rope_parameters"):
        config_path.write_text(json.dumps(config | {"rope_theta": rope["rope_theta"]}, indent=2), encoding="utf-8")
    if tokenizer_path.exists():
        settings = json.loads(tokenizer_path.read_bytes())
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        tokenizer_path.write_text(json.dumps(settings, indent=2, ensure_ascii=False), encoding="utf-8")


def read_source_record(model: PreTrainedModel, source: ModelName) -> RunRecord:
    if Path(source, RECORD_FILE).exists():
        return read_verified_record(Path(source))
    return RunRecord("unknown", about=ModelMetadata(base_model=get_hub_id(source)), parameters=model.num_parameters())


def write_transformers_export(
    model: PreTrainedModel, stock: ConvertedCheckpoint, source: ModelName, directory: Path, trust_remote_code: bool
) -> None:
    record = read_source_record(model, source)
    exported = build_model(stock)
    exported.generation_config = model.generation_config
    exported.save_pretrained(directory)
    if not Path(source).is_dir() or Path(source, "tokenizer_config.json").exists():
        tokenizer = load_tokenizer(source, trust_remote_code)
        check_vocab_size(model, tokenizer)
        if get_capabilities(model).is_list:
            tokenizer.pad_token = tokenizer.eos_token  # A stock class has no embedding for a list model's pad.
        tokenizer.save_pretrained(directory)
    record.parameters = exported.num_parameters()
    record.about.exported_from = model.config.model_type
    write_export_card(Path(source), directory, record)


def write_onnx_export(
    model: PreTrainedModel,
    source: ModelName,
    directory: Path,
    precision: str | None,
    depth: int | None,
    trust_remote_code: bool,
) -> None:
    from .export_onnx import write_onnx

    check_depth(model, depth)
    check_vocab_size(model, tokenizer := load_tokenizer(source, trust_remote_code))
    record = read_source_record(model, source)
    write_onnx(model, tokenizer, precision, depth, directory)
    if get_capabilities(model).is_classifier:
        title = getattr(model.config, "title", "") or model.config.model_type
        record.architecture = record.architecture or ArchitectureInfo(title, pipeline_tag=CLASSIFIER_TASK)
    (directory / CARD_FILE).write_text(render_onnx_card(record), encoding="utf-8", newline="\n")
    if record.data:
        # By the fingerprints, `eval` and `generate` find the training data in this machine's cache.
        RunRecord(record.kind, data=record.data, ancestor_fingerprints=record.ancestor_fingerprints).save(directory)
