"""The card's tables, from the run's record. What was not measured is absent."""

from ..records.run_record import RunRecord
from ..records.schema import EvalMetrics, SourceInfo
from ..runtime.formatting import format_count, format_duration
from .markdown import format_key_value_table, format_metric, format_table

MAX_CONFUSION_LABELS = 20
OPTIMIZERS = {"muon": "Muon with AdamW", "adamw": "AdamW", "sgd": "SGD", "count": "Counting, with add-one smoothing"}


def format_recipe_table(record: RunRecord) -> str:
    settings = record.settings
    run = record.training
    entries: dict[str, object] = {}
    if settings:
        fields = settings.recipe
        entries = {"Preset": settings.preset, "Optimizer": OPTIMIZERS[fields["optimizer"]]}
        if fields["optimizer"] != "count":
            length = run.sequence_length if fields["packing"] else f"up to {run.sequence_length}"
            entries |= {
                "Learning rate": "{learning_rate:g}, {schedule} schedule, {warmup:.1%} warm-up".format(**fields),
                "First embeddings": "from counts of neighboring tokens" if fields.get("warm_start") else None,
                "Weight average": fields.get("weight_average") or None,
                "Weight decay": f"{fields['weight_decay']:g}",
                "Batch": f"{format_count(fields['batch_size'], 'sequence')} of {length} tokens",
                "LoRA rank": settings.lora_rank,
                "Seed": settings.seed,
            }
    entries |= {
        "Steps": format_metric(run.steps or None, "{:,}"),
        "Distilled from": f"{format_count(run.teachers, 'earlier snapshot')} of this run and a 5-gram"
        if run.teachers
        else None,
        "Weights kept": f"step {run.kept_step:,}" if run.kept_step and run.kept_step != run.steps else None,
        "Tokens seen": format_metric(run.tokens, "{:,}"),
        "Conversations cut short": format_metric(run.conversations_cut, "{:,}"),
        "Epochs": format_metric(run.epochs, "{:.2f}"),
        "Precision": run.precision,
        "Hardware": run.hardware,
        "Processes": run.processes if run.processes > 1 else None,
        "Time": None if run.seconds is None else format_duration(run.seconds),
        "Throughput": format_metric(run.tokens_per_second, "{:,.0f} tokens/s"),
        "Peak memory": format_metric((run.peak_memory_bytes or 0) / 1e9 or None, "{:.2f} GB"),
    }
    return format_key_value_table("Training", entries)


def describe_source(source: SourceInfo) -> str:
    details = [source.config, None if source.hub else source.kind, format_metric(source.weight, "weight {:g}")]
    return f"{source.name} ({', '.join(filter(None, details))})" if any(details) else source.name


def format_data_table(record: RunRecord) -> str:
    data = record.data
    settings = record.settings
    if not data or not settings:
        return ""
    if settings.task:
        overlap_description = "drawn from each class, and none with an exact copy in training"
    elif settings.recipe["split"] == "random":
        overlap_description = "drawn at random, so copies may be in training"
    elif settings.recipe.get("conversations") == "chat":
        overlap_description = "whose replies share no long passage with this run's training text"
    elif data.version == 1 or (record.architecture and record.architecture.is_list):
        overlap_description = "none with an exact copy in training"
    else:
        overlap_description = "sharing no long passage with this run's training text"
    held_out = (
        f"{data.validation_documents:,} validation and {data.test_documents:,} test documents, {overlap_description}"
    )
    extended = format_metric(settings.extend_vocab, "the base model's, with up to {:,} tokens added for this text")
    size = f"{format_count(data.documents, 'document')}, {data.bytes:,} bytes, {data.tokens:,} tokens"
    return format_key_value_table(
        "Data",
        {
            "Sources": "; ".join(map(describe_source, data.sources)),
            "Training text": size,
            "Copies dropped": format_metric(data.copies_dropped or None, "{:,}"),
            "Held out": held_out if data.test_documents else "nothing",
            "Tokenizer": settings.tokenizer or ("fitted for this model" if record.kind == "trained" else extended),
        },
    )


def list_named_scores(record: RunRecord) -> dict[str, EvalMetrics]:
    return {f"{name} before fine-tuning": score for name, score in record.base_scores.items()} | record.scores


