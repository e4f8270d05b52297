"""A researcher's variant of a built-in architecture, compared fairly."""

import csv
import json

import pytest
import slmzoo
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.presets.registration import load_plugin
from slmzoo.presets.registry import PRESETS
from slmzoo.studies.table_formats import escape_latex, format_csv
from testing_utils import run_python

QUICK = {"batch_size": 2, "score_chars": 1000, "validations": 2}
PLUGIN = """
import slmzoo
from slmzoo import {family}Config, {family}ForCausalLM, {family}Model


class VariantConfig({family}Config):
    model_type = "{name}"


class VariantModel({family}Model):
    config_class = VariantConfig
{body}

class VariantForCausalLM({family}ForCausalLM):
    config_class = VariantConfig
    model_class = VariantModel


slmzoo.register(VariantForCausalLM{arguments})
"""


@pytest.fixture
def register_variant(tmp_path):
    names = []

    def load_variant(family, name, arguments="", body=""):
        path = tmp_path / f"{name}.py"
        path.write_text(PLUGIN.format(family=family, name=name, arguments=arguments, body=body))
        load_plugin(path)
        names.append(name)

    yield load_variant
    for name in names:
        del PRESETS[name]


def run_ablation(arms, data, out, **options):
    return slmzoo.study("ablation", arms, data, out=out, size="tiny", max_steps=3, set=QUICK, **{"seeds": 1} | options)


@pytest.mark.parametrize(
    ("family", "preset", "arguments"),
    [("GDR", "gdr-b", ', base="gdr-b"'), ("MoR", "mor", ""), ("Sprint", "sprint", "")],
)
@pytest.mark.slow
def test_null_variant_differs_by_exactly_zero(family, preset, arguments, register_variant, text_dataset_path, tmp_path):
    name = f"null_{family.lower()}"
    register_variant(family, name, arguments)
    result = run_ablation([preset, name], text_dataset_path, tmp_path / "study")
    assert result["comparisons"][0]["held_out"]["mean"] == 0
    assert list(result["differences"]) == ["architecture"]


def test_subclass_that_changes_computation_is_not_exported_as_its_parent(register_variant, train, tmp_path):
    body = (
        "\n    def transform(self, hidden_states, step):\n        return 2 * super().transform(hidden_states, step)\n"
    )
    register_variant("GDR", "doubled_gdr", body=body)
    train("doubled_gdr", tmp_path / "run", steps=1)
    with pytest.raises(slmzoo.UsageError, match="does not give the logits"):
        slmzoo.export(tmp_path / "run", "transformers", tmp_path / "export")


@pytest.mark.slow
def test_equal_params_resizes_mlp_and_report_lists_every_difference(text_dataset_path, tmp_path):
    arms = ["gdr-b", "gdr-d,learning_rate=0.001"]
    result = run_ablation(arms, text_dataset_path, tmp_path, equal="params", seeds=2)
    baseline_count, variant_count = (runs[0]["parameters"] for runs in result["runs"].values())
    assert variant_count == pytest.approx(baseline_count, rel=0.002)
    assert result["differences"].keys() == {"intermediate_size", "use_gdr", "learning_rate"}
    assert "| learning_rate | 0.008 | 0.001 |" in (tmp_path / "report.md").read_text()
    with open(tmp_path / "runs.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [(arm, run["held_out"]) for arm in arms for run in result["runs"][arm]]
    assert [(row["arm"], float(row["held_out"])) for row in rows] == expected
    assert r"gdr-d,learning\_rate=0.001 & " in (tmp_path / "table.tex").read_text()
    assert "FillBetween" in (tmp_path / "curves.svg").read_text()


@given(st.text(st.characters(codec="ascii", min_codepoint=32)))
def test_tables_keep_text_as_text(text):
    (cell,) = list(csv.reader(format_csv(["name"], [[text]]).splitlines()))[1]
    assert cell in (text, f"'{text}") and not cell.lstrip().startswith(tuple("=+-@"))
    unescaped = escape_latex(text)
    for escape in ("textbackslash", "textasciitilde", "textasciicircum", "textless", "textgreater", "textbar"):
        unescaped = unescaped.replace(f"\\{escape}{{}}", "")
    for escape in ("{[}", "{*}", *(f"\\{character}" for character in "&%$#_{}")):
        unescaped = unescaped.replace(escape, "")
    assert not set(unescaped) & set("\\&%$#_{}~^")


WANDB_STUDY = """
import json, slmzoo, wandb
from wandb.sdk.wandb_run import Run
logs = {}
log = Run.log
Run.log = lambda run, data, *rest, **options: logs.setdefault(f"{run.name} {run.id}", []).extend(data) or log(run, data)
settings = {"batch_size": 2, "score_chars": 1000, "report_to": "wandb"}
slmzoo.study("ablation", ["mor", "mor-token"], sys.argv[1], out="study", size="tiny", max_steps=2, seeds=1, set=settings)
print(json.dumps(logs))
"""


@pytest.mark.slow
def test_each_run_of_study_is_its_own_wandb_run(text_dataset_path, tmp_path):
    pytest.importorskip("wandb")
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    output = run_python(WANDB_STUDY, text_dataset_path, cwd=tmp_path, without=(), env=environment)
    logs = json.loads(output.splitlines()[-1])
    assert [name.split()[0] for name in logs] == ["mor-seed0", "mor-token-seed0"]
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 2
    for names in logs.values():
        assert {"eval/bits_per_byte", "eval/mean_depth", "train/router_loss"} <= set(names)
