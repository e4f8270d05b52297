"""One run, from its config to a finished directory. Each stage returns a value, which this module records."""

from contextlib import ExitStack
from dataclasses import replace

from ..cards.update import save_with_card
from ..evaluation.sample_generation import choose_example
from ..inference.training_data import find_training_corpora
from ..records.run_directory import lock_directory, read_existing_run
from ..records.run_record import RunRecord
from ..records.schema import DatasetInfo
from ..runtime.distributed import run_on_main_process
from ..runtime.logging_utils import log_info
from ..runtime.state_isolation import preserve_rng_state
from .checkpoints import Checkpoint
from .data_loading import build_dataset
from .finalize import calibrate_run, evaluate_run, get_training_sketch, score_base_model, write_model
from .resume import create_record, get_finished_record, prepare_resume, require_same_run
from .run_config import RunConfig
from .run_trainer import check_loggers
from .setup import TrainingInputs, prepare_training
from .training_session import TrainResult, run_training


def report_export_formats(inputs: TrainingInputs) -> None:
    """Say before training if the model will have no stock equivalent, which GGUF and vLLM need."""
    convert_to_stock = getattr(inputs.model, "to_stock", None)
    if inputs.config.base or inputs.config.tokenizer.is_list or convert_to_stock is None:
        return
    try:
        convert_to_stock()
    except ValueError:
        log_info("This model exports to ONNX only. For GGUF (llama.cpp, Ollama), vLLM or a stock class, train gdr-b.")


def start_run(
    inputs: TrainingInputs, data: DatasetInfo, previous_record: RunRecord | None
) -> tuple[RunRecord, Checkpoint | None]:
    """Mark the directory as running. Return its record, and the checkpoint to resume from."""
    checkpoint = prepare_resume(inputs, previous_record) if previous_record else None
    record = create_record(inputs, data, previous_record)
    log_info(f"{record.parameters:,} parameters, {len(inputs.corpus.tokens):,} training tokens")
    report_export_formats(inputs)
    if inputs.config.base and not record.base_scores:
        record = replace(record, base_scores=score_base_model(inputs, inputs.config.base))
    record.save(inputs.config.directory)
    return record, checkpoint


def finalize_run(inputs: TrainingInputs, record: RunRecord, result: TrainResult) -> RunRecord:
    """Save the model, evaluate it if training finished, and write the card and the record."""
    config = inputs.config
    record = replace(
        record,
        status=result.status,
        training=result.stats,
        curve=result.curve,
        validation_curve=result.validation_curve,
    )
    if result.status == "diverged" and result.stats.kept_step is None:
        record.save(config.directory)
        return record
    sketch = get_training_sketch(inputs)
    corpora = find_training_corpora(record) if config.base else [inputs.corpus]
    inputs.model.eval()
    if result.status == "finished":
        calibrate_run(inputs)
    # The model is saved first, so that it survives a failure in evaluation.
    write_model(inputs, sketch, corpora or [inputs.corpus])
    if result.status == "finished":
        evaluation = evaluate_run(inputs, sketch, corpora, draws_samples=not record.samples_erased)
        record = replace(
            record,
            scores=record.scores | evaluation.scores,
            training=replace(result.stats, forward_flops_per_token=evaluation.forward_flops_per_token),
            samples=evaluation.samples,
            repetition=evaluation.repetition,
        )
    if record.example is None and not record.samples_erased and not inputs.corpus.is_chat:
        record = replace(record, example=choose_example(inputs.tokenizer, inputs.corpus, config.tokenizer.is_list))
    save_with_card(config.directory, record, config.metadata_overrides)
    return record


def execute_run(config: RunConfig) -> RunRecord:
    """Start, resume or extend the run. Only the main process touches its directory, and the others wait for it."""
    check_loggers(config.recipe.report_to)
    with preserve_rng_state(), ExitStack() as lock:
        run_on_main_process(lambda: lock.enter_context(lock_directory(config.directory)))
        previous_record = run_on_main_process(lambda: read_existing_run(config.directory))
        require_same_run(config, previous_record)

        corpus, data = build_dataset(config, previous_record.data if previous_record else None)
        log_info(corpus.survey.line())
        if config.recipe.held_out and not data.test_documents:
            log_info("Nothing could be held out, since all of the text is repeated, so this run has no score.")
        inputs = prepare_training(config, corpus)
        if finished_record := run_on_main_process(lambda: get_finished_record(inputs, previous_record)):
            return finished_record
        running_record, checkpoint = run_on_main_process(lambda: start_run(inputs, data, previous_record))
        result = run_training(inputs, checkpoint)
        record = run_on_main_process(lambda: finalize_run(inputs, running_record, result))
    if result.interruption is not None:
        raise result.interruption
    return record
