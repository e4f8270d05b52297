import json
import re
import shutil
from dataclasses import replace

import pytest
import slmzoo
from huggingface_hub import ModelCard
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from slmzoo import UsageError
from slmzoo.cards.markdown import escape_markdown, format_table
from slmzoo.cards.metadata import check_metadata
from slmzoo.cards.three_way_merge import ParsedCard, ThreeWayMerger
from slmzoo.records.run_record import read_record

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = (
    "```\n---\nlicense: x\n---\n# Notes\n<script>alert(1)</script> {{ 7*7 }} {% x %} | [a](b) *c*\n## Results\n````"
)


@pytest.fixture
def model_directory(get_trained_directory, tmp_path):
    return shutil.copytree(get_trained_directory("mor"), tmp_path / "model")


def test_card_reports_only_measured_values(get_trained_directory):
    record = read_record(get_trained_directory("mor"))
    card = ModelCard.load(get_trained_directory("mor") / "README.md")
    metadata = card.data.to_dict()
    check_metadata(metadata)
    assert not {"license", "language", "datasets", "base_model"} & metadata.keys()
    assert (metadata["library_name"], metadata["pipeline_tag"]) == ("transformers", "text-generation")
    assert round(record.scores["test"]["bits_per_byte"], 4) in [
        result.metric_value for result in card.data.eval_results
    ]
    for expected in (f"{record.parameters:,}", "Mean passes", "Repetition-4", "Peak memory", "loss.png", "Girinath11"):
        assert expected in card.text
    assert "None" not in re.sub(r"(?ms)^```.*?^```", "", card.text)
    counted = (get_trained_directory("names-bigram") / "README.md").read_text()
    assert not any(absent in counted for absent in ("loss.png", "Learning rate", "Mean passes", "Peak memory"))


def test_saved_results_and_users_notes_survive(model_directory, text_dataset_path):
    path = model_directory / "README.md"
    path.write_text(
        path.read_text().replace("## Credit", "## Notes\n\n```sh\n# run\n```\nMine {{ x }}.\n\n## Credit")
        + "\nAnd more.\n"
    )
    result = slmzoo.eval(model_directory, text_dataset_path, limit=3, save=True)
    slmzoo.card(model_directory, license="mit", language="en,hi")
    card = ModelCard.load(path)
    assert "## Notes\n\n```sh\n# run\n```\nMine {{ x }}.\n\n## Credit" in card.text and card.text.endswith(
        "And more.\n"
    )
    assert (
        f"| prose.jsonl, first 3, {result['seen_share']:.0%} seen in training | {result['bits_per_byte']:.4f} |"
        in card.text
    )
    assert (card.data.license, card.data.language) == ("mit", ["en", "hi"])


def test_header_edits_survive_until_option_says_otherwise_and_are_checked(model_directory):
    path = model_directory / "README.md"
    path.write_text(path.read_text().replace("---\n", "---\nlicense: mit\nlanguage: hindi\ndatasets: [a/b]\n", 1))
    with pytest.raises(UsageError, match="such as hi,"):
        slmzoo.publish(model_directory, "owner/model", dry_run=True)
    card = ModelCard.load(slmzoo.card(model_directory, language="hi"))
    assert (card.data.license, card.data.language, card.data.datasets) == ("mit", ["hi"], ["a/b"])
    assert "No license" not in card.text


def test_publish_rejects_weights_digest_mismatch(model_directory):
    model, _ = slmzoo.load(model_directory)
    model.save_pretrained(model_directory, max_shard_size="300KB")
    (model_directory / "model.safetensors").unlink(missing_ok=True)
    assert "## Results" in slmzoo.card(model_directory).read_text()
    model.lm_head.weight.data.normal_()
    model.save_pretrained(model_directory)
    with pytest.raises(UsageError, match="not those that its run.json describes"):
        slmzoo.publish(model_directory, "owner/model", dry_run=True)
    (model_directory / "run.json").unlink()
    card = ModelCard.load(slmzoo.card(model_directory))
    assert "## Results" not in card.text and "no record" in card.text and not card.data.eval_results


def test_samples_can_be_erased(model_directory):
    record = read_record(model_directory)
    record.samples.texts = ["Private words here"]
    record.save(model_directory)
    assert "Private" in slmzoo.card(model_directory).read_text()
    assert (
        "Private"
        not in slmzoo.card(model_directory, no_samples=True).read_text() + (model_directory / "run.json").read_text()
    )


