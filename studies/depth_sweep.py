"""What each depth of a trained model gives in quality and costs in decoding speed."""

import os
import statistics
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..cards.markdown import escape_markdown, format_table
from ..cards.plots import create_chart
from ..configuration.base import DEPTH_LIMIT
from ..evaluation.flops import measure_flops_per_token
from ..evaluation.perplexity import score_documents
from ..inference.loading import ModelName, check_depth, get_display_name, load
from ..inference.training_data import load_training_sketch
from ..preprocessing.reader import DatasetReader
from ..preprocessing.sources import DataArgument, to_sources
from ..preprocessing.tokenization import encode_texts, get_start_token_id
from ..records.run_record import RECORD_FILE, read_record, to_json_dict
from ..records.weights_digest import hash_parameters
from ..runtime.atomic_io import write_text
from ..runtime.device import describe_device
from ..runtime.errors import UsageError
from .common import open_study_directory, write_result
from .table_formats import format_csv

TIMED_TOKENS = 512
TIMINGS = 3
CSV_COLUMNS = ("depth", "mean_depth", "forward_flops_per_token", "tokens_per_second", "bits_per_byte")


class ForcedTokensProcessor(LogitsProcessor):
    """Makes `generate` write a given text, so that every depth decodes the same tokens."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        scores[:, self.tokens[input_ids.shape[1] - 1]] = torch.inf
        return scores


def measure_decoding_speed(model: Any, start_token_id: int, passages: list[list[int]], depth: int | None) -> float:
    prompt = torch.tensor([[start_token_id]], device=model.device)
    start_time = time.perf_counter()
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "depth": depth}
    generated_count = sum(
        model.generate(
            prompt,
            max_new_tokens=len(ids),
            logits_processor=LogitsProcessorList([ForcedTokensProcessor(ids)]),
            **options,
        ).shape[1]
        - 1
        for ids in passages
    )
    return generated_count / (time.perf_counter() - start_time)


def plot_depths(result: dict[str, Any], x_name: str, x_label: str, path: Path) -> None:
    """Plot bits per byte, with its interval, against one of the rows' costs. Each point is labeled with its depth."""
    rows = result["depths"]
    groups = {
        "Fixed depth": ("o-", [row for row in rows if 0 < (row["depth"] or 0) <= result["trained_depth"]]),
        "Beyond the trained depth": ("s--", [row for row in rows if (row["depth"] or 0) > result["trained_depth"]]),
        "Router": ("*", [row for row in rows if row["depth"] is None]),
    }
    with create_chart(path, x_label, "Bits per byte", with_svg=True) as axes:
        for index, (label, (style, points)) in enumerate(groups.items()):
            if points:
                scores = [row["bits_per_byte"] for row in points]
                axes.plot([row[x_name] for row in points], scores, style, color=f"C{index}", label=label)
            for row in points:
                coordinates = (row[x_name], row["bits_per_byte"])
                axes.annotate(f"{row['mean_depth']:.3g}", coordinates, xytext=(6, 6), textcoords="offset points")
                if "interval" in row:
                    axes.vlines(row[x_name], *row["interval"], color=f"C{index}", alpha=0.3)
        axes.margins(0.12)


def format_depth_report(result: dict[str, Any], directory: Path) -> list[str]:
    rows = result["depths"]
    plot_depths(result, "tokens_per_second", "Tokens decoded a second", directory / "depth.png")
    plot_depths(result, "forward_flops_per_token", "Forward FLOPs a token", directory / "flops.png")
    csv_rows = [(*(row[name] for name in CSV_COLUMNS), *row.get("interval", (None, None))) for row in rows]
    write_text(directory / "depths.csv", format_csv((*CSV_COLUMNS, "low", "high"), csv_rows))
    cells = [
        (
            row["depth"] or "router",
            f"{row['mean_depth']:.2f}",
            f"{row['bits_per_byte']:.4f}",
            "{:.4f} to {:.4f}".format(*row["interval"]) if "interval" in row else None,
            f"{row['forward_flops_per_token'] / 1e6:.2f}",
            f"{row['tokens_per_second']:,.0f}",
        )
        for row in rows
    ]
    return [
        "# Depth",
        f"{escape_markdown(result['model'])} on {escape_markdown(result['data'])}, on "
        f"{escape_markdown(result['hardware'])}.",
        f"**The model was trained on {rows[0]['seen_share']:.0%} of this text.**" if rows[0]["seen"] else "",
        format_table(
            ("Depth", "Mean passes", "Bits per byte", "95% interval", "Forward MFLOPs a token", "Tokens/s"), cells
        ),
        f"The model was trained at depths up to {result['trained_depth']}. The intervals resample documents, so "
        "they cover the choice of text; all depths are scored on the same text.",
        f"Speed is the median of {TIMINGS} timings of `generate`, made to write the text's openings at batch 1.",
        "![Quality against speed](depth.png)",
        "![Quality against compute](flops.png)",
    ]


