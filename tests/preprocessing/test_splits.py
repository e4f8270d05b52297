"""A held-out score is a score on unseen text."""

import json
import random
import re
import textwrap
import unicodedata

import numpy as np
import pytest
import slmzoo
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.preprocessing.config import DataConfig
from slmzoo.preprocessing.contamination import SKETCH_FILE, ContaminationEstimator
from slmzoo.preprocessing.dataset_builder import TextDatasetBuilder
from slmzoo.preprocessing.hash_set import SampledHashSet
from slmzoo.preprocessing.reader import DatasetReader
from slmzoo.preprocessing.shingles import compute_shingles
from slmzoo.preprocessing.splits import draw_sample, get_document_key, split_by_count
from slmzoo.records.run_record import read_record
from synthetic_text import make_sentences

NAVIGATION = "Home | World | Politics | Business | Sport | Culture | About us | Contact | Privacy policy"


def make_articles(count, seed=0, length=6):
    lines = make_sentences(count * length, seed)
    return ["\n".join(lines[start : start + length]).replace("e", "é") for start in range(0, len(lines), length)]


def unspaced(count):
    probability = random.Random(0)
    return ["".join(chr(0x4E00 + probability.randrange(3000)) for _ in range(300)) for _ in range(count)]


def select(texts, is_list=False, **settings):
    with DatasetReader([slmzoo.Texts(texts)], is_list) as reader:
        builder = TextDatasetBuilder(reader, DataConfig(**settings), is_list, 2)
        return builder, [text for group in builder.training() for text in group]


def extract_letters(text):
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFC", text).casefold())


def find_shared_passages(first, second, length=100):
    existing = "\0".join(map(extract_letters, second))
    pieces = (
        text[start : start + length]
        for text in map(extract_letters, first)
        for start in range(0, len(text) - length, 10)
    )
    return [piece for piece in pieces if piece in existing]


DISGUISES = {
    "wrapped": lambda text: textwrap.fill(text, 40),
    "decomposed": lambda text: unicodedata.normalize("NFD", text),
    "upper case": str.upper,
    "with a header": lambda text: f"Reprinted by kind permission, number {len(text)}\n{text}",
    "cut short": lambda text: text[: len(text) * 2 // 3],
}


@pytest.mark.parametrize("originals", [make_articles(150), unspaced(150)], ids=["spaces", "no spaces"])
@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("drop_copies", [True, False])
def test_near_duplicate_never_spans_splits(originals, disguise, drop_copies):
    builder, training = select([*originals, *map(DISGUISES[disguise], originals)], drop_copies=drop_copies)
    splits = builder.splits
    assert len(splits.test) >= 5 and not find_shared_passages(splits.test + splits.validation, training + splits.sample)
    assert not find_shared_passages(splits.test, splits.validation)
    assert 120 < len(training) / (1 if drop_copies else 2) < 140


def test_decontamination_removes_only_eval_passages():
    originals = make_articles(200)
    builder, training = select([*originals, "\n".join(originals[:100])], drop_copies=False)
    assert not find_shared_passages(builder.splits.test + builder.splits.validation, training)
    assert sum(map(len, training)) > 0.75 * 1.5 * sum(map(len, originals))


def test_reprinted_text_is_duplicate_not_boilerplate():
    originals = make_articles(100)
    builder, training = select([f"Edition {number}\n{text}" for text in originals for number in range(8)])
    assert len(training) < 95 and min(map(len, builder.splits.test)) > 300


def test_boilerplate_is_not_scored_or_deduplicated():
    pages = [
        f"{NAVIGATION}\n{NAVIGATION[::-1] * 4}\n{text}\nShare this article" for text in make_articles(200, length=2)
    ]
    builder, training = select(pages)
    held_out = builder.splits.test + builder.splits.validation
    assert len(training) + len(held_out) == 200 and NAVIGATION in builder.survey.repeated_lines
    assert {text.strip() for text in held_out} <= set(make_articles(200, length=2))


@given(st.lists(st.sampled_from([1, 2, 5, 40, 300]), min_size=1, max_size=25), st.sampled_from([0.02, 0.05, 0.2]))
def test_each_split_gets_its_share_of_bytes_whatever_documents_lengths(lengths, fraction):
    texts = [" ".join(make_sentences(length, seed)) for seed, length in enumerate([200, *lengths])]
    builder, training = select(texts, held_out=fraction)
    total = sum(map(len, texts))
    for split in (builder.splits.test, builder.splits.validation):
        assert 0.5 <= sum(map(len, split)) / total / fraction <= 2
    assert len("".join(training + builder.splits.test + builder.splits.validation)) > 0.98 * total


def test_only_fast_recipe_drops_duplicates_and_lists_keep_them():
    texts = slmzoo.Texts(make_sentences(100) * 3)
    fast, published, items = (
        slmzoo.data(texts, **options) for options in ({}, {"recipe": "published"}, {"preset": "names-mlp"})
    )
    assert fast.exact_copies.documents == 200 and published.training.documents == 3 * fast.training.documents
    assert items.training.documents == 240 and fast.scripts == {"Latin": 1.0}


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=30, max_size=200))
def test_duplicate_items_never_span_splits(texts):
    texts = [*texts, "x", "y", "z"]
    splits = split_by_count(draw_sample(texts, True, None), 0.1)
    training = {
        text for index, text in enumerate(texts) if get_document_key(index, text, True) not in splits.held_out_keys
    }
    assert splits.validation and splits.test and training
    assert sorted([*training, *splits.validation, *splits.test]) == sorted(set(texts))
    assert split_by_count(draw_sample(reversed(texts), True, None), 0.1).test == splits.test


