"""Whole runs of the command line, all scored on one test text. They stay in runs/quality, and are not made twice."""

import gzip
import json
import os
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path

from common import DATA, ENGLISH, HINDI
from slmzoo.preprocessing.batching import take_characters
from slmzoo.preprocessing.token_cache import TokenizedCorpus, find_corpus
from slmzoo.records.run_record import RunRecord, read_record

OUTPUT_DIRECTORY = Path("runs/quality").resolve()
NEPALI = [DATA / "ne_mixed.jsonl.gz"]
SMALL_TEXT_SOURCES = {"Hindi": HINDI[1], "Nepali": NEPALI[0]}
TEST_CHARS = 500_000
SEEDS = range(int(os.environ.get("SEEDS", 3)))


def write_texts(name: str, texts: list[str]) -> Path:
    path = OUTPUT_DIRECTORY / f"{name}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return path


def read_texts(path: Path) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return [json.loads(line)["text"] for line in file]


def write_small_text(language: str) -> list[Path]:
    """Return the first 100 KB of the language's source."""
    texts = read_texts(SMALL_TEXT_SOURCES[language])
    chars_per_byte = sum(map(len, texts)) / sum(len(text.encode()) for text in texts)
    return [write_texts(f"{language.lower()}-100kb", take_characters(texts, int(100_000 * chars_per_byte)))]


def split_shakespeare() -> tuple[str, str]:
    """Return nanoGPT's training and validation text."""
    text = gzip.decompress((DATA / "tinyshakespeare.txt.gz").read_bytes()).decode()
    return text[: int(0.9 * len(text))], text[int(0.9 * len(text)) :]


def write_python_source() -> list[Path]:
    """Return the standard library, less its tests."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"test", "tests", "idle_test", "site-packages", "lib2to3"}
    files = [file for file in sorted(root.rglob("*.py")) if left_out.isdisjoint(file.relative_to(root).parts)]
    return [write_texts("python", [file.read_text(encoding="utf-8") for file in files])]


TEXTS = {
    "English": lambda: ENGLISH,
    "Hindi": lambda: HINDI,
    "Nepali": lambda: NEPALI,
    "Hindi, 100 KB": lambda: write_small_text("Hindi"),
    "Nepali, 100 KB": lambda: write_small_text("Nepali"),
    "Shakespeare": lambda: [write_texts("shakespeare", [split_shakespeare()[0]])],
    "Python": write_python_source,
}


def command(*arguments: object) -> str:
    words = [sys.executable, "-m", "slmzoo", *map(str, arguments)]
    return subprocess.check_output(words, cwd=OUTPUT_DIRECTORY, text=True)


def get_run_directory(text: str, preset: str, *options: object, seed: int = 0) -> Path:
    return OUTPUT_DIRECTORY / " ".join(map(str, (text, preset, *options, seed)))


def run(text: str, *options: object, preset: str = "sprint", seed: int = 0) -> RunRecord:
    """Samples are drawn after the budget and change no score, so they are left out."""
    out = get_run_directory(text, preset, *options, seed=seed)
    data = TEXTS[text]()
    if not (out / "run.json").exists() or read_record(out).status != "finished":
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        settings = ("--set", "samples=0", "--set", f"score_chars={TEST_CHARS}")
        command("train", preset, "--data", *data, "--out", out, "--seed", seed, *settings, *options)
    return read_record(out)


def train_small_model(preset: str) -> Path:
    """Return the directory of a one-minute run, which has a trained router and weights that rounding can harm."""
    options = ("--size", "small", "--minutes", 1, "--set", "score_chars=20000")
    run("English", *options, preset=preset)
    return get_run_directory("English", preset, *options)


def bits(record: RunRecord) -> float:
    return record.scores["test"].bits_per_byte


@cache
def reference(text: str) -> RunRecord:
    """One step with a vocabulary of 8,192, for its 5-gram and its splits."""
    return run(text, "--size", "small", "--max-steps", 1)


def get_ngram_bits(text: str) -> float:
    return reference(text).scores["test"].baseline.bits_per_byte


def load_corpus(text: str) -> TokenizedCorpus:
    return find_corpus(reference(text).data.fingerprint)
