"""The 5-gram that every score stands beside, and the intervals."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import slmzoo
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.cli.main import main
from slmzoo.evaluation import kneser_ney
from slmzoo.evaluation.kneser_ney import KneserNeyModel, compute_discounts
from slmzoo.evaluation.statistics import compare_paired_scores, compute_bootstrap_interval
from synthetic_text import make_sentences

DOCUMENTS = st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=12), min_size=1, max_size=12)


def compute_reference_probability(documents, context, token, vocabulary):
    """Chen and Goodman's recursion over dictionaries."""
    rows = [(0, *document, 0) for document in documents]
    raw = [Counter(row[at : at + n] for row in rows for at in range(n == 1, len(row) - n + 1)) for n in range(1, 6)]
    probability = 1 / vocabulary
    for n in range(1, min(5, len(context) + 1) + 1):
        before = defaultdict(set)
        for longer in raw[n] if n < 5 else ():
            before[longer[1:]].add(longer[0])
        counts = {gram: len(before[gram]) or count for gram, count in raw[n - 1].items()}
        taken = dict(zip(counts, compute_discounts(np.array([*counts.values()], int)), strict=True))
        history = context[len(context) - n + 1 :]
        if following := [gram for gram in counts if gram[:-1] == history]:
            total = sum(map(counts.get, following))
            gram = (*history, token)
            probability = (
                counts.get(gram, 0) - taken.get(gram, 0) + sum(map(taken.get, following)) * probability
            ) / total
    return probability


def fit_ngram_model(documents):
    return KneserNeyModel(np.array([token for document in documents for token in (0, *document)]), 5, 0)


@given(DOCUMENTS, DOCUMENTS)
def test_kneser_ney_matches_reference_formula(training, test):
    rows = [(0, *document) for document in test]
    expected = [
        -sum(np.log(compute_reference_probability(training, row[:at], row[at], 5)) for at in range(1, len(row)))
        for row in rows
    ]
    assert fit_ngram_model(training).nats([*map(np.array, rows)]) == pytest.approx(expected, rel=1e-4)


@given(DOCUMENTS, st.lists(st.integers(1, 4), max_size=6))
def test_kneser_ney_probabilities_sum_to_one(training, context):
    model = fit_ngram_model(training)
    before = model.nats([np.array([0, *context])])[0]
    assert np.exp(before - model.nats([np.array([0, *context, token]) for token in range(5)])).sum() == pytest.approx(
        1, 1e-4
    )


def test_kneser_ney_limits_token_count_and_reports_fraction(monkeypatch):
    rows = [np.array([0, *np.random.default_rng(seed).integers(1, 5, 40)]) for seed in range(5)]
    complete = KneserNeyModel(np.concatenate(rows), 5, 0)
    expected = complete.nats(rows)
    monkeypatch.setattr(kneser_ney, "TOKENS_PER_CHUNK", 7)
    monkeypatch.setattr(kneser_ney, "MAX_COUNTED_TOKENS", 41)
    assert (
        complete.nats(rows) == pytest.approx(expected)
        and KneserNeyModel(np.concatenate(rows), 5, 0).counted_share == 0.2
    )


def test_bootstrap_interval_covers_true_mean():
    random = np.random.default_rng(0)
    sizes = np.full(60, 100)
    draws = [random.normal(150, 20, 60) for _ in range(200)]
    assert (
        0.9
        < np.mean([low < 1.5 < high for low, high in (compute_bootstrap_interval(bits, sizes) for bits in draws)])
        < 0.99
    )
    assert compare_paired_scores(draws[0], draws[0] + random.normal(1, 1, 60), sizes) == "better"
    assert compare_paired_scores(draws[0], draws[0][::-1], sizes) == "too close to call"
    assert compute_bootstrap_interval(draws[0][:4], sizes[:4]) is None


def test_baseline_win_is_reported_in_run_card_and_eval(train, tmp_path, capsys):
    data = slmzoo.Texts(make_sentences(300))
    score = train("c4-gpt-mini", tmp_path, data, steps=1).scores["test"]
    assert score.baseline.verdict == "worse" and score.interval[0] < score.bits_per_byte < score.interval[1]
    assert f"| On test | {score.baseline.bits_per_byte:.4f} |" in (tmp_path / "README.md").read_text()
    main(["eval", str(tmp_path), str(tmp_path)])
    printed = capsys.readouterr().out
    assert (
        f"scores {score.baseline.bits_per_byte:.4f}" in printed
        and "LOSES" in printed
        and "too close to call" in printed
    )
