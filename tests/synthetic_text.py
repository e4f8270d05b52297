"""Seeded text that is the same under every Python. Stored fixtures were trained on it, so it must not change."""

import random

WORDS = [
    start + vowel + end
    for start in ("b", "k", "m", "t", "s", "r", "l", "d", "f", "n")
    for vowel in "aeiou"
    for end in ("n", "lk", "st", "mp", "rd", "sh")
]


def make_sentences(count, seed=0, words=12):
    probability = random.Random(seed)
    return [
        " ".join(WORDS[int(probability.random() ** 2 * len(WORDS))] for _ in range(words)).capitalize() + "."
        for _ in range(count)
    ]


def write_library(directory):
    """Return a directory with a README and a repeated line, which the formats read differently."""
    directory.mkdir()
    lines = make_sentences(300)
    (directory / "README.md").write_text("# About\n\nSentences of made-up words.\n")
    (directory / "lines.txt").write_text("\n".join(lines + lines[:20]) + "\n")
    (directory / "extra").write_text("\n".join(make_sentences(20, seed=1)) + "\n")
    return directory
