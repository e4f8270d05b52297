"""A model card as it follows from a run's record alone."""

import re
from collections.abc import Mapping
from pathlib import Path

import jinja2
import pycountry
from huggingface_hub import EvalResult, ModelCardData

from ..records.run_record import RunRecord
from ..records.schema import ArchitectureInfo, UsageExample
from ..runtime.formatting import format_number
from . import tables
from .markdown import escape_markdown, format_code_block, format_key_value_table

SPLIT_LABELS = {"validation": "Held-out validation text", "test": "Held-out test text"}


def format_title(record: RunRecord, architecture: ArchitectureInfo) -> str:
    """Return a title such as "Nepali Sprint 4.03M". The directory's name is not used, because it may be private."""
    codes = record.about.language or []
    language = (
        pycountry.languages.get(alpha_2=codes[0]) or pycountry.languages.get(alpha_3=codes[0])
        if len(codes) == 1 and codes[0]
        else None
    )
    base = record.about.base_model if record.kind == "finetuned" else None
    name = (
        f"{base.rpartition('/')[2]}, fine-tuned"
        if base
        else f"{architecture.title} {format_number(record.parameters or 0)}"
    )
    return f"{language.name.partition(' (')[0]} {name}" if language else name


def build_card_data(record: RunRecord, architecture: ArchitectureInfo) -> ModelCardData:
    def make_result(name: str, metric: str, value: float) -> EvalResult:
        identifier = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "text"
        return EvalResult(architecture.pipeline_tag or "text-generation", identifier, name, metric, round(value, 4))

    results = []
    for name, score in record.scores.items():
        label = SPLIT_LABELS.get(name, name) + (", lossy tokenizer" if score.lossy_tokenizer else "")
        if score.replies_only:
            label += ", replies only"
        if not score.seen:
            results += [make_result(label, metric, score[metric]) for metric in ("bits_per_byte", "perplexity")]
    for name, metrics in (record.classification or {}).items():
        if not metrics.seen_share:
            label = SPLIT_LABELS.get(name, name)
            results += [make_result(label, "accuracy", metrics.accuracy), make_result(label, "f1", metrics.macro_f1)]
    results += [make_result(task, *metric) for task, entry in record.tasks.items() for metric in entry.metrics.items()]
    tags = ["slmzoo", "small-language-model", architecture.model_type]
    if architecture.has_chat_template:
        tags.append("conversational")
    datasets = [source.name for source in record.data.sources if source.hub] if record.data else []
    return ModelCardData(
        library_name="transformers",
        pipeline_tag=architecture.pipeline_tag or "text-generation",
        model_name=format_title(record, architecture) if results else None,
        eval_results=results or None,
        license=record.about.license,
        language=record.about.language,
        base_model=record.about.base_model,
        datasets=list(dict.fromkeys(datasets)) or None,
        tags=[*tags, "custom_code"] if architecture.has_own_code else tags,
    )


def format_introduction(record: RunRecord) -> str:
    is_classifier = record.architecture and record.architecture.pipeline_tag
    size = f"A {'classifier' if is_classifier else 'language model'} of {record.parameters or 0:,} parameters"
    metadata = record.about
    if record.kind == "unknown":
        return f"{size}. There is no record of how it was trained."
    if record.kind == "trained":
        summary = f" {escape_markdown(metadata.summary.rstrip('.'))}." if metadata.summary else ""
        return f"{size}, trained from scratch with slmzoo.{summary}"
    origin = escape_markdown(metadata.origin or metadata.base_model or "an earlier model")
    origin_link = f"[{origin}](https://huggingface.co/{metadata.base_model})" if metadata.base_model else origin
    if record.kind == "imported":
        return f"{size}. Its weights are those of {origin_link}, converted by slmzoo with no further training."
    return f"{size}, fine-tuned from {origin_link} with slmzoo."


def format_family_links(family: dict[str, str], repo: str | None) -> str:
    return ", ".join(
        f"**{escape_markdown(name)}** (this one)"
        if name == repo
        else f"[{escape_markdown(name)}](https://huggingface.co/{name}) ({escape_markdown(summary)})"
        for name, summary in family.items()
    )


def render_card(record: RunRecord, has_tokenizer: bool, family: str = "") -> str:
    architecture = record.architecture or ArchitectureInfo()
    # A list model may have none of the letters of an English example.
    example = record.example or (UsageExample("", ["", ""]) if architecture.is_list else UsageExample())
    texts = record.samples.texts if record.samples else []
    test = record.scores.get("test")
    values = {
        "card_data": build_card_data(record, architecture).to_yaml(),
        "record": record,
        "architecture": architecture,
        "title": escape_markdown(format_title(record, architecture)),
        "introduction": format_introduction(record),
        "family": family,
        "trust": ", trust_remote_code=True" if architecture.has_own_code else "",
        "has_tokenizer": has_tokenizer,
        "prompt": repr(example.prompt),
        "example_texts": repr(example.texts),
        "has_seen_text": any(score.seen for score in [*record.scores.values(), *record.base_scores.values()]),
        "loses_to_counting": test is not None and test.baseline is not None and test.baseline.verdict == "worse",
        "scores_replies": test is not None and test.replies_only,
        "test_is_unseen": test is not None and test.seen_share is not None and not test.seen,
        "test_is_unchecked": test is not None and test.seen_share is None,
        "samples": "\n\n".join(map(format_code_block, ["\n".join(texts)] if architecture.is_list and texts else texts)),
        "authors_figures": format_key_value_table("Reported", dict(architecture.reported)),
        "shape": format_key_value_table("Architecture", dict(architecture.facts)),
        "versions": ", ".join(f"{name} {escape_markdown(number)}" for name, number in record.versions.items()),
    }
    values |= {
        "recipe": tables.format_recipe_table(record),
        "data": tables.format_data_table(record),
        "scores": tables.format_score_table(record),
        "baselines": tables.format_baseline_table(record),
        "classification": tables.format_classification_table(record),
        "confusions": tables.format_confusion_table(record),
        "loses_to_tfidf": tables.loses_to_tfidf(record),
        "depths": tables.format_depth_table(record),
        "tasks": tables.format_task_table(record),
        "repetition": tables.format_repetition_table(record),
    }
    return render_template("card.md.jinja", values)


def render_onnx_card(record: RunRecord) -> str:
    """Render the card of an ONNX export from the record of its source model."""
    architecture = record.architecture or ArchitectureInfo("Language model")
    metadata = ModelCardData(
        library_name="transformers.js",
        pipeline_tag=architecture.pipeline_tag or "text-generation",
        license=record.about.license,
        language=record.about.language,
        base_model=record.about.base_model,
        tags=["slmzoo", "onnx"],
    )
    values = {
        "card_data": metadata.to_yaml(),
        "record": record,
        "architecture": architecture,
        "title": escape_markdown(format_title(record, architecture)),
        "introduction": format_introduction(record),
        "prompt": '""' if architecture.is_list else '"The"',
    }
    return render_template("onnx_card.md.jinja", values)


def render_template(name: str, values: Mapping[str, object]) -> str:
    template = Path(__file__).with_name(name).read_text(encoding="utf-8")
    return jinja2.Environment(trim_blocks=True).from_string(template).render(values).rstrip() + "\n"