def test_sample_is_bounded_and_drawn_from_whole_corpus(monkeypatch):
    monkeypatch.setattr("slmzoo.preprocessing.splits.SAMPLE_BYTES", 60_000)
    monkeypatch.setattr("slmzoo.preprocessing.splits.HELD_OUT_BYTES", 20_000)
    splits = split_by_count(draw_sample(map(str, range(50_000)), True, None), 0.05)
    assert len(splits.sample) < 450 and 100 < len(splits.test) < 130
    assert 0.4 < sum(int(text) > 25_000 for text in splits.sample) / len(splits.sample) < 0.6


@given(st.lists(st.text(max_size=150), max_size=6))
def test_texts_shingles_depend_on_no_other_text_nor_on_its_form(texts):
    together = compute_shingles(texts)
    for index, text in enumerate(texts):
        alone = compute_shingles([unicodedata.normalize("NFD", text)])
        assert together.hashes[together.owners == index].tolist() == alone.hashes.tolist()


@given(st.lists(st.lists(st.integers(0, 30), max_size=20), max_size=8), st.sampled_from([4, 99]))
def test_sampled_set_tells_every_repeat_that_it_tracks(groups, capacity):
    matches = SampledHashSet(capacity)
    seen_keys = set()
    for group in groups:
        hashes = np.array([(number * 0x9E3779B97F4A7C15) % 2**64 for number in group], np.uint64)
        tracked = matches.tracks(hashes)
        for number, is_tracked, is_repeat in zip(group, tracked, matches.add(hashes), strict=True):
            assert is_repeat == (is_tracked and number in seen_keys)
            seen_keys.add(number)
        assert len(matches.hashes()) <= capacity


def get_indexed_names(directory):
    return {result.dataset_name for result in ModelCard.load(directory / "README.md").data.eval_results or []}


