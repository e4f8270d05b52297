"""Two processes on loopback against one."""

import json
import os
import subprocess

import pytest
from slmzoo.records.run_record import read_record, to_json_dict
from testing_utils import FAMILIES, get_launcher_command

SETTINGS = {
    "batch_size": 6,
    "micro_batch": 2,
    "dropout": "never",
    "precision": "fp32",
    "samples": 0,
    "validations": 2,
    "score_chars": 500,
}
SCRIPT = """
import json, sys, slmzoo
for preset, data, out in json.loads(sys.argv[1]):
    for steps in (3, 5):
        slmzoo.train(preset, data, out=out, size="tiny", max_steps=steps, set=json.loads(sys.argv[2]))
"""


@pytest.mark.slow
def test_two_ranks_give_losses_of_one_process_also_after_resuming(train, text_dataset_path, word_list_path, tmp_path):
    presets = [
        name.replace("names-bigram", "names-neural-bigram") for name in (*FAMILIES, "mor-token", "gdr-d", "gdr-d-nogeo")
    ]
    configs = [
        (name, str(word_list_path if name.startswith("names") else text_dataset_path), str(tmp_path / name))
        for name in presets
    ]
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [*get_launcher_command(), "--nproc-per-node=2", "script.py", json.dumps(configs), json.dumps(SETTINGS)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-4000:]
    for name in presets:
        for steps in (3, 5):
            alone = train(name, tmp_path / f"{name}-alone", steps=steps, set=SETTINGS | {"micro_batch": 6})
        together = read_record(tmp_path / name)
        assert together.training["processes"] == 2 and together.training["tokens"] == alone.training["tokens"]
        for actual, expected in zip(together.curve, alone.curve, strict=True):
            assert to_json_dict(actual) | {"seconds": 0} == pytest.approx(
                to_json_dict(expected) | {"seconds": 0}, abs=2e-3
            ), name
        assert together.scores["test"]["nats_per_token"] == pytest.approx(
            alone.scores["test"]["nats_per_token"], abs=2e-3
        )


ROUNDS_SCRIPT = """
import json, sys, slmzoo
slmzoo.train("sprint", sys.argv[1], out="run", size="tiny", max_steps=12, set=json.loads(sys.argv[2]))
"""


@pytest.mark.slow
def test_two_ranks_distill_as_one_process(train, text_dataset_path, tmp_path):
    settings = SETTINGS | {"max_epochs": 0.05, "max_teachers": 2, "keep_best": False}
    (tmp_path / "script.py").write_text(ROUNDS_SCRIPT)
    command = [*get_launcher_command(), "--nproc-per-node=2", "script.py", text_dataset_path, json.dumps(settings)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr[-4000:]
    together = read_record(tmp_path / "run")
    alone = train("sprint", tmp_path / "alone", steps=12, set=settings)
    assert together.training.teachers == alone.training.teachers == 2
    assert [entry.loss for entry in together.curve] == pytest.approx([entry.loss for entry in alone.curve], abs=2e-3)


NODE = """
import json, pathlib, sys, slmzoo, torch, transformers
options, outcomes = {"size": "tiny", "set": json.loads(sys.argv[2])}, []
for steps in (3, 5):
    outcomes.append(slmzoo.train("gdr-b", sys.argv[1], out="run", max_steps=steps, **options).scores["test"].nats_per_token)

class BlowUp(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.model.norm.weight.data.fill_(torch.inf)

for out, more in (("diverged", {"callbacks": [BlowUp()]}), ("run", {"seed": 1})):
    try:
        slmzoo.train("gdr-b", sys.argv[1], out=out, max_steps=6, **options, **more)
    except slmzoo.UsageError as error:
        outcomes.append(str(error))
outcomes.append(pathlib.Path(sys.argv[3], "diverged/model.safetensors").exists())
pathlib.Path("outcomes.json").write_text(json.dumps(outcomes))
"""


@pytest.mark.slow
def test_two_nodes_without_shared_directory_match_one_process(train, text_dataset_path, tmp_path):
    launch = get_launcher_command()
    nodes = []
    for rank in range(2):
        (home := tmp_path / f"node{rank}").mkdir()
        (home / "script.py").write_text(NODE)
        command = [
            *launch,
            "--nnodes=2",
            f"--node-rank={rank}",
            "script.py",
            text_dataset_path,
            json.dumps(SETTINGS),
            tmp_path / "node0",
        ]
        environment = os.environ | {"SLMZOO_CACHE": str(home / "cache")}
        with (home / "log").open("w") as log:
            nodes.append(subprocess.Popen(command, cwd=home, env=environment, stderr=log))
    assert [node.wait(300) for node in nodes] == [0, 0], (tmp_path / "node0/log").read_text()[-3000:]
    first, second = (json.loads((tmp_path / f"node{rank}/outcomes.json").read_text()) for rank in range(2))
    alone = [
        train("gdr-b", tmp_path / "alone", steps=steps, set=SETTINGS).scores["test"].nats_per_token for steps in (3, 5)
    ]
    assert first == second and first[:2] == pytest.approx(alone, abs=2e-3)
    assert "weights of step 3" in first[2] and "seed was 0" in first[3] and first[4]
    assert not (tmp_path / "node1/run").exists()
