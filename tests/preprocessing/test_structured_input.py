"""Tables are read exactly, and files that are not prose are rejected."""

import csv
import io
import json
from pydoc_data.topics import topics

import pytest
import slmzoo
from hypothesis import given, settings
from hypothesis import strategies as st
from reading_helpers import read_documents, write_file
from slmzoo import UsageError
from slmzoo.preprocessing.reader import DatasetReader
from synthetic_text import make_sentences
from testing_utils import DOCUMENTS, WORDS, read_texts

SENTENCES = list(make_sentences(30))
CELL_PIECES = ["a", "कि", " ", "  ", "\t", ",", ";", "|", '"', "'", "\\", "\n", "\r", "1", "text"]
cells = st.lists(st.sampled_from(CELL_PIECES), max_size=6).map("".join)


@settings(max_examples=400)
@given(
    rows=st.lists(st.tuples(cells, cells, cells), min_size=1, max_size=6),
    dialect=st.sampled_from(sorted(csv.list_dialects())),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
    header=st.sampled_from([("text",), ("id", "text"), ("text", "note"), ("id", "text", "note")]),
)
def test_csv_writer_output_round_trips(tmp_path_factory, rows, dialect, quoting, header):
    rows = [row[: len(header)] for row in rows if row[: len(header)] != header]
    buffer = io.StringIO(newline="")
    csv.writer(buffer, dialect, quoting=quoting).writerows([header, *rows, ["last"] * len(header)])
    path = write_file(
        tmp_path_factory.getbasetemp() / ("table.tsv" if dialect == "excel-tab" else "table.csv"), buffer.getvalue()
    )
    expected = [row[header.index("text")] for row in rows if row[header.index("text")].strip()] + ["last"]
    # A CRLF in a cell cannot be told from a line break that an editor converted with the rest of the file.
    assert [text.replace("\r\n", "\n") for text in read_documents(path)] == [
        text.replace("\r\n", "\n") for text in expected
    ]


def test_csv_keeps_line_endings_that_differ_from_row_terminator(tmp_path):
    assert read_documents(write_file(tmp_path / "a.csv", 'id,text\n1,"a\r\nb"\n2,    return x\n')) == [
        "a\r\nb",
        "    return x",
    ]