def test_hostile_samples_and_names_come_out_as_text(model_directory):
    record = read_record(model_directory)
    plain = [token.type for token in MARKDOWN.parse(ModelCard.load(model_directory / "README.md").text)]
    record.samples.texts = [HOSTILE] * len(record.samples["texts"])
    record.data.sources[0].name = HOSTILE
    record.scores[HOSTILE] = record.scores.pop("validation")
    record.save(model_directory)
    first = slmzoo.card(model_directory).read_text()
    assert slmzoo.card(model_directory).read_text() == first
    card = ModelCard(first)
    parsed = MARKDOWN.parse(card.text)
    assert [token.type for token in parsed] == plain
    assert HOSTILE + "\n" in [token.content for token in parsed if token.type == "fence"]
    assert "<script>" not in MARKDOWN.render(card.text) and "license" not in card.data.to_dict()
    assert HOSTILE in [result.dataset_name for result in card.data.eval_results]
    for token in parsed:
        if token.info == "python":
            compile(token.content, "snippet", "exec")


@given(st.text(st.characters(exclude_categories=("Cc", "Cf", "Cs")), min_size=1).filter(str.strip))
@example("_a_ **b** ~~c~~ <b> &amp; a|b \\| `x` ![i](u) snake_case")
def test_escaped_text_renders_as_itself(text):
    for markdown in (format_table(["x"], [[text]]), f"Before {escape_markdown(text)}"):
        children = [token for token in MARKDOWN.parse(markdown) if token.type == "inline"][-1].children
        assert {child.type for child in children} == {"text"}
        assert "".join(child.content for child in children).removeprefix("Before ") == " ".join(text.split())


def test_record_from_newer_release_is_rejected(model_directory):
    replace(read_record(model_directory), format_version=99).save(model_directory)
    with pytest.raises(UsageError, match="newer slmzoo"):
        read_record(model_directory)
    (model_directory / "run.json").write_text(json.dumps(["something", "else"]))
    with pytest.raises(UsageError, match="not an slmzoo run record"):
        read_record(model_directory)


def edit(directory, pattern, replacement):
    path = directory / "README.md"
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count
    path.write_text(text)


def test_card_lists_usage_before_tables(get_trained_directory):
    text = (get_trained_directory("mor") / "README.md").read_text()
    assert text.index("```python") < text.index("## Results") and "\n# Mixture of Recursion 222K\n" in text
    assert "(s)" not in text and "Its preset" not in text
    assert re.search(r"generator\('(\w+)', max", text)[1].isalpha()


@pytest.mark.slow
def test_edits_anywhere_survive_every_command_that_writes_card(train, text_dataset_path, word_list_path, tmp_path):
    options = {"out": tmp_path / "run", "set": {"samples": 2}}
    train("gdr-a", **options)
    directory = tmp_path / "run"
    path = tmp_path / "run/README.md"
    edit(directory, r"(?s)## Samples.*?(?=## How it was made)", "**Warning: private.**\n\n")
    edit(directory, r"\| Hardware .*\n", "")
    edit(directory, r"\n# .*", "\n# My title")
    edit(directory, "## Results", "## Scores")
    edit(directory, r"max_new_tokens=40", "max_new_tokens=7")
    edit(directory, r"library_name", "thumbnail: a.png\nlibrary_name")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    for command in (
        lambda: slmzoo.eval(directory, word_list_path, limit=3, save=True),
        lambda: slmzoo.card(directory, license="mit"),
        lambda: train("gdr-a", steps=8, **options),
        lambda: train("gdr-a", steps=12, **options),
    ):
        command()
        text = path.read_text()
        assert all(
            retained in text for retained in ("Warning: private.", "# My title", "## Scores", "=7)", "thumbnail")
        )
        assert not any(gone in text for gone in ("## Samples", "```text", "Hardware", "## Results"))
        assert f"| test | {read_record(directory).scores['test'].bits_per_byte:.4f} |" in text
    assert "| Steps | 12 |" in text and "words.txt" not in text and "license: mit" in text


