"""Stock Trainer's best effort in a given time: a Llama of the shape, vocabulary and batch that `auto` would choose."""

import copy

import torch
from end_to_end import TEST_CHARS, TEXTS
from reference_models import build_reference_model, train_stock
from slmzoo.evaluation.perplexity import score_documents
from slmzoo.preprocessing.batching import take_characters
from slmzoo.presets.run_config import resolve_train_config
from slmzoo.runtime.allocator import keep_freed_memory
from slmzoo.runtime.device import choose_dtype, get_device
from slmzoo.training.data_loading import build_dataset

VALIDATION_CHARS = 100_000


def measure_stock_bits(text: str, rate: float, seconds: float) -> tuple[float, float]:
    """Validation and test bits per byte, after AdamW with a warm-up and linear decay, and no dropout."""
    keep_freed_memory()
    config = resolve_train_config("gdr-a", TEXTS[text](), out="unused", minutes=seconds / 60)
    corpus = build_dataset(config)[0]
    length = config.recipe.sequence_length
    slmzoo_result, tokenizer, _ = config.model.build(corpus)
    torch.manual_seed(0)
    model = build_reference_model(slmzoo_result, 0.0)
    dtype = choose_dtype("auto", get_device())
    rows = torch.tensor(corpus.tokens[: len(corpus.tokens) // length * length].astype("int64")).view(-1, length)
    options = {
        "per_device_train_batch_size": config.recipe.batch_size,
        "learning_rate": rate,
        "warmup_steps": 0.05,
        "adam_beta2": 0.98,
        "weight_decay": 0.1,
    }
    # Trainer needs its number of steps beforehand.
    steps = round(seconds / train_stock(copy.deepcopy(model), rows, dtype, max_steps=20, **options))
    train_stock(model, rows, dtype, max_steps=steps, **options)
    validation, test = (
        score_documents(model, tokenizer, take_characters(corpus.texts(split), chars)).bits_per_byte
        for split, chars in (("validation", VALIDATION_CHARS), ("test", TEST_CHARS))
    )
    return validation, test
