import gc
import json
import os
from pathlib import Path

import pytest
from filelock import FileLock

# Test workers share the cores, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With SLMZOO_DEVICE=auto, the tests marked `on_device` run on the accelerator. All others are tests of a CPU.
if os.environ.setdefault("SLMZOO_DEVICE", "cpu") == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
# The tests' tolerances are fp32's, and cuDNN would round to fewer bits.
os.environ["NVIDIA_TF32_OVERRIDE"] = "0"

import slmzoo  # noqa: E402
from hypothesis import settings  # noqa: E402

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to `make test-all`, for its run time or the programs that it needs")
    config.addinivalue_line("markers", "for_all_architectures: loops over the architectures by itself")
    config.addinivalue_line("markers", "on_device: also runs on an accelerator, and needs no download")


def pytest_collection_modifyitems(items):
    """Under `slmzoo check`, only the tests of that preset."""
    if preset := os.environ.get("SLMZOO_CONTRACT_PRESET"):

        def is_applicable(item):
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            return parameters.get("name") == preset or item.get_closest_marker("for_all_architectures")

        items[:] = filter(is_applicable, items)


@pytest.fixture(scope="module", autouse=True)
def freeze_imported_objects():
    """Trainer runs a full garbage collection several times per run, which would traverse every imported module."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    # Triton reports objects that are still frozen at exit as leaks.
    gc.unfreeze()


@pytest.fixture(scope="session")
def session_directory(tmp_path_factory):
    """A temporary directory that all xdist workers share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session", autouse=True)
def private_cache(session_directory):
    os.environ["SLMZOO_CACHE"] = str(session_directory / "cache")


def write_once(path, text):
    """Write `text` unless another worker has: a new modification time would invalidate the token cache."""
    path.parent.mkdir(exist_ok=True)
    with FileLock(f"{path.parent}.lock"):
        if not path.exists():
            path.write_text(text, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def shared():
    directory = Path(os.environ.get("SLMZOO_SHARED") or Path(__file__).parents[2] / "shared").resolve()
    if not directory.is_dir():
        pytest.skip("the shared data is absent; set SLMZOO_SHARED")
    return directory


@pytest.fixture(scope="session")
def text_dataset_path(session_directory):
    from testing_utils import DOCUMENTS

    lines = [json.dumps({"text": text}) + "\n" for text in DOCUMENTS]
    return write_once(session_directory / "prose/prose.jsonl", "".join(lines))


@pytest.fixture(scope="session")
def word_list_path(session_directory):
    from testing_utils import WORDS

    return write_once(session_directory / "words/words.txt", "\n".join(WORDS))


@pytest.fixture(scope="session")
def train(text_dataset_path, word_list_path):
    """A quick run of any preset on text that ships with Python."""

    def train_quickly(preset, out, data=None, steps=4, set=None, **options):
        settings = {"batch_size": 4, "validations": 1, "samples": 0, "score_chars": 3000} | (set or {})
        data = data or (word_list_path if preset.startswith("names") else text_dataset_path)
        return slmzoo.train(preset, data, out=out, max_steps=steps, set=settings, **{"size": "tiny"} | options)

    return train_quickly


@pytest.fixture(scope="session")
def get_trained_directory(train, session_directory):
    """A function that returns a preset's run directory, trained once for all workers. Tests must not change it."""

    def get_run_directory(preset):
        directory = session_directory / "trained" / preset
        with FileLock(session_directory / f"{preset}.lock"):
            if not directory.exists():
                train(preset, directory, steps=20, set={"samples": 2})
        return directory

    return get_run_directory


@pytest.fixture(scope="session")
def chats(session_directory):
    from chat_helpers import make_exchanges, make_messages

    lines = [json.dumps({"messages": make_messages(*texts)}) + "\n" for texts in make_exchanges()]
    return write_once(session_directory / "chats/chats.jsonl", "".join(lines))


@pytest.fixture(scope="session")
def chat_model_directory(get_trained_directory, chats, session_directory):
    """A chat model, trained once for all workers."""
    directory = session_directory / "tuned"
    settings = {"validations": 1, "score_chars": 3000, "learning_rate": 5e-3, "batch_size": 4}
    with FileLock(session_directory / "tuned.lock"):
        if not directory.exists():
            slmzoo.finetune(get_trained_directory("gdr-b"), chats, out=directory, max_steps=80, set=settings)
    return directory


@pytest.fixture(scope="session")
def classifier_directory(get_trained_directory, session_directory):
    """A classifier, trained once for all workers."""
    from classifier_helpers import make_examples, write_examples

    directory = session_directory / "topics"
    with FileLock(session_directory / "topics.lock"):
        if not directory.exists():
            data = write_examples(session_directory / "topics.csv", make_examples())
            slmzoo.finetune(
                get_trained_directory("sprint"), data, task="classify", out=directory, set={"validations": 2}
            )
    return directory


@pytest.fixture
def hub():
    from mock_hub import MockHubServer

    with MockHubServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def local_hub(hub, monkeypatch, tmp_path):
    """Points this process at the mock, without the client's waits or the slow load check."""
    from huggingface_hub import constants
    from mock_hub import ETAG_TIMEOUT_SECONDS, TOKEN

    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", ETAG_TIMEOUT_SECONDS)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr("slmzoo.cards.staging.check_loads", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    return hub
