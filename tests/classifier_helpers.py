"""Labeled examples whose class a keyword gives away."""

import csv
import random

from testing_utils import WORDS

KEYWORDS = {
    "fruit": ["apple", "mango", "pear"],
    "tool": ["hammer", "wrench", "saw"],
    "<b>|bird": ["crow", "owl", "wren"],
}


def make_examples(count=120, seed=0):
    generator = random.Random(seed)
    examples = []
    for index in range(count):
        label = list(KEYWORDS)[index % len(KEYWORDS)]
        words = [*generator.sample(WORDS[:60], 3), *generator.choices(KEYWORDS[label], k=2)]
        examples.append((" ".join(generator.sample(words, len(words))), label))
    return examples


def write_examples(path, examples, header=("text", "label")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *examples])
    return path
