"""Word suggestions and topic classification with ten-minute default models, beside a word 5-gram and TF-IDF.

OMP_NUM_THREADS=1 python benchmarks/applications.py [keystrokes] [classifiers]    About 45 minutes with the training.
"""

import json
import sys
from pathlib import Path

from common import DATA, print_header, print_row, require_data
from end_to_end import OUTPUT_DIRECTORY, command, get_run_directory, run

MINUTES = 10
LANGUAGE_CODES = {"Hindi": "hi", "Nepali": "ne", "English": "en"}


def train_base_model(text: str) -> Path:
    run(text, "--minutes", MINUTES)
    return get_run_directory(text, "sprint", "--minutes", MINUTES)


def compare_keystrokes() -> None:
    print_header(["Text", "Savings", "The word 5-gram's", "Top-3 accuracy", "The word 5-gram's", "Median ms"])
    for text in ("Hindi", "Nepali"):
        export = OUTPUT_DIRECTORY / f"{text} ONNX"
        if not export.exists():
            command("export", train_base_model(text), "--format", "onnx", "--out", export)
        result = json.loads(command("eval", export, "--keystrokes", "--json"))["keystrokes"]
        cells = [
            f"{metrics[name]:.1%}" for name in ("savings", "top3_accuracy") for metrics in (result, result["baseline"])
        ]
        print_row([text, *cells, f"{result['median_milliseconds']:.1f}"])


def compare_classifiers() -> None:
    """Train on SIB-200's training split and score its development split, with and without holding examples out."""
    print_header(
        ["Text", "Training examples", "Accuracy", "95% interval", "Macro-F1", "TF-IDF's accuracy", "Its macro-F1"]
    )
    for text, code in LANGUAGE_CODES.items():
        for held_out in (0.1, 0):
            out = OUTPUT_DIRECTORY / f"{text} classifier {held_out}"
            options = ("--data", DATA / f"sib200_{code}_train.tsv.gz", "--out", out, "--set", f"held_out={held_out}")
            record = json.loads(command("finetune", train_base_model(text), "--task", "classify", *options, "--json"))
            result = json.loads(command("eval", out, "--data", DATA / f"sib200_{code}_dev.tsv.gz", "--json"))
            interval = "{:.2f} to {:.2f}".format(*result["accuracy_interval"])
            scores = [
                f"{metrics[name]:.3f}" for metrics in (result, result["baseline"]) for name in ("accuracy", "macro_f1")
            ]
            print_row([text, record["data"]["documents"], scores[0], interval, *scores[1:]])


if __name__ == "__main__":
    require_data()
    tables = {"keystrokes": compare_keystrokes, "classifiers": compare_classifiers}
    for name in sys.argv[1:] or tables:
        tables[name]()
