"""Trains each architecture for three steps and writes the losses. Under a launcher, it uses FSDP2."""

import json
import os
from pathlib import Path

import slmzoo
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin
from slmzoo.modeling.base import is_sharded
from testing_utils import ARCHITECTURES, build_random_model, make_input_ids
from transformers import Trainer, TrainingArguments

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def train_model(trainer_class, name):
    arguments = TrainingArguments(
        "run",
        per_device_train_batch_size=2 // WORLD_SIZE,
        max_steps=3,
        logging_steps=1,
        learning_rate=0.1,
        optim="sgd",
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        fsdp=WORLD_SIZE > 1 or None,
    )
    # With one short row each, the ranks' routers choose different depths.
    rows = [{"input_ids": row, "labels": row} for row in make_input_ids(6, 4)]
    trainer = trainer_class(build_random_model(name), arguments, train_dataset=rows)
    if WORLD_SIZE > 1:
        # Accelerate selects FSDP only on accelerators, although gloo supports it.
        trainer.accelerator.state.distributed_type = DistributedType.FSDP
        trainer.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**arguments.fsdp_plugin_args)
        trainer.is_fsdp_enabled = True
    trainer.train()
    assert is_sharded(trainer.model) == (WORLD_SIZE > 1)
    return [log["loss"] for log in trainer.state.log_history if "loss" in log]


if __name__ == "__main__":
    # BatchNorm's statistics depend on how the batch is divided.
    cases = [(Trainer, name) for name in ARCHITECTURES if name != "names-mlp-bn"]
    cases += [(slmzoo.ZooTrainer, name) for name in ("sprint", "mor")]
    losses = {f"{trainer_class.__name__} {name}": train_model(trainer_class, name) for trainer_class, name in cases}
    if os.environ.get("RANK", "0") == "0":
        Path("losses.json").write_text(json.dumps(losses))
