"""Fine-tuning on conversations, beside TRL's SFTTrainer with packing and with batches of like length.

python benchmarks/sft_throughput.py    Each measurement has a process of its own.
"""

import gzip
import json
import re
import tempfile
import time
from itertools import islice
from pathlib import Path

import slmzoo
import torch
from common import ENGLISH, SMOLLM, handle_subprocess_call, print_header, print_row, require_data, run_in_subprocess
from datasets import Dataset
from slmzoo.inference.loading import load_model, load_tokenizer
from slmzoo.preprocessing.chat_template import DEFAULT_CHAT_TEMPLATE, ensure_chat_template
from slmzoo.runtime.allocator import keep_freed_memory
from slmzoo.runtime.device import choose_dtype, get_device, synchronize
from transformers import TrainerCallback

ROWS = 8
LENGTH = 256
STEPS = {"zoo": 12, SMOLLM: 4}


def conversations() -> list[dict[str, list[dict[str, str]]]]:
    """Return a paragraph's first sentence asks for the rest."""
    with gzip.open(ENGLISH[0], "rt", encoding="utf-8") as file:
        lines = [line for row in islice(file, 200) for line in json.loads(row)["text"].split("\n")]
    pairs = [
        match.groups() for line in lines if len(line) < 700 and (match := re.fullmatch(r"(.{40,}?\.) (.{40,})", line))
    ]
    roles = ("user", "assistant")
    return [
        {"messages": [{"role": role, "content": text} for role, text in zip(roles, model_and_tokenizer, strict=True)]}
        for model_and_tokenizer in pairs[:800]
    ]


class StepTimerCallback(TrainerCallback):
    """From the end of the first step, which warms up, to that of the last. It ends the run before any saving."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.marks = []

    def on_step_end(self, *_: object, **__: object) -> None:
        synchronize(get_device())
        self.marks.append(time.perf_counter())
        if len(self.marks) == self.steps:
            raise TimingComplete(self.marks[-1] - self.marks[0])


class TimingComplete(BaseException):
    pass


def measure_slmzoo(model: str, lora: bool, steps: int) -> float:
    """Tokens of conversations a second, padding aside."""
    from slmzoo.training.run_trainer import RunTrainer

    counts = []
    default = RunTrainer.training_step

    def counting(
        trainer: RunTrainer, loaded_model: torch.nn.Module, batch: dict[str, torch.Tensor], *rest: object
    ) -> object:
        counts.append(int((batch["input_ids"] != 0).sum()))
        return default(trainer, loaded_model, batch, *rest)

    RunTrainer.training_step = counting
    settings = {"batch_size": ROWS, "sequence_length": LENGTH, "held_out": 0}
    try:
        data = Dataset.from_list(conversations())
        slmzoo.finetune(
            model,
            data,
            out=tempfile.mkdtemp(dir="."),
            lora=lora,
            max_steps=1000,
            set=settings,
            callbacks=[StepTimerCallback(steps)],
        )
    except TimingComplete as timed:
        return sum(counts[1:]) / timed.args[0]
    raise AssertionError("the clock did not stop the run")


def measure_trl(model: str, lora: bool, steps: int, packing: bool) -> float:
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    loaded_model = load_model(model)
    tokenizer = ensure_chat_template(load_tokenizer(model))
    loaded_model.resize_token_embeddings(max(len(tokenizer), loaded_model.config.vocab_size), mean_resizing=False)
    tokenizer.chat_template = DEFAULT_CHAT_TEMPLATE
    dtype = choose_dtype("auto", get_device())
    arguments = SFTConfig(
        "trl",
        assistant_only_loss=True,
        max_length=LENGTH,
        packing=packing,
        # About as many tokens in a step either way.
        per_device_train_batch_size=ROWS if packing else 2 * ROWS,
        train_sampling_strategy="random" if packing else "group_by_length",
        gradient_checkpointing=False,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        use_cpu=get_device().type == "cpu",
        disable_tqdm=True,
        logging_strategy="no",
    )
    adapter = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear") if lora else None
    counts = []

    class Counting(SFTTrainer):
        def training_step(self, model: torch.nn.Module, batch: dict[str, torch.Tensor], *rest: object) -> object:
            counts.append(
                int(batch["attention_mask"].sum()) if "attention_mask" in batch else batch["input_ids"].numel()
            )
            return super().training_step(model, batch, *rest)

    data = Dataset.from_list(conversations())
    try:
        Counting(
            loaded_model,
            arguments,
            train_dataset=data,
            processing_class=tokenizer,
            peft_config=adapter,
            callbacks=[StepTimerCallback(steps)],
        ).train()
    except TimingComplete as timed:
        return sum(counts[1:]) / timed.args[0]
    raise AssertionError("the clock did not stop the run")


if __name__ == "__main__":
    require_data()
    keep_freed_memory()  # For both sides.
    handle_subprocess_call(globals())
    print_header(["Model", "Tuned", "Tokens/s", "TRL, packing", "TRL, by length", "Against the better"])
    with tempfile.TemporaryDirectory() as scratch:
        zoo = Path(scratch, "gdr-b")
        quick = {"samples": 0, "score_chars": 1000, "max_documents": 200}
        slmzoo.train("gdr-b", ENGLISH, out=zoo, size="small", max_steps=1, set=quick)
        for label, name, count in (("`gdr-b`, small", str(zoo), STEPS["zoo"]), ("SmolLM2-135M", SMOLLM, STEPS[SMOLLM])):
            for adapted in (False, True):
                own = run_in_subprocess(scratch, "measure_slmzoo", name, adapted, count)[0]
                peers = [
                    run_in_subprocess(scratch, "measure_trl", name, adapted, count, packs)[0] for packs in (True, False)
                ]
                rates = (f"{rate:,.0f}" for rate in (own, *peers))
                print_row([label, "LoRA" if adapted else "in full", *rates, f"{own / max(peers):.2f}x"])