def get_trained_depth(model: ModelName, configured_depth: int) -> int:
    """Return the largest depth that the model was trained at."""
    settings = read_record(Path(model)).settings if Path(model, RECORD_FILE).is_file() else None
    return (settings and settings.recipe.get("max_sampled_depth")) or configured_depth


def run_depth_sweep(
    model: ModelName,
    data: DataArgument,
    *,
    out: str | os.PathLike[str],
    limit: int | None = None,
    max_depth: int | None = None,
) -> dict[str, Any]:
    """Score and time a looped or routed model at each depth.

    Args:
        model: A directory or a Hub id.
        data: Text that the model was not trained on.
        out: The study's directory.
        limit: The maximum number of documents.
        max_depth: The largest depth. The default is twice the trained one, if the architecture can exceed it.

    Returns:
        The content of `study.json`.

    Raises:
        UsageError: If the model has a fixed depth, or `out` holds another study.
    """
    if limit is not None and limit < 1:
        raise UsageError("`limit` must be above 0")
    sources = to_sources(data)
    loaded_model, tokenizer = load(model)
    if (getattr(loaded_model.config, "max_depth", None) or 1) < 2:
        raise UsageError("A depth study needs a looped or routed model")
    trained_depth = get_trained_depth(model, loaded_model.config.max_depth)
    if max_depth is None:
        can_exceed = getattr(loaded_model.config, "extrapolates_depth", False)
        max_depth = max(trained_depth, min(2 * trained_depth, DEPTH_LIMIT)) if can_exceed else trained_depth
    check_depth(loaded_model, max_depth)
    depths: list[int | None] = list(range(1, max_depth + 1))
    if loaded_model.config.is_routed:
        depths.append(None)
    with DatasetReader(sources) as reader:
        texts = list(islice(reader.documents(), limit))
    subject = {"model": get_display_name(model), "data": " + ".join(source.name for source in sources), "limit": limit}
    # Two models, or two files, may have one name.
    subject |= {
        "model's weights": hash_parameters(loaded_model),
        "text": xxhash.xxh3_64_hexdigest("\0".join(texts).encode()),
    }
    with open_study_directory(out, "depth", subject) as directory:
        sketch = load_training_sketch(Path(model))
        scores = [score_documents(loaded_model, tokenizer, texts, depth=n, sketch=sketch) for n in depths]
        passages: list[list[int]] = []
        for text in texts:
            passages.append(
                encode_texts(tokenizer, [text[:100_000]])[0][: loaded_model.config.max_position_embeddings - 1]
            )
            if sum(map(len, passages)) >= TIMED_TOKENS:
                break
        # Timings are interleaved across depths, so that transient system load does not bias one depth.
        start_token_id = get_start_token_id(tokenizer)
        speeds = [
            [measure_decoding_speed(loaded_model, start_token_id, passages, n) for n in depths] for _ in range(TIMINGS)
        ]
        batch = {"input_ids": torch.tensor([[start_token_id, *max(passages, key=len)]])}
        rows = [
            {
                "depth": depth,
                "mean_depth": depth,
                "tokens_per_second": statistics.median(timings),
                "forward_flops_per_token": measure_flops_per_token(loaded_model, batch, depth),
            }
            | to_json_dict(score)
            for depth, score, *timings in zip(depths, scores, *speeds, strict=True)
        ]
        hardware = describe_device(loaded_model.device)
        result = {"study": "depth", **subject, "hardware": hardware, "trained_depth": trained_depth, "depths": rows}
        write_result(directory, result, format_depth_report(result, directory))
    return result