@pytest.mark.slow
def test_erased_samples_stay_erased_when_run_is_extended(train, tmp_path):
    train("gdr-a", tmp_path, set={"samples": 2})
    slmzoo.card(tmp_path, no_samples=True)
    assert train("gdr-a", tmp_path, steps=8, set={"samples": 2}).samples is None
    assert "## Samples" not in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(("side", "retained"), [("mine", "| Steps | a few |"), ("new", "| Steps | 8 |")])
@pytest.mark.slow
def test_card_merge_conflict_keeps_results_and_can_be_resolved(side, retained, train, tmp_path):
    train("gdr-a", tmp_path)
    edit(tmp_path, r"\| Steps \| 4 \|", "| Steps | a few |")
    before = (tmp_path / "README.md").read_text()
    for command in (lambda: train("gdr-a", tmp_path, steps=8), lambda: slmzoo.publish(tmp_path, "a/b", dry_run=True)):
        with pytest.raises(UsageError, match=r"collides.*a few.*Steps \| 8"):
            command()
    assert (tmp_path / "README.md").read_text() == before and read_record(tmp_path).training.steps == 8
    assert retained in slmzoo.card(tmp_path, prefer=side).read_text() == slmzoo.card(tmp_path).read_text()


ROWS = [f"| row {number} | {number} |" for number in range(6)]
BASE = ["# Title", "", "## Figures", "", *ROWS, "", "## Samples", "", "```text\none\n```", "", "```text\ntwo\n```"]


def make_card(units):
    return ParsedCard.parse("\n".join(units))


@given(
    deleted=st.sets(st.sampled_from([*ROWS, BASE[-1], BASE[-3]])),
    notes=st.dictionaries(st.integers(1, len(BASE)), st.text("xyz", min_size=3, max_size=9)),
    changed=st.sets(st.sampled_from(ROWS)),
)
def test_card_merge_keeps_additions_and_deletions(deleted, notes, changed):
    edited = [
        unit
        for index, old in enumerate(BASE, 1)
        for unit in (old, notes.get(index))
        if unit is not None and unit not in deleted
    ]
    new = [unit.replace(" |", "0 |").replace("0 |", " |", 1) if unit in changed else unit for unit in BASE]
    merge = ThreeWayMerger()
    # A stopped run's card has no samples, and the finished one has them again.
    card, base = merge.cards(make_card(BASE), make_card(edited), make_card(new[:11]))
    card, _ = merge.cards(base, ParsedCard.parse(str(card)), make_card(new))
    text = str(card)
    assert not merge.conflicts and all(note in text for note in notes.values())
    for old, now in zip(BASE, new, strict=True):
        assert (now in text) == (old not in deleted)


@pytest.mark.parametrize("heading", ["### Results", "## Results\n\nMy summary.\n\n## Detailed numbers"])
def test_card_updates_moved_table_and_keeps_header_edits(heading, train, tmp_path):
    first = train("gdr-a", tmp_path)
    edit(tmp_path, "## Results", heading)
    edit(tmp_path, "name: Held-out test text", "name: My test set")
    edit(tmp_path, r"(?s)  - task:.*?(?=  - task:)", "")
    edit(tmp_path, "library_name", "# A comment\nlibrary_name")
    score = train("gdr-a", tmp_path, steps=8).scores["test"].bits_per_byte
    text = (tmp_path / "README.md").read_text()
    assert f"| test | {score:.4f} |" in text and f"{first.scores['test'].bits_per_byte:.4f}" not in text
    results = ModelCard(text).data.eval_results
    assert {result.dataset_name for result in results} == {"My test set"} and "# A comment" in text
    assert results[0].metric_value == round(score, 4)


def test_no_samples_erases_moved_samples(model_directory):
    texts = read_record(model_directory).samples.texts
    edit(model_directory, "## Samples\n\nUnedited", "### Examples\n\nRaw")
    card = slmzoo.card(model_directory, no_samples=True).read_text()
    assert "### Examples" in card and not any(text.strip()[:20] in card for text in texts)


def test_scores_on_two_files_of_one_name_are_both_kept(model_directory, tmp_path):
    for language, text in (("en", "Some words."), ("hi", "Other words here.")):
        (tmp_path / language).mkdir()
        (tmp_path / language / "a.txt").write_text(text)
        slmzoo.eval(model_directory, tmp_path / language / "a.txt", save=True)
    assert len(read_record(model_directory).scores) == 4
