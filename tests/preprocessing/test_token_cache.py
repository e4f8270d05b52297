"""The token cache and downloads."""

import pytest
import slmzoo
from mock_hub import MockRepo
from slmzoo.preprocessing import token_cache
from slmzoo.preprocessing.config import DataConfig
from slmzoo.preprocessing.sources import to_sources
from slmzoo.preprocessing.tokenizer_training import TokenizerSpec
from synthetic_text import make_sentences


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SLMZOO_CACHE", str(tmp_path / "cache"))


def prepare(data=None):
    return token_cache.build_or_load_corpus(
        to_sources(data or slmzoo.Texts(make_sentences(80))), DataConfig(), TokenizerSpec("byte_bpe", 300)
    )


@pytest.mark.parametrize("name", ["train.bin", "test.json", "tokenizer.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "gone"])
def test_damaged_cache_is_rebuilt(name, damage):
    first = prepare()
    tokens = first.tokens.tolist()
    texts = first.texts("test")
    path = first.directory / name
    content = path.read_bytes()
    path.unlink()
    if damage != "gone":
        path.write_bytes(content[:-20] if damage == "cut" else content[:-9] + b"\1" + content[-8:])
    again = prepare()
    assert again.tokens.tolist() == tokens and again.texts("test") == texts and again.load_tokenizer()


def test_token_cache_works_read_only_and_reports_full_disk(monkeypatch):
    def refuse(*_):
        raise OSError(30, "Read-only file system")

    first = prepare()
    monkeypatch.setattr(token_cache, "FileLock", refuse)
    assert prepare().token_info == first.token_info
    with pytest.raises(slmzoo.UsageError, match="Read-only.*SLMZOO_CACHE"):
        prepare(slmzoo.Texts(make_sentences(81)))


def test_download_revalidates_url(hub, tmp_path):
    repo = hub.repos["owner/text"] = MockRepo(files={"a.txt": "\n".join(make_sentences(50)).encode()})
    address = f"{hub.url}/owner/text/resolve/main/a.txt"
    assert slmzoo.data(address).read.documents == 50
    (copy,) = tmp_path.rglob("a.txt")
    written = copy.stat().st_mtime_ns
    assert slmzoo.data(address).read.documents == 50 and copy.stat().st_mtime_ns == written and len(hub.requests) == 2
    copy.write_text("damaged")
    assert slmzoo.data(address).read.documents == 50
    repo.files["a.txt"] += b"\nOne more."
    assert slmzoo.data(address).read.documents == 51
    hub.faults = {"a.txt": "drop"}
    assert slmzoo.data(address).read.documents == 51
    hub.faults = {"a.txt": 404}
    with pytest.raises(slmzoo.UsageError, match="Could not fetch"):
        slmzoo.data(address)
