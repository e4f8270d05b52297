"""Default runs on benchmarks with published results: nanoGPT's tinyshakespeare, and Goldfish's metric on FLORES.

OMP_NUM_THREADS=1 python benchmarks/published_results.py [shakespeare] [goldfish]    About 110 minutes.
"""

import math
import sys
from pathlib import Path
from statistics import median

import slmzoo
from common import DATA, print_header, print_row, require_data
from end_to_end import SEEDS, get_run_directory, read_texts, run, split_shakespeare
from slmzoo.evaluation.perplexity import score_sequences, tokenize_documents
from slmzoo.modeling.loss import IGNORE_INDEX
from slmzoo.preprocessing.tokenization import encode_texts

NANOGPT_CONTEXT_CHARS = 256
GOLDFISH_MINUTES = 30
# FLORES's code for each text, and the Goldfish model with the nearest amount of training text.
GOLDFISH = {"Nepali": ("ne", 124.0, "13 MB"), "Hindi": ("hi", 116.2, "24 MB"), "English": ("en", 110.9, "10 MB")}


def compare_with_nanogpt() -> None:
    text = split_shakespeare()[1]
    pieces = [text[start : start + NANOGPT_CONTEXT_CHARS] for start in range(0, len(text), NANOGPT_CONTEXT_CHARS)]
    options = ("--minutes", 5, "--set", "held_out=0.015")
    for seed in SEEDS:
        run("Shakespeare", *options, seed=seed)
    directories = [get_run_directory("Shakespeare", "sprint", *options, seed=seed) for seed in SEEDS]
    print_header(["Context", "Bits per character"])
    for label, documents in (("256 characters", pieces), ("The model's", [text])):
        scores = [slmzoo.eval(directory, slmzoo.Texts(documents))["bits_per_byte"] for directory in directories]
        print_row([label, f"{median(scores):.3f}"])


def measure_second_half_bits(directory: Path, sentences: list[str]) -> float:
    """Return the mean bits of each sentence's second half. As many tokens are skipped as the first half has alone."""
    model, tokenizer = slmzoo.load(directory)
    first_halves = encode_texts(tokenizer, [sentence[: len(sentence) // 2] for sentence in sentences])
    sequences = [sequence for group in tokenize_documents(tokenizer, sentences, False) for sequence in group]
    masked_sequences = []
    for sequence, first_half in zip(sequences, first_halves, strict=True):
        labels = sequence.labels.copy()
        labels[: 1 + len(first_half)] = IGNORE_INDEX
        masked_sequences.append(sequence._replace(labels=labels))
    return score_sequences(model, [masked_sequences]).score.nats / math.log(2) / len(sentences)


def compare_with_goldfish() -> None:
    print_header(["Text", "Minutes", "Bits", "Goldfish", "Its training text"])
    for text, (code, published, size) in GOLDFISH.items():
        run(text, "--minutes", GOLDFISH_MINUTES)
        directory = get_run_directory(text, "sprint", "--minutes", GOLDFISH_MINUTES)
        score = measure_second_half_bits(directory, read_texts(DATA / f"flores_dev_{code}.jsonl.gz"))
        print_row([text, GOLDFISH_MINUTES, f"{score:.1f}", published, size])


if __name__ == "__main__":
    require_data()
    tables = {"shakespeare": compare_with_nanogpt, "goldfish": compare_with_goldfish}
    for name in sys.argv[1:] or tables:
        tables[name]()