def format_score_label(name: str, score: EvalMetrics) -> str:
    if score.replies_only:
        name += ", replies only"
    if score.lossy_tokenizer:
        name += ", lossy tokenizer"
    return f"{name}, {score.seen_share:.0%} seen in training" if score.seen else name


def format_score_table(record: RunRecord) -> str:
    rows = [
        (
            format_score_label(name, score),
            f"{score.bits_per_byte:.4f}",
            f"{score.perplexity:,.2f}",
            f"{score.nats_per_token:.4f}",
            *(f"{count:,}" for count in (score.tokens, score.documents, score.context)),
        )
        for name, score in list_named_scores(record).items()
    ]
    header = ("Text", "Bits per byte", "Perplexity", "Nats per token", "Tokens", "Documents", "Window")
    return format_table(header, rows) if rows else ""


def format_baseline_table(record: RunRecord) -> str:
    rows = []
    for name, score in record.scores.items():
        if baseline := score.baseline:
            part = f", counted on {baseline.counted_share:.0%} of the text" if baseline.counted_share < 1 else ""
            margin = f", by {abs(score.bits_per_byte / baseline.bits_per_byte - 1):.1%}"
            interval = "{:.3f} to {:.3f}".format(*score.interval) if score.interval else None
            verdict = baseline.verdict + (margin if baseline.verdict in ("better", "worse") else "")
            rows.append((f"On {name}", f"{baseline.bits_per_byte:.4f}{part}", interval, verdict))
    return (
        format_table(
            ("Against counting", "A 5-gram's bits per byte", "This model's, 95% interval", "This model is"), rows
        )
        if rows
        else ""
    )


def format_depth_table(record: RunRecord) -> str:
    rows = [
        (
            name,
            f"{score.mean_depth:.2f}",
            ", ".join(f"{n}: {fraction:.1%}" for n, fraction in score.depth_shares.items()),
        )
        for name, score in list_named_scores(record).items()
        if score.depth_shares
    ]
    return format_table(("Text", "Mean passes", "Share of tokens by passes"), rows) if rows else ""


def format_task_table(record: RunRecord) -> str:
    rows = [
        (task, metric, f"{value:.4f}", result.examples)
        for task, result in record.tasks.items()
        for metric, value in result.metrics.items()
    ]
    return format_table(("Task", "Metric", "Value", "Examples"), rows) if rows else ""


def format_repetition_table(record: RunRecord) -> str:
    rows = [
        (
            result.temperature or "greedy",
            *(
                format_metric(fraction, "{:.3f}")
                for fraction in (result.repetition_4, result.distinct_1, result.distinct_2)
            ),
        )
        for result in (record.repetition.results if record.repetition else [])
    ]
    return format_table(("Temperature", "Repetition-4", "Distinct-1", "Distinct-2"), rows) if rows else ""


def format_classification_table(record: RunRecord) -> str:
    rows = []
    for name, metrics in (record.classification or {}).items():
        baseline = metrics.baseline
        rows.append(
            (
                f"{name}, {metrics.seen_share:.1%} seen in training" if metrics.seen_share else name,
                f"{metrics.examples:,}",
                "{:.3f} ({:.3f} to {:.3f})".format(metrics.accuracy, *metrics.accuracy_interval),
                "{:.3f} ({:.3f} to {:.3f})".format(metrics.macro_f1, *metrics.macro_f1_interval),
                baseline and f"{baseline.accuracy:.3f}",
                baseline and f"{baseline.macro_f1:.3f}",
                baseline and baseline.verdict,
            )
        )
    header = ("Examples", "Count", "Accuracy", "Macro-F1", "TF-IDF's accuracy", "TF-IDF's macro-F1", "This model is")
    return format_table(header, rows) if rows else ""


def format_confusion_table(record: RunRecord) -> str:
    test = (record.classification or {}).get("test")
    if test is None or len(test.labels) > MAX_CONFUSION_LABELS:
        return ""
    rows = [(label, *counts) for label, counts in zip(test.labels, test.confusion_matrix, strict=True)]
    return format_table(("Test examples: true label, and predicted", *test.labels), rows)


def loses_to_tfidf(record: RunRecord) -> bool:
    test = (record.classification or {}).get("test")
    return bool(test and test.baseline and test.baseline.accuracy > test.accuracy)
