"""Results as text for a terminal."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

from ..cards.markdown import CONTROL
from ..records.run_record import RunRecord, to_json_dict
from ..runtime.formatting import format_bytes, format_name_list, format_number
from ..training.preset import Preset
from .classifier_formatting import format_classifier_metrics

if TYPE_CHECKING:
    from ..cards.hub_client import UploadPlan
    from ..commands.generate import GeneratedText
    from ..commands.settings import SettingInfo
    from ..inference.generation import TextChunk
    from ..preprocessing.dataset_builder import DatasetReport

# From blue to red, as backgrounds for black text.
DEPTH_COLORS = (153, 157, 229, 215, 203)


def escape_control_characters(text: str) -> str:
    """Replace control characters with U+FFFD, so that a model's output cannot control the terminal."""
    return CONTROL.sub(lambda match: match[0] if match[0] == "\r" else "\ufffd", text)


def format_score_line(name: str, score: dict[str, Any], perplexity: bool = True) -> str:
    parts = [f"{score['bits_per_byte']:.4f} bits per byte"]
    if "interval" in score:
        parts[0] += " ({:.3f} to {:.3f})".format(*score["interval"])
    if "too_close_to" in score:
        parts.append(f"too close to call against {score['too_close_to']}")
    if perplexity:
        parts += [f"perplexity {score['perplexity']:,.2f}", f"{score['nats_per_token']:.5f} nats per token"]
    parts += [f"{score['tokens']:,} tokens", f"{score['bytes']:,} bytes"]
    if score.get("replies_only"):
        parts.append("replies only")
    if "onnx" in score:
        parts.append(f"{score['onnx']} in ONNX Runtime")
    if "mean_depth" in score:
        parts.append(f"mean depth {score['mean_depth']:.2f}")
    if score["lossy_tokenizer"]:
        parts.append(f"lossy tokenizer: it alters {score['lossy_documents']:,} of {score['documents']:,} documents")
    if score["seen"]:
        parts.append(f"NOT HELD OUT: the model was trained on {score['seen_share']:.0%} of this text")
    return f"{name}: {', '.join(parts)}"


def format_baseline_line(score: dict[str, Any]) -> str:
    baseline = score["baseline"]
    coverage_note = (
        f" (of {baseline['counted_share']:.0%} of the training text)" if baseline["counted_share"] < 1 else ""
    )
    margin = abs(score["bits_per_byte"] / baseline["bits_per_byte"] - 1)
    outcome = {
        "better": f"the model is {margin:.1%} better",
        "worse": f"the model LOSES to counting by {margin:.1%}. Try more time or text, with the default preset",
    }.get(baseline["verdict"], baseline["verdict"])
    return f"   A counted 5-gram{coverage_note} scores {baseline['bits_per_byte']:.4f}, and lower is better: {outcome}."


def format_keystroke_line(name: str, metrics: dict[str, Any]) -> str:
    interval = " ({:.1%} to {:.1%})".format(*metrics["interval"]) if "interval" in metrics else ""
    return (
        f"   {name} save {metrics['savings']:.1%}{interval} of keystrokes, with top-3 accuracy "
        f"{metrics['top3_accuracy']:.1%} on {metrics['words']:,} words; {metrics['median_milliseconds']:.1f} ms each."
    )


def show_lines(lines: list[str]) -> None:
    for line in lines:
        print(line)


def show_json(result: Any) -> None:
    print(json.dumps(to_json_dict(result), indent=1, ensure_ascii=False))


def show_presets(presets: list[Preset]) -> None:
    print(f"{'preset':<21}{'small':>6}{'paper':>7}  {'exports':<24}")
    for preset in presets:
        small, paper = [*map(format_number, preset.parameters), "-", "-"][:2]
        print(f"{preset.name:<20} {small:>6}{paper:>7}  {','.join(('onnx', *preset.exports)):<24}{preset.summary}")


def show_settings(settings: list["SettingInfo"]) -> None:
    for title, group in groupby(settings, lambda setting: setting.group):
        print(title)
        for setting in group:
            value = setting.value
            if not isinstance(value, str):
                value = json.dumps(value, separators=(",", ":")).replace("null", "none")
            print(f"  {f'{setting.name}={value}':<33} {setting.meaning}")


def show_dataset_report(report: "DatasetReport", in_json: bool) -> None:
    if in_json:
        print(json.dumps(asdict(report), indent=1, ensure_ascii=False))
        return
    rows: list[tuple[str, object]] = []
    for source_report in report.sources:
        rows += [("Source", source_report.source), ("  Files read", format_name_list(source_report.files, 10))]
        rows += [
            ("  Skipped", f"{format_name_list(names, 10)} ({reason})")
            for reason, names in source_report.passed_over.items()
        ]
        rows.append(("  Taken as", ", ".join(source_report.choices)))
    outcome = "dropped" if report.copies_dropped else "kept"
    rows += [
        ("Read", report.read),
        ("Scripts", ", ".join(f"{name} {fraction:.0%}" for name, fraction in report.scripts.items())),
        ("Exact copies", f"{report.exact_copies}, {outcome}" if report.exact_copies.documents else "none"),
        ("Near copies", f"{report.near_copies}, {outcome}" if report.near_copies.documents else "none"),
        *(("Repeated line", f"in {count:,} documents: {line[:100]}") for line, count in report.repeated_lines.items()),
        ("Training", report.training),
        (
            "  Left out",
            f"{format_bytes(report.overlap_bytes)} that the held-out text has too" if report.overlap_bytes else "",
        ),
        ("Validation", report.validation),
        ("Test", report.test),
        *(("Example", json.dumps(text, ensure_ascii=False)) for text in report.examples),
    ]
    print(escape_control_characters("\n".join(f"{label:<15}{value}" for label, value in rows if value)))


