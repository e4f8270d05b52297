"""Reading and splitting a classifier's examples."""

import json
from collections import Counter

import pytest
import slmzoo
from classifier_helpers import make_examples, write_examples
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.preprocessing.labeled_examples import Example, get_text_key, list_labels, read_examples, split_by_class
from slmzoo.preprocessing.sources import to_sources

EXPECTED = [Example("The first, text", "1"), Example("दूसरा पाठ", "2")]
FILES = {
    "plain.csv": 'text,label\n"The first, text",1\nदूसरा पाठ,2\n',
    "excel.csv": "\ufeffMy data;;\r\nID;Text;CATEGORY\r\n7;The first, text;1\r\n;;\r\n8;दूसरा पाठ; 2\r\n",
    "other names.tsv": "sentence\tsentiment\nThe first, text\t1\nदूसरा पाठ\t2\n",
    "named.tsv,column=a,label=b": "a\tb\tlabel\nThe first, text\t1\tx\nदूसरा पाठ\t2\ty\n",
    "numbered.tsv,column=2,label=1": "1\tThe first, text\n2\tदूसरा पाठ\n",
    "records.jsonl": '{"text": "The first, text", "label": 1.0}\n\n{"text": "दूसरा पाठ", "label": 2}\n',
    "nested.json,label=meta.kind": json.dumps([{"text": text, "meta": {"kind": label}} for text, label in EXPECTED]),
}


def read_file(directory, argument, content):
    (directory / argument.partition(",")[0]).write_bytes(content.encode())
    return read_examples(to_sources(f"{directory}/{argument}"))


@pytest.mark.parametrize("argument", FILES)
def test_every_form_gives_same_examples(argument, tmp_path):
    assert read_file(tmp_path, argument, FILES[argument]) == EXPECTED


def test_parquet_and_datasets_keep_labels_and_class_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_list([example._asdict() for example in EXPECTED])
    table.to_parquet(tmp_path / "a.parquet")
    assert read_examples(to_sources(tmp_path / "a.parquet")) == EXPECTED
    assert read_examples(to_sources(table.class_encode_column("label"))) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label,category\nSome text,a,b\n", "no obvious label column.*label=NAME"),
        ("a.csv", "text,kind\nSome text,a\n", "no obvious label column"),
        ("a.csv,label=x", "text,label\nSome text,a\n", "no column 'x'"),
        ("a.csv", "title,body,label\nSome title,Some text,a\n", "no obvious text column"),
        ("a.csv", "text,label\nSome text,a\nMore text,\n", "line 3: 'label' must be one label"),
        ("a.csv", "text,label\nSome text,a\n ,b\n", "line 3: 'text' must be text"),
        ("a.jsonl", '{"text": "Some text", "labels": ["a", "b"]}', "must be one label"),
        ("a.txt", "This is a sentence of prose, with no label.", "is plain text"),
    ],
)
def test_ambiguous_or_incomplete_data_is_rejected(name, content, message, tmp_path):
    with pytest.raises(slmzoo.UsageError, match=message):
        read_file(tmp_path, name, content)


def test_labels_sort_numerically_and_reject_variants_of_one_label():
    assert list_labels([Example("a", label) for label in ("10", "9", "2")]) == ["2", "9", "10"]
    cases = [((label, "spam"), "one way") for label in ("Spam", "spam.", "ｓｐａｍ")] + [(("spam",), "from 2")]
    for labels, message in cases:
        with pytest.raises(slmzoo.UsageError, match=message):
            list_labels([Example("a", label) for label in labels])


@given(st.lists(st.builds(Example, st.text("aAb. ", min_size=1, max_size=4), st.sampled_from("xyz")), min_size=1))
def test_splits_lose_nothing_and_keep_copies_together(examples):
    splits = split_by_class(examples, 0.2)
    assert sorted(example for split in splits.values() for example in split) == sorted(examples)
    keys = [{get_text_key(example.text) for example in split} for split in splits.values()]
    assert sum(map(len, keys)) == len(set().union(*keys))
    assert {example.label for example in splits["train"]} == {example.label for example in examples}
    assert split_by_class(examples[::-1], 0.2) == splits


def test_each_class_is_held_out_in_proportion():
    examples = [Example(f"text {index}", "rare" if index < 20 else "common") for index in range(200)]
    assert Counter(example.label for example in split_by_class(examples, 0.1)["test"]) == {"rare": 2, "common": 18}


def test_label_option_is_rejected_for_language_model(tmp_path):
    path = write_examples(tmp_path / "a.csv", make_examples())
    with pytest.raises(slmzoo.UsageError, match="`task` classify"):
        slmzoo.data(f"{path},label=label")
