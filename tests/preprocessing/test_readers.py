"""Files as people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import slmzoo
from compression import zstd
from hypothesis import given
from hypothesis import strategies as st
from reading_helpers import read_documents, write_file
from slmzoo import Source, UsageError
from slmzoo.preprocessing.text_reader import split_text

TEXTS = ['One, with "quotes"; and more', "दो पंक्तियाँ\nsecond line", "Café </s> three", "Four"]
LINES = [text.replace("\n", " ") for text in TEXTS]


def format_table(delimiter=",", header=("id", "text"), above="", between=""):
    buffer = io.StringIO(above)
    buffer.seek(len(above))
    for row in [header, *enumerate(TEXTS)]:
        csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerow(row)
        buffer.write(between)
    return buffer.getvalue()


def format_json_lines(key="text", **others):
    return "".join(json.dumps({"id": 1, key: text} | others, ensure_ascii=False) + "\n" for text in TEXTS)


FILES = {
    "plain.jsonl": format_json_lines(title="x"),
    "case.JSONL": format_json_lines("Text", title="x"),
    "only-string.jsonl": format_json_lines("body"),
    "blank-rows.jsonl": format_json_lines().replace("}\n", "}\n\n"),
    "lines.json": format_json_lines(),
    "strings.json": json.dumps(TEXTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "rows": [{"text": text} for text in TEXTS]}, indent=1),
    "plain.csv": format_table(),
    "semicolons.csv": format_table(";"),
    "spaces.csv": format_table().replace("\n0,", "\n0, ").replace("\n3,", "\n3, "),
    "trailing.txt": " \n\n".join(TEXTS),
    "tabs.tsv": format_table("\t"),
    "case.csv": format_table(header=("ID", " TEXT ")),
    "title.csv": format_table(above="My corpus, 2024\n\n"),
    "padded-title.csv": format_table(";", ("id", "body"), above="My corpus;\n;\n"),
    "hint.csv": format_table(";", above="sep=;\n"),
    "blank-rows.csv": format_table(between=",\n\n"),
    "paragraphs.txt": "\n\n".join(TEXTS) + "\n",
    "spaced.txt": "\n" + "\n \n\n".join(TEXTS),
}
ENCODERS = {
    "": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    ".gz": lambda text: gzip.compress(text.encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode()),
    ".zst": lambda text: zstd.compress(text.encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_and_encoding_gives_same_documents(name, tmp_path):
    for saving, encode in ENCODERS.items():
        assert (
            read_documents(write_file(tmp_path / (name + saving * saving.startswith(".")), encode(FILES[name])))
            == TEXTS
        ), saving


def test_cell_that_says_text_is_not_header(tmp_path):
    assert read_documents(write_file(tmp_path / "a.csv", "id,body\n1,hello\n2,text\n3,more\n")) == [
        "hello",
        "text",
        "more",
    ]
    lone = write_file(tmp_path / "b.csv", "word\nhello\ntext\nmore\n")
    with pytest.raises(UsageError, match="If that is a header"):
        read_documents(lone)
    assert read_documents(f"{lone},column=word") == read_documents(f"{lone},column=1")[1:] == ["hello", "text", "more"]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"n": range(5), "body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert read_documents(tmp_path / "a.parquet") == TEXTS


def test_text_file_is_split_by_detected_or_given_unit(tmp_path):
    prose = write_file(tmp_path / "a.txt", FILES["paragraphs.txt"])
    listed = write_file(tmp_path / "b.txt", "\n".join(LINES) + "\n\n\nFive\n\n")
    assert read_documents(listed) == [*LINES, "Five"]
    assert read_documents(f"{prose},unit=line") == "\n".join(TEXTS).split("\n")
    assert (
        read_documents(f"{prose},unit=file")
        == read_documents(write_file(tmp_path / "a.md", FILES["paragraphs.txt"]))
        == [FILES["paragraphs.txt"]]
    )


def test_directories_and_globs_skip_hidden_files_and_models(tmp_path):
    for name in (
        "b.txt",
        "a.txt",
        ".hidden.txt",
        "image.png",
        "sub/c.txt",
        "run/README.md",
        "run/run.json",
        "run/config.json",
    ):
        write_file(tmp_path / name, name)
    assert read_documents(tmp_path) == ["a.txt", "b.txt", "sub/c.txt"]
    assert read_documents(f"{tmp_path}/*.txt") == ["a.txt", "b.txt"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32", "cp1252"])
def test_other_encoding_is_rejected_until_named(encoding, tmp_path):
    path = write_file(tmp_path / "a.txt", "first\ncafé au lait\n".encode(encoding))
    with pytest.raises(UsageError, match=r"line \d.*encoding="):
        read_documents(path)
    assert read_documents(f"{path},encoding={encoding}") == ["first", "café au lait"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"instruction": "a", "output": "b"}\n{"output": "b"}\n', "line 2: .* has only output"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: there is no field 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: expected text"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "line 1: .*surrogate"),
        ("a.jsonl", '{"title": "a", "body": "b"}\n', r"\['title', 'body'\].*column=NAME"),
        ("a.csv", "title,body\na,b\n", r"\['title', 'body'\].*column=NAME"),
        ("a.csv", "id,text\n1,a\n2,b, and more\n", "line 3: 3 fields"),
        ("a.csv", 'id,text\n1,"never closed\n2,b\n', "line 2"),
        ("a.csv", "kind,body\nimage,a cat\ntext,some words\nvideo,a film\n", "header could be"),
        ("a.csv", "1,The cat sat\n2,A dog barked\n3,Rain fell\n", "column's number"),
        ("a.csv", "id,title,body\n" + "1,A title,\n" * 60 + "2,A title,The body\n", "no obvious text column"),
        ("a.jsonl", '{"title": "a"}\n' * 60 + '{"title": "a", "body": "b"}\n', "both 'title' and 'body'"),
        ("a.jsonl", '{"made": "2024-01-01T10:00:00Z"}\n', "no obvious text column"),
        ("a.jsonl", '{"translation": {"en": "a", "ne": "b"}}\n', "translation.ne"),
        ("a.txt", "Mary,F,7065\nAnna,F,2604\nEmma,F,2003\n", "looks like a table"),
        ("a.txt", "1\tThe cat sat\n2\tA dog barked\n3\tRain fell\n", "looks like a table"),
        ("a.jsonl", '{"source": "The cat sat down", "lang": "en"}', "no obvious text column"),
        ("a.json", '{"content": "An article of some length", "authors": [{"name": "Ann"}]}', "no obvious text column"),
        ("a.json", '{"text": "About", "data": [{"text": "One"}, {"text": "Two"}]}', "column=data"),
        ("a.jsonl", '{"system": "Be kind", "messages": [{"role": "user", "said": "Hi"}]}', "no field 'content'"),
        ("a.txt", "label\ttext\ngood\tNice\nbad\tPoor\n", "looks like a table"),
        ("a.7z", b"7z", "Unpack it"),
        ("a.rtf", "{\\rtf1 Hello}", "is RTF"),
        ("saved-as.txt", "{\\rtf1 Hello}", "is RTF"),
        ("a.html", "<p>Hello</p>", "is HTML"),
        ("page", "\n<!DOCTYPE html>\n<p>Hello</p>", "is HTML"),
        ("a.pdf", b"%PDF-1.7\n\xff", "is a PDF"),
        ("a.docx", b"PK\x03\x04", "is an Office document"),
        ("a.xlsx", b"PK\x03\x04", "as CSV"),
        ("a.zip", b"PK\x03\x04 cut short", "cannot be read"),
        ("a.jsonl", "[" * 100_000, "JSON"),
        ("a.jsonl", '{"id": "ab12", "messages": [{"content": "hi"}]}\n', "no obvious text column"),
        ("a.json", '{"title": "a", "body": "b", "tags": ["c"]}', "no obvious text column"),
        ("a.txt", "\n \n", "holds no text"),
        ("a.csv", "", "holds no text"),
        ("a.txt", b"\x89PNG\r\n\x1a\n\x00\x00", "not utf-8 text"),
        ("a.txt.gz", gzip.compress(b"words " * 999)[:30], "cannot be read"),
        ("a.txt.zst", zstd.compress(b"words\n" * 999)[:-4], "cannot be read"),
        ("a.parquet", "text", "cannot be read.*Parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_bad_input_names_its_cause(name, content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_documents(write_file(tmp_path / name, content))


def test_line_past_limit_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="line 1: a line may hold 16,777,216"):
        read_documents(write_file(tmp_path / "a.txt", b"x" * (2**24 + 1)))


def test_mistyped_path_is_not_taken_for_hub_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for location in ("data/corpus", "other/corpus.txt", "corpus"):
        with pytest.raises(UsageError, match="no such file"):
            read_documents(location)
    assert Source("owner/corpus").is_hub


def test_mixtures_keep_their_weights_and_filters_apply(tmp_path):
    first, second = (write_file(tmp_path / f"{c}.txt", "\n".join(c * n for n in range(1, 301))) for c in "ab")
    assert Counter(text[0] for text in read_documents(f"{first},weight=3", f"{second},weight=1")) == {
        "a": 300,
        "b": 100,
    }
    assert len(read_documents(first, second)) == 600
    assert [len(text) for text in read_documents(first, min_chars=10, max_chars=12)] == [10, 11, 12]


@given(st.text("ab \n", max_size=300), st.integers(2, 40))
def test_passages_lose_nothing_and_keep_to_limit(text, limit):
    pieces = list(split_text(text, limit))
    assert "".join(pieces) == text and max(map(len, pieces)) <= limit


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("name", ["a.zip", "a.csv.zip", "a.tar", "a.tar.gz", "A.TGZ"])
def test_archive_is_read_as_directory(name, tmp_path):
    inner = write_archive(tmp_path / "inner.zip", {"d.txt": "nested"}).read_bytes()
    files = {"b/2.csv": format_table().encode(), "b/1.txt": b"one\ntwo", "README.md": b"About", "c.zip": inner}
    files |= {"../../escaped.txt": b"kept inside", "__MACOSX/b/._1.txt": b"\0"}
    assert read_documents(write_archive(tmp_path / name, files)) == ["one", "two", *TEXTS, "nested", "kept inside"]
    assert not list(tmp_path.parent.glob("escaped.txt"))


@pytest.mark.parametrize("size", [700, 1024, 1500])
def test_tar_that_is_cut_short_is_rejected(size, tmp_path):
    complete = write_archive(tmp_path / "a.tar", {"a.txt": b"x" * 400, "b.txt": b"y" * 400}).read_bytes()
    with pytest.raises(UsageError, match="cannot be read"):
        read_documents(write_file(tmp_path / "cut.tar", complete[:size]))


def test_directory_follows_links_and_reports_skipped_files(tmp_path):
    wiki = '<doc id="1" url="u" title="A">\nA\n\nSalt &amp; pepper\n</doc>\n<doc id="2" url="u" title="B">\nB\n</doc>\n'
    files = {"AA/wiki_00": wiki, "AA/wiki_01": format_json_lines(title="x"), "AA/wiki_02": "plain", "binary": b"\0\1"}
    for name, content in (files | {"README.md": "About", "LICENSE": "Terms", "a.pdf": "%PDF-", "b.py": "x"}).items():
        write_file(tmp_path / "data" / name, content)
    (tmp_path / "data/link").symlink_to(write_file(tmp_path / "elsewhere/c.txt", "linked").parent)
    (tmp_path / "data/loop").symlink_to(tmp_path / "data")
    assert read_documents(tmp_path / "data") == ["A\n\nSalt & pepper", "B", *TEXTS, "plain", "linked"]
    line = slmzoo.data(tmp_path / "data").line()
    assert all(name in line for name in ("README.md", "LICENSE", "a.pdf", "b.py", "binary"))
    assert read_documents(write_file(tmp_path / "alone/README.md", "Only this").parent) == ["Only this"]
    with pytest.raises(UsageError, match="train.ne.*format=text"):
        read_documents(write_file(tmp_path / "odd/train.ne", "text").parent)
    assert read_documents(f"{tmp_path}/odd,format=text") == ["text"]
    write_file(tmp_path / "data/latin", "café".encode("cp1252"))
    with pytest.raises(UsageError, match="latin.*encoding="):
        read_documents(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.jl", format_json_lines(title="x"), ",column=text", TEXTS),
        ("a.txt", format_json_lines(title="x"), "", TEXTS),
        ("a.dat", format_table(), ",format=csv", TEXTS),
        ("a.txt", format_table("\t").encode("utf-16"), ",column=text", TEXTS),
        ("a.csv", format_table(), ",column=2", TEXTS),
        ("a.csv", "1,The cat\n2,A dog\n", ",column=2", ["The cat", "A dog"]),
        ("a.txt", "Mary,F,70\nAnna,F,26\nEmma,F,20\n", ",column=1", ["Mary", "Anna", "Emma"]),
        ("a.txt", "Mary,70\nAnna,26\nEmma,20\n", ",format=text", ["Mary,70", "Anna,26", "Emma,20"]),
        ("a.jsonl", '{"translation": {"en": "a", "ne": "b"}}', ",column=translation.ne", ["b"]),
        ("a.tsv", 'id\ttext\n1\t"Hello," she said.\n2\t"Plain"\n', "", ['"Hello," she said.', '"Plain"']),
        ("a.tsv", 'id\ttext\n1\t"Opens\n2\tand closes"\n', "", ['"Opens', 'and closes"']),
        ("a.txt", "a\nb\n<|endoftext|>\n\nc\n\nd\n <|endoftext|> \n", "", ["a\nb", "c\n\nd"]),
        ("a.txt", "a\nb\n<|endoftext|>\nc <|endoftext|>", ",unit=line", ["a", "b", "c <|endoftext|>"]),
        ("a.csv", ",0\n0,The cat\n1,A dog\n", "", ["The cat", "A dog"]),
        ("a.csv", 'messages\n"[{""role"": ""user"", ""parts"": [""Hi""]}]"\n', "", ["Hi"]),
        ("a.html", "<p>Hello</p>", ",format=text", ["<p>Hello</p>"]),
        ("a.csv", "prompt,completion\nAsked,Answered\n", "", ["Asked\n\nAnswered"]),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_source_options_select_expected_text(name, content, options, expected, tmp_path):
    assert read_documents(f"{write_file(tmp_path / name, content)}{options}") == expected


@pytest.mark.parametrize(
    ("name", "content", "option"),
    [
        ("a.jsonl", format_json_lines(), "unit=line"),
        ("a.jsonl", format_json_lines(), "split=test"),
        ("a.jsonl", format_json_lines(), "config=main"),
        ("a.json", json.dumps(TEXTS), "column=text"),
        ("a.md", "Some prose", "column=text"),
        ("a.txt", "Some prose\nand more", "column=name"),
    ],
    ids=lambda value: value[:12],
)
def test_no_option_is_ignored(name, content, option, tmp_path):
    with pytest.raises(UsageError, match=option.partition("=")[0]):
        read_documents(f"{write_file(tmp_path / name, content)},{option}")


TURNS = [{"role": "user", "content": "Asked"}, {"role": "assistant", "content": "Answered"}]


@pytest.mark.parametrize(
    "record",
    [
        {"created_at": "2024-01-01T10:00:00Z", "messages": TURNS},
        {"prompt": "Asked", "messages": TURNS},
        {
            "messages": [
                {"role": message["role"], "content": [{"type": "text", "text": message["content"]}]}
                for message in TURNS
            ]
        },
        {"id": "a", "conversations": [{"from": "human", "value": "Asked"}, {"from": "gpt", "value": "Answered"}]},
        {"instruction": "Asked", "input": "", "output": "Answered"},
        {"Prompt": "Asked", "Completion": "Answered"},
        {"prompt": TURNS[:1], "completion": TURNS[1:]},
    ],
)
def test_conversations_are_read_whole(record, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record] * 2), tmp_path / "a.parquet")
    lines = write_file(tmp_path / "a.jsonl", f"{json.dumps(record)}\n" * 2)
    array = write_file(tmp_path / "a.json", json.dumps([record] * 2))
    assert (
        read_documents(lines)
        == read_documents(array)
        == read_documents(tmp_path / "a.parquet")
        == ["Asked\n\nAnswered"] * 2
    )


def test_datasets_and_texts_in_memory(tmp_path):
    from datasets import Dataset, DatasetDict

    dataset = Dataset.from_dict({"n": range(4), "text": TEXTS, "other": LINES})
    dataset.save_to_disk(tmp_path / "one")
    DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "both")
    for source in (dataset, tmp_path / "one", tmp_path / "both", slmzoo.Texts(iter(TEXTS))):
        assert read_documents(source) == TEXTS
    assert (
        read_documents(f"{tmp_path}/both,split=test") == TEXTS[:1]
        and read_documents(slmzoo.Texts(dataset, column="other")) == LINES
    )
    assert slmzoo.data(tmp_path / "both").sources[0].passed_over == {"another split": ["test"]}
    with pytest.raises(UsageError, match="slmzoo.Texts"):
        read_documents("Some words that are no file")
