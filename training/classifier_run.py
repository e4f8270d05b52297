"""A classifier's run. It shares the training loop, the checkpoints and the card with a language model's."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, cast

import numpy as np
import torch

from ..cards.update import save_with_card
from ..evaluation.classification import fit_baseline, score_classifier
from ..inference.classifier import encode_for_classifier, pad_sequences, wrap_classifier
from ..inference.loading import move_to_device
from ..preprocessing.config import PREPARATION_VERSION
from ..preprocessing.labeled_examples import Example, cache_splits, fingerprint_splits
from ..preprocessing.splits import count_utf8_bytes
from ..preprocessing.token_cache import find_corpus
from ..records.run_directory import lock_directory, read_existing_run
from ..records.run_record import RunRecord
from ..records.schema import DatasetInfo
from ..runtime.device import choose_dtype, get_device
from ..runtime.distributed import get_process_state, run_on_main_process
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from ..runtime.state_isolation import preserve_rng_state
from .classifier_config import ClassifierSpec
from .data_loading import describe_source
from .dataset import Batch, StepBatchDataset
from .finalize import write_model
from .resume import create_record, get_finished_record, prepare_resume, require_same_run
from .run_config import RunConfig
from .run_trainer import check_loggers
from .setup import TrainingInputs, resolve_budget
from .token_scores import PRIOR_WEIGHTS, fit_linear_classifier, fit_mixture_weights, fold_into_model
from .training_session import TrainResult, run_training

MAX_VALIDATION_EXAMPLES = 2000
MAX_TEST_EXAMPLES = 20_000


class ExampleBatchDataset(StepBatchDataset):
    """Indexed by step. A batch has padded `input_ids`, and one label for each row in `shift_labels`."""

    def __init__(self, sequences: list[list[int]], label_ids: list[int], config: RunConfig, pad_token_id: int) -> None:
        self.sequences = sequences
        self.label_ids = torch.tensor(label_ids)
        self.pad_token_id = pad_token_id
        self.seed = config.seed
        self.size = config.recipe.batch_size
        self.length = max(map(len, sequences))
        self.packed = False
        self.isolate = False
        self.rows = len(sequences)
        self.documents = np.arange(self.rows)
        self.order = lru_cache(maxsize=2)(self._order)

    def __getitem__(self, index: int) -> Batch:
        selected = self.select_rows(index)
        batch = pad_sequences([self.sequences[row] for row in selected], self.pad_token_id)
        return batch | {"shift_labels": self.label_ids[selected]}


@dataclass(frozen=True)
class ClassifierInputs(TrainingInputs):
    splits: dict[str, list[Example]] = field(default_factory=dict)

    def held_out(self, split: str) -> Any:
        """Return the examples of `split` that are scored. A stride keeps every class, as they are sorted by it."""
        examples = self.splits[split]
        limit = MAX_VALIDATION_EXAMPLES if split == "validation" else MAX_TEST_EXAMPLES
        return examples[:: max(1, -(-len(examples) // limit))]

    def compute_validation_metrics(self, held_out: Any) -> dict[str, float]:
        metrics = score_classifier(wrap_classifier(self.model, self.tokenizer), held_out)
        return {"eval_loss": metrics.nats_per_example, "eval_accuracy": metrics.accuracy}


def prepare_classifier_training(
    config: RunConfig, splits: dict[str, list[Example]]
) -> tuple[ClassifierInputs, DatasetInfo]:
    model, tokenizer, parameter_count = cast(ClassifierSpec, config.model).build()
    process_state = get_process_state()
    device = (process_state and process_state.device) or get_device()
    texts = [example.text for example in splits["train"]]
    sequences = encode_for_classifier(tokenizer, texts, tokenizer.model_max_length)
    label_ids = [model.config.label2id[example.label] for example in splits["train"]]  # pyright: ignore[reportOptionalSubscript]
    batches = ExampleBatchDataset(sequences, cast(list[int], label_ids), config, model.config.pad_token_id)
    inputs = ClassifierInputs(
        config=config,
        corpus=cast(Any, None),
        model=move_to_device(model, device),
        tokenizer=tokenizer,
        parameter_count=parameter_count,
        batches=batches,
        budget=resolve_budget(config, batches),
        dtype=choose_dtype(config.recipe.precision, device),
        splits=splits,
    )
    data = DatasetInfo(
        fingerprint=fingerprint_splits(splits),
        documents=len(texts),
        tokens=sum(map(len, sequences)),
        bytes=sum(map(count_utf8_bytes, texts)),
        validation_documents=len(splits["validation"]),
        test_documents=len(splits["test"]),
        sources=list(map(describe_source, config.sources)),
        version=PREPARATION_VERSION,
    )
    return inputs, data


def add_token_scores(inputs: ClassifierInputs) -> None:
    """Fit the linear classifier of a zoo model, whose table has been zero in training."""
    model: Any = inputs.model
    tokenizer = inputs.tokenizer
    batches = cast(ExampleBatchDataset, inputs.batches)
    fingerprints = (inputs.config.base and inputs.config.base.data_fingerprints) or []
    corpus = find_corpus(fingerprints[0]) if fingerprints else None
    if corpus is None:
        log_info("The base model's training text is not in the cache, so it adds nothing to the tokens' features.")
    shape = model.token_scores.weight.shape
    linear = fit_linear_classifier(
        tokenizer, batches.sequences, batches.label_ids.numpy(), shape, corpus and corpus.tokens
    )
    weights = np.array(PRIOR_WEIGHTS)
    if examples := inputs.held_out("validation"):
        texts = [example.text for example in examples]
        network_scores = wrap_classifier(model, tokenizer).compute_logprobs(texts)
        linear_scores = linear.compute_scores(encode_for_classifier(tokenizer, texts, tokenizer.model_max_length))
        label_ids = np.array([model.config.label2id[example.label] for example in examples])
        weights = fit_mixture_weights(network_scores, linear_scores, label_ids)
    fold_into_model(model, linear, weights)


def finalize_classifier_run(inputs: ClassifierInputs, record: RunRecord, result: TrainResult) -> RunRecord:
    """Save the model, score it if training finished, and write the card and the record."""
    config = inputs.config
    # The training loop counts targets, which are examples here.
    stats = replace(result.stats, tokens=None, tokens_per_second=None)
    record = replace(
        record, status=result.status, training=stats, curve=result.curve, validation_curve=result.validation_curve
    )
    if result.status == "diverged" and stats.kept_step is None:
        record.save(config.directory)
        return record
    inputs.model.eval()
    if getattr(inputs.model, "token_scores", None) is not None and result.status == "finished":
        add_token_scores(inputs)
    write_model(inputs, None, [])
    if result.status == "finished" and inputs.splits["test"]:
        classifier = wrap_classifier(inputs.model, inputs.tokenizer)
        baseline = fit_baseline(inputs.splits)
        record.classification = {
            split: score_classifier(classifier, examples, inputs.splits["train"], baseline)
            for split in ("validation", "test")
            if (examples := inputs.held_out(split))
        }
    save_with_card(config.directory, record, config.metadata_overrides)
    return record


def execute_classifier_run(config: RunConfig, splits: dict[str, list[Example]]) -> RunRecord:
    """Start, resume or extend the run. Only the main process touches its directory, and the others wait for it."""
    check_loggers(config.recipe.report_to)
    with preserve_rng_state(), ExitStack() as lock:
        run_on_main_process(lambda: lock.enter_context(lock_directory(config.directory)))
        previous_record = run_on_main_process(lambda: read_existing_run(config.directory))
        require_same_run(config, previous_record)
        torch.manual_seed(config.seed)
        inputs, data = prepare_classifier_training(config, splits)
        if previous_record and previous_record.data and previous_record.data.fingerprint != data.fingerprint:
            raise UsageError(f"{config.directory} holds a run on different examples; choose another `out`")
        run_on_main_process(lambda: cache_splits(splits))
        if finished_record := run_on_main_process(lambda: get_finished_record(inputs, previous_record)):
            return finished_record
        counts = ", ".join(f"{len(examples):,} {split}" for split, examples in splits.items())
        log_info(f"{inputs.model.config.num_labels} labels; examples: {counts}")
        checkpoint = run_on_main_process(lambda: prepare_resume(inputs, previous_record) if previous_record else None)
        running_record = create_record(inputs, data, previous_record)
        run_on_main_process(lambda: running_record.save(config.directory))
        result = run_training(inputs, checkpoint)
        record = run_on_main_process(lambda: finalize_classifier_run(inputs, running_record, result))
    if result.interruption is not None:
        raise result.interruption
    return record
