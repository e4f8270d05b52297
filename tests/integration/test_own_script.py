"""What a user's own Trainer script needs: a config, router metrics and FSDP."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import slmzoo
import torch
from testing_utils import PRESETS, build_random_model, get_launcher_command, make_input_ids
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


@pytest.mark.parametrize("name", PRESETS)
def test_get_config_builds_model_also_when_shrunk(name):
    shrunk = {"hidden_size": 32, "num_hidden_layers": 3, "vocab_size": 50} if PRESETS[name].scale else {}
    for config in (slmzoo.get_config(name, size="tiny"), slmzoo.get_config(name, size="paper", **shrunk)):
        output = AutoModelForCausalLM.from_config(config)(torch.ones(2, 3, dtype=torch.long))
        assert output.logits.shape == (2, 3, config.vocab_size)


def test_get_config_suggests_nearest_field():
    with pytest.raises(slmzoo.UsageError, match="hidden_size"):
        slmzoo.get_config("gdr-d", hiden_size=8)


def test_router_metrics_callback_logs_as_zoo_trainer_does_and_reaches_earlier_callbacks(tmp_path):
    tracked = []

    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            tracked.append(dict(logs))

    rows = [{"input_ids": row, "labels": row} for row in make_input_ids(8, 20).cpu()]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 1, "max_steps": 2}
    arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, save_strategy="no", **options)
    model = build_random_model("mor")
    stock = Trainer(model, arguments, train_dataset=rows, callbacks=[Tracker(), slmzoo.RouterMetricsCallback()])
    stock.train()
    own = slmzoo.ZooTrainer(build_random_model("mor"), arguments, train_dataset=rows)
    own.train()
    for step in range(2):
        for name in ("lm_loss", "router_loss", "mean_depth"):
            expected = pytest.approx(own.state.log_history[step][name], rel=1e-3)
            assert stock.state.log_history[step][name] == tracked[step][name] == expected
    assert not model._forward_hooks


@pytest.mark.slow
def test_fsdp_on_two_ranks_gives_losses_of_one_process(tmp_path):
    script = Path(__file__).parents[1] / "fsdp_training.py"
    losses = []
    for launcher in ([sys.executable], [*get_launcher_command(), "--nproc-per-node=2"]):
        result = subprocess.run([*launcher, script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, result.stderr[-4000:]
        losses.append(json.loads((tmp_path / "losses.json").read_text()))
    assert losses[0].keys() >= {"Trainer mor", "Trainer gdr-d", "ZooTrainer sprint"}
    for name, expected in losses[0].items():
        assert losses[1][name] == pytest.approx(expected, abs=1e-3), name