def show_run(record: RunRecord, out: str | None) -> None:
    for name, score in record.base_scores.items():
        print(format_score_line(f"{name} before fine-tuning", to_json_dict(score)))
    for name, score in record.scores.items():
        print(format_score_line(name, to_json_dict(score)))
        if name == "test" and score.baseline:
            print(format_baseline_line(to_json_dict(score)))
    for name, metrics in (record.classification or {}).items():
        print(format_classifier_metrics(name, to_json_dict(metrics), with_matrix=name == "test"))
    if record.loss_to_base:
        print(f"   The model is {record.loss_to_base:.1%} WORSE than its base. Try more time, or a lower rate.")
    if record.samples:
        texts = record.samples.texts
        is_list = record.architecture and record.architecture.is_list
        print("sample:", escape_control_characters(", ".join(texts) if is_list else texts[0]))
    print(f"Saved to {out}" if out else "Saved")


def show_evaluations(results: list[dict[str, Any]], in_json: bool) -> None:
    if in_json:
        print(json.dumps(results if len(results) > 1 else results[0], indent=1, ensure_ascii=False))
        return
    for rank, result in enumerate(results, 1):
        if "tokens" in result:
            is_single_model = len(results) == 1
            print(
                format_score_line(
                    result["model"] if is_single_model else f"{rank}. {result['model']}", result, is_single_model
                )
            )
        if "accuracy" in result:
            print(format_classifier_metrics(result["model"], result, with_matrix=len(results) == 1))
        elif "baseline" in result:
            print(format_baseline_line(result))
        if keystrokes := result.get("keystrokes"):
            print(format_keystroke_line("Three suggestions", keystrokes))
            if "baseline" in keystrokes:
                print(format_keystroke_line("A word 5-gram's", keystrokes["baseline"]))
        for task, entry in result.get("tasks", {}).items():
            print(
                f"{result['model']}, {task}:",
                ", ".join(f"{name} {value:.4f}" for name, value in entry["metrics"].items()),
            )


def color_text(text: str, depth: int) -> str:
    return f"\x1b[30;48;5;{DEPTH_COLORS[min(depth, len(DEPTH_COLORS)) - 1]}m{text}\x1b[0m"


def show_stream(chunks: Iterable["TextChunk"]) -> None:
    depth_counts: Counter[int] = Counter()
    for chunk in chunks:
        text = escape_control_characters(chunk)
        if chunk.depth:
            depth_counts[chunk.depth] += 1
            # A color that spans a line break would fill the rest of the line.
            text = "\n".join(color_text(line, chunk.depth) for line in text.split("\n"))
        print(text, end="", flush=True)
    print()
    if depth_counts:
        legend = (
            f"{color_text(f' {depth} ', depth)} {count / depth_counts.total():.0%}"
            for depth, count in sorted(depth_counts.items())
        )
        print("passes:", "  ".join(legend))


def show_samples(samples: list["GeneratedText"]) -> None:
    if samples[0].is_new is None:
        print(escape_control_characters("\n---\n".join(samples)))
    else:
        print(escape_control_characters("\n".join(f"{sample}\tnew" if sample.is_new else sample for sample in samples)))


def show_dry_run(upload: "UploadPlan") -> None:
    print(f"{upload.repo} passed the checks. The upload is in {upload.folder}:")
    for name, size in upload.files.items():
        print(f"  {name}  ({size:,} bytes)" + ("  replaces the repo's" if name in upload.replaced else ""))
    for name in upload.deleted:
        print(f"  {escape_control_characters(name)}  would be deleted")
    if upload.exists is None:
        print("The Hub was not asked, so what the repo holds now, and whether it is public already, is not known.")
    state = {True: "The repo exists", False: "The repo would be new", None: "If new, the repo"}[upload.exists]
    visibility = "public: anyone could see it" if upload.public else "private: only its owner's accounts could see it"
    print(f"{state}{'' if upload.exists is None else ', and'} would be {visibility}.")
    if upload.conflict:
        print(f"It {upload.conflict}, so the upload would be rejected without --replace.")


def show_uploads(uploads: list["UploadPlan"]) -> None:
    for upload in uploads:
        if upload.url is None:
            show_dry_run(upload)
        else:
            print(f"{'Published' if upload.changed else 'No change at'} {upload.url}")
    if uploads[0].collection_url:
        print(f"Collection: {uploads[0].collection_url}")
