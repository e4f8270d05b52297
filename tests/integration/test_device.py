"""Whole runs on the best device: 16-bit training, resuming, compiling, LoRA and decoding."""

import pytest
import slmzoo
import torch
from safetensors.torch import load_file
from slmzoo.runtime.device import choose_dtype
from slmzoo.training.training_session import DTYPE_NAMES
from testing_utils import DEVICE, assert_close
from transformers import TrainerCallback

pytestmark = pytest.mark.on_device
needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs CUDA")


def get_validation_loss(record):
    return record.scores["test"]["nats_per_token"]


@pytest.mark.parametrize("name", ["sprint", "gdr-d", "mor-token"])
@pytest.mark.slow
def test_16_bit_training_follows_fp32(name, train, tmp_path):
    full = train(name, tmp_path / "fp32", steps=24, set={"precision": "fp32"})
    assert full.curve[-1].text_loss < full.curve[0].text_loss - 0.5
    for precision in ("bf16", "fp16") if DEVICE.type == "cuda" else ("bf16",):
        half = train(name, tmp_path / precision, steps=24, set={"precision": precision})
        assert half.training.precision == DTYPE_NAMES[choose_dtype(precision, DEVICE)]
        # fp16 skips its first steps, while it finds its scale.
        assert get_validation_loss(half) == pytest.approx(
            get_validation_loss(full), abs=0.3 if half.training.precision == "fp16" else 0.1
        )


@pytest.mark.slow
def test_resumed_run_ends_as_uninterrupted_one(train, tmp_path):
    class Break(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 6:
                raise KeyboardInterrupt

    settings = {"checkpoint_seconds": 0, "dropout": "always", "weight_average": 0.9, "precision": "fp32"}
    train("sprint", tmp_path / "whole", steps=12, set=settings)
    with pytest.raises(KeyboardInterrupt):
        train("sprint", tmp_path / "broken", steps=12, set=settings, callbacks=[Break()])
    train("sprint", tmp_path / "broken", steps=12, set=settings)
    weights = (load_file(tmp_path / run / "model.safetensors") for run in ("whole", "broken"))
    # An accelerator's sums have no fixed order.
    assert_close(*weights, 0 if DEVICE.type == "cpu" else 2e-2)


@pytest.mark.slow
def test_lora_lowers_loss_and_its_model_generates(train, text_dataset_path, tmp_path):
    pytest.importorskip("peft")
    train("gdr-b", tmp_path / "base")
    settings = {"samples": 0, "score_chars": 3000, "validations": 1}
    record = slmzoo.finetune(
        tmp_path / "base", text_dataset_path, out=tmp_path / "tuned", lora=True, max_steps=10, set=settings
    )
    assert get_validation_loss(record) < record.base_scores["test"]["nats_per_token"]
    assert len(slmzoo.generate(tmp_path / "tuned", "The", max_new_tokens=20, temperature=0)) > len("The")


@needs_cuda
@pytest.mark.parametrize("name", ["sprint", "mor"])
def test_compiled_run_matches_eager_run(name, train, tmp_path, capsys):
    settings = {"dropout": "never", "attention_dropout": 0.0}
    plain, compiled = (
        train(name, tmp_path / mode, steps=24, set=settings | {"compile": mode}) for mode in ("never", "always")
    )
    assert "without compiling" not in capsys.readouterr().err
    assert get_validation_loss(compiled) == pytest.approx(get_validation_loss(plain), abs=0.1)


@needs_cuda
@pytest.mark.parametrize("name", ["sprint", "c4-gpt-mini", "gdr-d", "mor", "mor-token"])
def test_plain_step_never_waits_for_device(name, train, tmp_path):
    class Strict(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            torch.cuda.set_sync_debug_mode("error" if state.global_step in (3, 4) else "default")

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step > 5

    try:
        record = train(name, tmp_path, steps=10_000, set={"compile": "never"}, callbacks=[Strict()])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert record.training.steps == 6