def test_csv_strips_padding_after_every_separator(tmp_path):
    assert read_documents(write_file(tmp_path / "a.csv", "id, text\n1, first\n2, second\n")) == ["first", "second"]
    assert read_documents(write_file(tmp_path / "b.csv", 'id, text\n1,"a, b"\n2, second\n')) == ["a, b", "second"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text,label\n1,first part\nof a line,pos\n2,second,neg\n", "line 2: 2 fields where there should be 3"),
        ("id,text,note\n1,Hello, world,\n2,second,\n", "line 2: 4 fields"),
        ("problem,result\nAdd 20 and 22,42\nAdd 1 and 2,3\n", "no obvious text column"),
    ],
)
def test_csv_rejects_rows_that_would_be_read_in_part(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_documents(write_file(tmp_path / "a.csv", content))


def test_numeric_answers_are_kept(tmp_path):
    assert read_documents(write_file(tmp_path / "a.csv", "question,answer\nWhat is 20+22?,42\n")) == [
        "What is 20+22?\n\n42"
    ]
    assert read_documents(write_file(tmp_path / "a.jsonl", '{"question": "What is 1-1?", "answer": 0}')) == [
        "What is 1-1?\n\n0"
    ]


def test_long_numeric_cell_is_read(tmp_path):
    cell = "1 " * 500_000 + "units"
    assert read_documents(write_file(tmp_path / "a.csv", f"id,body\n1,{cell}\n2,words\n")) == [cell, "words"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
@pytest.mark.parametrize("template", ["%s", '{"instruction": "a", "output": %s}', '{"text": "a", "meta": %s}'])
def test_deeply_nested_json_raises_no_recursion_error(name, template, tmp_path):
    path = write_file(tmp_path / name, template % ('{"a":' * 5000 + '"word"' + "}" * 5000))
    try:
        assert read_documents(path)
    except UsageError as error:
        assert name in str(error)


STRUCTURED_LINES = {
    "a.srt": "{index}\n00:00:{index:02},000 --> 00:00:{index:02},900\n{text}\n",
    "a.vtt": "00:{index:02}.000 --> 00:{index:02}.900\n{text}\n",
    "a.ass": "Dialogue: 0,0:00:{index:02}.00,0:00:{index:02}.50,Default,,0,0,0,,{text}",
    "a.lrc": "[00:{index:02}.00]{text}",
    "chat.txt": "12/03/2024, 10:{index:02} - Asha: {text}",
    "parallel.txt": "{text}\t{text}\tCredit: example.org #{index}",
    "pairs.txt": "{text}\t{text}",
    "aligned.txt": "{text} ||| {text}",
    "pipes.txt": "{text} | {text}",
    "labels.txt": "positive,{text}",
    "fasttext.txt": "__label__good {text}",
    "numbered.txt": "{index}. {text}",
    "transcripts.txt": "utt_{index:04} {text}",
    "counts.txt": "{word} {index}",
    "a.conll": "{word} NN B-NP O",
    "tagged.txt": "The/DT {word}/NN ran/VBD ./.",
    "markup.txt": "<p>{text}</p>",
    "segments.md": '<seg id="{index}">{text}',
    "a.tex": "\\section{{{word}}}\n{text}",
    "wiki.txt": "{text} [[{word}]]",
    "a.po": 'msgid "{text}"\nmsgstr "{text}"',
    "a.yaml": "- title: {word}\n  body: {text}",
    "a.py": "def {word}(x):\n    return x + {index}",
    "table.md": "| {word} | {text} |",
    "numbers.txt": "{index}.5 {index}.25 -{index}.75",
}


@pytest.mark.parametrize("name", STRUCTURED_LINES)
def test_structured_text_is_rejected_until_format_is_given(name, tmp_path):
    lines = [
        STRUCTURED_LINES[name].format(index=index, text=text, word=WORDS[index]) for index, text in enumerate(SENTENCES)
    ]
    path = write_file(tmp_path / name, "\n".join(lines))
    with pytest.raises(UsageError, match="format=text"):
        read_documents(path)
    assert "".join("".join(read_documents(f"{path},format=text")).split()) == "".join("".join(lines).split())


def test_structured_file_in_large_directory_is_rejected(tmp_path):
    for index, text in enumerate(SENTENCES):
        write_file(tmp_path / f"{index:02}.txt", text)
    write_file(tmp_path / "last.txt", "1\n00:00:01,000 --> 00:00:02,000\nHello\n")
    with pytest.raises(UsageError, match="last.txt looks like subtitles"):
        read_documents(tmp_path)


@pytest.mark.parametrize(
    "lines",
    [
        DOCUMENTS[:40],
        [topics["class"]],
        [f"\t{text}" for text in SENTENCES],
        [f"{text[:-1]}, and so on; really." for text in SENTENCES],
        [f"वह {word} गया |" for word in WORDS[:30]],
        [f"{('Asha', 'Ben')[index % 2]}: {text}" for index, text in enumerate(SENTENCES)],
        [f"{text} <unk> </s>" for text in SENTENCES],
        [
            f"# {word}\n\n{text} See [this](https://example.org).\n\n- {text}"
            for word, text in zip(WORDS, SENTENCES, strict=False)
        ],
        [f"{word.upper()} SMITH" for word in WORDS[:30]],
    ],
    ids=["manual", "code samples", "indented", "punctuated", "dandas", "dialogue", "unk", "markdown", "names"],
)
def test_prose_is_accepted(lines, tmp_path):
    assert read_documents(write_file(tmp_path / "a.txt", "\n".join(lines)))


@pytest.mark.parametrize("name", ["flores_dev_hi", "flores_dev_en", "ne_mixed", "en_wikipedia"])
def test_real_text_is_accepted(name, shared, tmp_path):
    texts = read_texts(shared / f"data/{name}.jsonl.gz", 600)
    for start in range(0, len(texts), 100):
        assert read_documents(write_file(tmp_path / "a.txt", "\n".join(texts[start : start + 100])))


def test_list_items_may_hold_symbols(tmp_path):
    items = [f"C1=CC(=O)[N+]{index}(C)C\\C=C/[O-]" for index in range(30)]
    with DatasetReader([slmzoo.Source(write_file(tmp_path / "a.txt", "\n".join(items)))], is_list=True) as reader:
        assert list(reader.documents()) == items


def test_ignore_option_drops_record_fields(tmp_path):
    path = write_file(tmp_path / "a.jsonl", json.dumps({"Title": "Heading", "body": "Words"}))
    assert read_documents(f"{path},ignore=title") == ["Words"]
