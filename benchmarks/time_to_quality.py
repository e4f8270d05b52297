"""How soon English text takes a model to the 5-gram's score, and to one 3% beyond it.

OMP_NUM_THREADS=1 python benchmarks/time_to_quality.py --full    About half an hour.
"""

import math
import time
from collections.abc import Callable
from itertools import pairwise
from statistics import median

from common import load_or_measure, print_header, print_row, require_data
from end_to_end import bits, get_ngram_bits, load_corpus, run
from slmzoo.evaluation.kneser_ney import KneserNeyModel
from trainer_baseline import measure_stock_bits

TEXT = "English"
MARGINS = (0, 0.03)
STOCK_RATES = (0.002, 0.004, 0.008, 0.016)
# Test bits per byte, by the seconds of a whole run.
Curve = dict[float, float]


def measure_slmzoo(*options: str) -> Callable[[float, int], float]:
    return lambda seconds, seed: bits(run(TEXT, "--minutes", seconds / 60, *options, seed=seed))


def get_curve(score: Callable[[float, int], float], seeds_by_seconds: dict[float, int]) -> Curve:
    return {
        seconds: median(score(seconds, seed) for seed in range(seeds)) for seconds, seeds in seeds_by_seconds.items()
    }


def get_seconds_to_target(target: float, curve: Curve) -> float | None:
    """Between the two runs on either side of it, by the logarithm of time."""
    for (early, worse), (late, better) in pairwise(curve.items()):
        if worse > target >= better:
            return early * math.exp(math.log(late / early) * (worse - target) / (worse - better))
    return None


def measure_stock_curve() -> Curve:
    sweep = {rate: load_or_measure(measure_stock_bits, TEXT, rate, 45) for rate in STOCK_RATES}
    print("Stock Trainer's validation and test bits per byte, by rate:", sweep)
    rate = min(sweep, key=lambda rate: sweep[rate][0])
    return {45: sweep[rate][1], 300: load_or_measure(measure_stock_bits, TEXT, rate, 300)[1]}


def measure_ngram_seconds() -> float:
    corpus = load_corpus(TEXT)
    start_time = time.perf_counter()
    KneserNeyModel(corpus.tokens, len(corpus.load_tokenizer()), corpus.separator)
    return time.perf_counter() - start_time


if __name__ == "__main__":
    require_data()
    curves = {
        "The default": get_curve(measure_slmzoo(), {22.5: 3, 45: 3, 90: 1}),
        "No warm start": get_curve(measure_slmzoo("--set", "warm_start=false"), {45: 1, 90: 1}),
        "Stock Trainer": measure_stock_curve(),
    }
    print_header(["Run", "Bits per byte, by seconds", "To the 5-gram", "To 3% beyond it"])
    print_row(["The 5-gram", f"{get_ngram_bits(TEXT):.4f} at {measure_ngram_seconds():.0f}", "", ""])
    for name, curve in curves.items():
        times = [get_seconds_to_target(get_ngram_bits(TEXT) * (1 - margin), curve) for margin in MARGINS]
        points = ", ".join(f"{score:.4f} at {seconds:g}" for seconds, score in curve.items())
        print_row([name, points, *(f"{seconds:.0f} s" if seconds else "outside these runs" for seconds in times)])
