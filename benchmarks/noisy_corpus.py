"""The recorded test score on a corpus made messy, beside the same model's score on clean text that it has not seen.

python benchmarks/noisy_corpus.py    About five minutes.
"""

import gzip
import json
import random
import subprocess
import sys
import tempfile
import textwrap
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from common import DATA, print_header, print_row, require_data

NAVIGATION = "Home | News | World | Politics | Business | Sport | Culture | About us | Contact | Privacy policy"
FOOTER = "Copyright. All rights reserved. No part of this page may be reproduced without the publisher's permission."
DISGUISES = (
    str,
    str.upper,
    lambda text: textwrap.fill(text, 70),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: f"Reprinted from issue {len(text)}\n{text}",
    lambda text: text[: len(text) * 3 // 4],
)


def make_pages(name: str) -> list[str]:
    """Up to 4 MB, as pages of ten lines, so that the test text and the clean text are fair samples of one kind."""
    with gzip.open(DATA / f"{name}.jsonl.gz", "rt", encoding="utf-8") as file:
        articles = [json.loads(line)["text"].split("\n") for line in file.readlines(4_000_000)]
    return ["\n".join(lines[start : start + 10]) for lines in articles for start in range(0, len(lines), 10)]


def write_noisy_corpus(texts: list[str], probability: random.Random) -> Iterator[str]:
    for text in texts:
        for copy in [text, *(disguise(text) for disguise in probability.sample(DISGUISES, probability.randrange(4)))]:
            yield f"{NAVIGATION}\n{copy}\n{FOOTER}" if probability.random() < 0.5 else copy


def command(*arguments: object) -> bytes:
    return subprocess.check_output([sys.executable, "-m", "slmzoo", *map(str, arguments)])


require_data()
print_header(["Text", "Recorded test score", "Clean unseen text", "Difference"])
for corpus in ("ne_mixed", "en_wikipedia"):
    chance = random.Random(0)
    clean = make_pages(corpus)
    chance.shuffle(clean)
    unseen = clean[: len(clean) // 8]
    dirty = list(write_noisy_corpus(clean[len(clean) // 8 :], chance))
    chance.shuffle(dirty)
    with tempfile.TemporaryDirectory() as scratch:
        data, other, run = (Path(scratch, name) for name in ("messy.json", "unseen.json", "run"))
        data.write_text(json.dumps(dirty))
        other.write_text(json.dumps(unseen))
        command("train", "sprint", "--data", data, "--out", run, "--minutes", 1.5, "--set", "samples=0")
        recorded = json.loads((run / "run.json").read_bytes())["scores"]["test"]["bits_per_byte"]
        true = json.loads(command("eval", run, "--data", other, "--json"))["bits_per_byte"]
    print_row([corpus, f"{recorded:.4f}", f"{true:.4f}", f"{recorded / true - 1:+.1%}"])
