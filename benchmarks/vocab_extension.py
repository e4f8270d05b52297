"""SmolLM2-135M taught Nepali with and without new tokens, beside a model trained from scratch in the same time.

python benchmarks/vocab_extension.py    About 80 minutes. Runs go to runs/quality and resume there.
"""

import json
from pathlib import Path
from typing import Any

import slmzoo
from common import DATA, SMOLLM, print_header, print_row, require_data
from end_to_end import NEPALI, OUTPUT_DIRECTORY, command
from slmzoo.records.run_record import read_record
from slmzoo.runtime.allocator import keep_freed_memory
from transformers import TrainerCallback, TrainerState

MINUTES = 15
NEW_TOKENS = 8000
RUNS = {
    "Fine-tuned with 8,000 new tokens": ("finetune", SMOLLM, "--extend-vocab", NEW_TOKENS),
    "Fine-tuned": ("finetune", SMOLLM),
    "`sprint`, from scratch": ("train",),
}
# FLORES is the measure here, so the runs' own scores read little. The fine-tunes spend no time on validation.
SETTINGS = {"samples": 0, "score_chars": 4000, "validations": 0}
SENTENCES = 200
EMBEDDING_WARMUP_FRACTION = 0.2


class NewEmbeddingsWarmupCallback(TrainerCallback):
    """Freezes all but the new rows for the first part of the run, whose steps are then faster."""

    def on_step_begin(self, args: object, state: TrainerState, control: object, model: Any, **_: object) -> None:
        self.is_early = state.global_step < EMBEDDING_WARMUP_FRACTION * state.max_steps
        model.requires_grad_(not self.is_early).get_input_embeddings().requires_grad_(True)

    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        if self.is_early:
            model.get_input_embeddings().weight.grad[:-NEW_TOKENS] = 0


def show(name: str, model: str | Path) -> None:
    nepali, english = (
        json.loads(
            command("eval", model, "--data", DATA / f"flores_dev_{code}.jsonl.gz", "--limit", SENTENCES, "--json")
        )
        for code in ("ne", "en")
    )
    steps = read_record(model).training.steps if isinstance(model, Path) else 0
    print_row(
        [name, steps, f"{nepali['tokens']:,}", f"{nepali['bits_per_byte']:.4f}", f"{english['bits_per_byte']:.4f}"]
    )


if __name__ == "__main__":
    require_data()
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    print_header(["Model", "Steps", "Tokens of FLORES Nepali", "Its bits per byte", "FLORES English's"])
    for number, (label, words) in enumerate(RUNS.items()):
        out = OUTPUT_DIRECTORY / f"new script {number}"
        settings = SETTINGS if SMOLLM in words else {"samples": 0}
        options = (f"--set={name}={value}" for name, value in settings.items())
        command(*words, "--data", *NEPALI, "--out", out, "--minutes", MINUTES, *options)
        show(label, out)
    show("SmolLM2-135M", SMOLLM)
    keep_freed_memory()
    out = OUTPUT_DIRECTORY / "new script, rows first"
    slmzoo.finetune(
        SMOLLM,
        NEPALI,
        out=out,
        extend_vocab=NEW_TOKENS,
        minutes=MINUTES,
        set=SETTINGS,
        callbacks=[NewEmbeddingsWarmupCallback()],
    )
    show("With new tokens, whose rows learn alone first", out)