def test_score_on_seen_text_is_marked_and_stays_out_of_index(train, tmp_path, capsys):
    texts = make_articles(60)
    assert train("gdr-a", tmp_path / "base", slmzoo.Texts(texts)).scores["test"].seen_share == 0
    assert "unbiased" in (tmp_path / "base/README.md").read_text()
    seen = slmzoo.eval(tmp_path / "base", slmzoo.Texts(map(str.upper, texts), name="seen"), save=True)
    unseen = slmzoo.eval(tmp_path / "base", slmzoo.Texts(make_articles(9, seed=1), name="unseen"), save=True)
    assert seen["seen"] and 0.8 < seen["seen_share"] < 0.95 and not unseen["seen"]
    assert "unseen" in get_indexed_names(tmp_path / "base") and "seen" not in get_indexed_names(tmp_path / "base")

    settings = {"samples": 0, "batch_size": 2}
    tuned = slmzoo.finetune(
        tmp_path / "base", slmzoo.Texts(["\n".join(texts).upper()]), out=tmp_path / "tuned", max_steps=1, set=settings
    )
    card = (tmp_path / "tuned/README.md").read_text()
    assert tuned.scores["test"].seen and "seen in training" in card and "unbiased" not in card
    assert "Held-out test text" not in get_indexed_names(tmp_path / "tuned")
    assert slmzoo.eval(tmp_path / "tuned", slmzoo.Texts(texts[40:]))["seen"]

    (tmp_path / "base" / SKETCH_FILE).unlink()
    blind = slmzoo.finetune(
        tmp_path / "base", slmzoo.Texts(make_articles(30, seed=2)), out=tmp_path / "blind", max_steps=1, set=settings
    )
    assert blind.scores["test"].seen_share is None and "unbiased" not in (tmp_path / "blind/README.md").read_text()


def test_held_out_pieces_too_short_to_recognise_are_judged_by_their_source(train, tmp_path):
    existing = make_sentences(1500, words=7)
    new = make_sentences(200, seed=1, words=7)
    paragraphs = [" ".join(existing[start : start + 15]) for start in range(0, 1500, 15)]
    train("gdr-a", tmp_path / "base", slmzoo.Texts(paragraphs))
    for name, lines in (("known", existing[:200]), ("new", new)):
        tuned = slmzoo.finetune(
            tmp_path / "base", slmzoo.Texts(lines), out=tmp_path / name, max_steps=1, set={"samples": 0}
        )
        assert {score.seen for score in [*tuned.scores.values(), *tuned.base_scores.values()]} == {name == "known"}


def test_compare_uses_common_test_text_from_cache(get_trained_directory, train, word_list_path, tmp_path):
    results = slmzoo.compare([get_trained_directory("mor"), get_trained_directory("hindi-gpt")])
    assert len({result["bytes"] for result in results}) == 1 and not any(result["seen"] for result in results)
    assert results[0]["bytes"] == read_record(get_trained_directory("mor")).data.test_bytes and json.dumps(results)
    train("gdr-a", tmp_path, word_list_path)
    with pytest.raises(slmzoo.UsageError, match="no text in common"):
        slmzoo.compare([get_trained_directory("mor"), tmp_path])


def test_wrapped_prose_is_not_cut_into_lines(tmp_path):
    for width in (60, 72):
        (tmp_path / f"{width}.txt").write_text(textwrap.fill(" ".join(make_sentences(600)), width))
    with DatasetReader([slmzoo.Source(tmp_path)]) as reader:
        builder = TextDatasetBuilder(reader, DataConfig(), False, 2)
        training = [text for group in builder.training() for text in group]
    assert builder.survey.read.documents == 2 and not find_shared_passages(builder.splits.test, training)


def test_short_lines_and_paragraphs_that_they_make_are_same_text():
    lines = make_sentences(1500, words=7)
    paragraphs = [" ".join(lines[start : start + 15]) for start in range(0, 1500, 15)]
    builder, training = select(lines + paragraphs, drop_copies=False)
    assert not find_shared_passages(builder.splits.test, ["".join(training)])
    for trained_on, scored in ((lines, paragraphs), (paragraphs, lines)):
        seen = ContaminationEstimator(select(trained_on, held_out=0)[0].sketch())
        seen.add(scored)
        assert seen.share > 0.9


def test_shared_system_prompt_does_not_make_duplicates():
    system = " ".join(make_sentences(11, seed=5))
    builder, training = select([f"{system}\n\n{question}\n\nYes" for question in make_sentences(500, words=8)])
    assert len(training) > 440 and builder.survey.near_copies.documents < 5
