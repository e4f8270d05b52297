"""The command line's defaults against a counted 5-gram, with and without a cache of the document.

OMP_NUM_THREADS=1 python benchmarks/quality.py [defaults] [small] [distillation] [copy_head]
About 50 minutes for each of $SEEDS, and 35 more for distillation.
"""

import sys
from pathlib import Path
from statistics import median
from typing import Any

import slmzoo
from common import print_header, print_row, require_data
from end_to_end import SEEDS, SMALL_TEXT_SOURCES, TEST_CHARS, bits, get_run_directory, read_texts, run
from ngram_cache import measure_cached_ngram_bits
from slmzoo.evaluation.repetition import compute_repetition_metrics
from slmzoo.preprocessing.batching import take_characters
from slmzoo.preprocessing.text_mode import PROSE
from slmzoo.preprocessing.token_cache import find_corpus

# Nothing was tuned on the Python text.
DEFAULT_RUNS = (("English", 5), ("Hindi", 5), ("Nepali", 5), ("Python", 2))
COPY_HEAD_MINUTES = 2
REPETITION_SAMPLES = 32
# The options of ten-minute runs. No run reaches 1,000 epochs.
DISTILLATION_ARMS = {
    "First round only": ("--set", "max_teachers=0"),
    "More epochs": ("--set", "max_epochs=1000"),
    "Distilled": (),
}


def compare_defaults() -> None:
    print_header(["Text", "Minutes", "Hidden size", "Vocabulary", "Epochs", "Bits per byte", "5-gram", "With a cache"])
    for text, minutes in DEFAULT_RUNS:
        records = [run(text, "--minutes", minutes, seed=seed) for seed in SEEDS]
        config = records[0].settings.config
        corpus = find_corpus(records[0].data.fingerprint)
        held_out = (take_characters(corpus.texts(split), TEST_CHARS) for split in ("validation", "test"))
        score = median(map(bits, records))
        peers = (records[0].scores["test"].baseline.bits_per_byte, measure_cached_ngram_bits(corpus, *held_out))
        epochs = median(record.training.epochs for record in records)
        shape = (config["hidden_size"], f"{config['vocab_size']:,}", f"{epochs:.2f}")
        print_row([text, minutes, *shape, f"{score:.4f}", *(f"{peer:.4f} ({score / peer - 1:+.1%})" for peer in peers)])


def read_unseen_documents(language: str) -> list[str]:
    """Return other documents of a small text's source, because a run's own test text is only 5 KB."""
    return read_texts(SMALL_TEXT_SOURCES[language])[-100:]


def compare_on_small_text() -> None:
    text = "Hindi, 100 KB"
    unseen = read_unseen_documents("Hindi")
    print_header(["Minutes", "Used", "Bits per byte", "5-gram", "With a cache"])
    for minutes in (2, 10):
        records = [run(text, "--minutes", minutes, seed=seed) for seed in SEEDS]
        directories = [get_run_directory(text, "sprint", "--minutes", minutes, seed=seed) for seed in SEEDS]
        results = [slmzoo.eval(directory, slmzoo.Texts(unseen)) for directory in directories]
        corpus = find_corpus(records[0].data.fingerprint)
        score = median(result["bits_per_byte"] for result in results)
        cached = measure_cached_ngram_bits(corpus, corpus.texts("validation"), unseen)
        peers = (f"{peer:.4f} ({score / peer - 1:+.1%})" for peer in (results[0]["baseline"]["bits_per_byte"], cached))
        print_row([minutes, f"{records[0].training.seconds / 60:.1f}", f"{score:.4f}", *peers])


def compare_distillation() -> None:
    print_header(["Text", *DISTILLATION_ARMS])
    for language in SMALL_TEXT_SOURCES:
        text = f"{language}, 100 KB"
        unseen = read_unseen_documents(language)
        cells = []
        for options in DISTILLATION_ARMS.values():
            record = run(text, "--minutes", 10, *options)
            directory = get_run_directory(text, "sprint", "--minutes", 10, *options)
            score = slmzoo.eval(directory, slmzoo.Texts(unseen))["bits_per_byte"]
            cells.append(f"{score:.4f} ({record.training.epochs:.0f} epochs)")
        print_row([text, *cells])


def measure_repetition(directory: Path, **sampling: Any) -> str:
    """Return the repetition-4, in words, of samples at the model's default settings or at `sampling`."""
    samples = slmzoo.generate(directory, "भारत", n=REPETITION_SAMPLES, seed=0, **sampling)
    return f"{compute_repetition_metrics([sample.split() for sample in samples])['repetition_4']:.1%}"


def compare_copy_head() -> None:
    print_header(["Preset", "Without", "With a copy head", "Change", "Repetition-4 without", "With", "With, sharpened"])
    for preset in ("mor", "gdr-d", "sprint"):
        scores = []
        repetitions = []
        for value in ("false", "true"):
            options = ("--minutes", COPY_HEAD_MINUTES, "--set", f"copy_head={value}")
            scores.append(median(bits(run("Hindi", *options, preset=preset, seed=seed)) for seed in SEEDS))
            directory = get_run_directory("Hindi", preset, *options)
            repetitions.append(measure_repetition(directory))
            if value == "true":
                repetitions.append(measure_repetition(directory, temperature=PROSE.temperature, top_k=PROSE.top_k))
        plain, copying = scores
        print_row([f"`{preset}`", f"{plain:.4f}", f"{copying:.4f}", f"{copying / plain - 1:+.1%}", *repetitions])


if __name__ == "__main__":
    require_data()
    tables = {
        "defaults": compare_defaults,
        "small": compare_on_small_text,
        "distillation": compare_distillation,
        "copy_head": compare_copy_head,
    }
    for name in sys.argv[1:] or tables:
        tables[name]()
