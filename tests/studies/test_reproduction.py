"""`slmzoo reproduce`."""

import json
import socket

import pytest
import slmzoo
from slmzoo.cli.main import main

# Parameters and training tokens, as the authors state them. The Mixture of Recursion has a smaller, causal router.
PUBLISHED = {
    "mor": (48_208_641, 4686 * 32 * 384),
    "gdr": (114_600_000, 25 * 500e6),
    "hindi": (27_882_176, 508_604_908),
    "nepali": (27_882_176, 507_953_177),
    "c4": (44_909_056, 203_816_960),
}


@pytest.fixture
def offline_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLMZOO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("a plan must not download"))
    return tmp_path


@pytest.mark.parametrize("name", PUBLISHED)
def test_plan_has_published_scale_and_needs_no_download(name, offline_directory):
    plan = slmzoo.reproduce(name, dry_run=True, tflops=200)
    assert (plan["parameters"], plan["tokens"]) == pytest.approx(PUBLISHED[name], rel=0.05)
    assert not list(offline_directory.iterdir())


def test_plan_shows_authors_cost(offline_directory, capsys):
    main(["reproduce", "c4", "--dry-run", "--tflops", "100"])
    assert "27.4 min on one A100" in capsys.readouterr().out
    main(["reproduce", "names", "--dry-run", "--tflops", "1", "--json"])
    assert sum(run["count"] for run in json.loads(capsys.readouterr().out)["runs"]) == 14


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("c4", {}),
        pytest.param("gdr", {"seeds": 1}, marks=pytest.mark.slow),
        pytest.param("names", {}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_scaled_down_reproduction_says_how_far_and_resumes(name, options, text_dataset_path, word_list_path, tmp_path):
    data = word_list_path if name == "names" else text_dataset_path
    result = slmzoo.reproduce(name, data, out=tmp_path, minutes=0.02, **options)
    assert all(figure["measured"] is not None for figure in result["figures"])
    report = (tmp_path / "report.md").read_text()
    assert "## Scaled down" in report and data.name in report
    assert ("steps in place of 10,000" if name == "names" else "% of their") in report
    assert slmzoo.reproduce(name, data, out=tmp_path, minutes=0.02, **options) == result
    with pytest.raises(slmzoo.UsageError, match="different minutes"):
        slmzoo.reproduce(name, data, out=tmp_path, minutes=1, **options)
