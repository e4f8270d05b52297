"""From a preset's name, a config file or an earlier record to a run's config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ..preprocessing.sources import DataArgument
from ..records.run_directory import read_existing_run
from ..records.run_record import RECORD_FILE, RunRecord, read_record_file
from ..runtime.distributed import run_on_main_process
from ..runtime.errors import UsageError
from ..training.preset import Preset
from ..training.pretrain import TrainOptions, resolve_pretrain_config
from ..training.run_config import RunConfig
from .registry import DEFAULT_PRESET, get_preset
from .toml_config import merge_options, read_options


def read_run_to_repeat(config: Path) -> RunRecord:
    path = config / RECORD_FILE if config.is_dir() else config
    if not path.is_file():
        raise UsageError(f"`config` {config}: no such file")
    record = read_record_file(path)
    if record.kind != "trained" or record.settings is None:
        raise UsageError(f"{path} is not the record of a `slmzoo train` run")
    return record


def resolve_train_config(
    preset: str | Preset | None = None, data: DataArgument | None = None, **options: Any
) -> RunConfig:
    """Resolve the config of a pretraining run. The arguments are those of `slmzoo.train`."""
    explicit = {
        name: value for name, value in (options | {"preset": preset, "data": data}).items() if value is not None
    }
    callbacks = explicit.pop("callbacks", ())
    config = explicit.pop("config", None)
    previous_record = None
    previous_directory = None
    if config is not None and (Path(config).is_dir() or Path(config).suffix.lower() == ".json"):
        previous_record = read_run_to_repeat(Path(config))
        previous_directory = Path(config) if Path(config).is_dir() else Path(config).parent
    elif config is not None:
        explicit = merge_options(read_options(Path(config)), explicit)
    has_directory = "out" in explicit
    if not has_directory and not explicit.get("dry_run"):
        raise UsageError("Name the run's directory with `out`")
    out = Path(explicit.pop("out", ""))
    if previous_record is None and has_directory:
        previous_record = run_on_main_process(lambda: read_existing_run(out))
        previous_directory = out
    name = explicit.pop("preset", None) or (
        previous_record and previous_record.settings and previous_record.settings.preset
    )
    if not name and "data" not in explicit:
        raise UsageError("Name your text with `data`, or a preset that `slmzoo list` shows")
    run_config = resolve_pretrain_config(
        get_preset(name or DEFAULT_PRESET), TrainOptions(**explicit), out, previous_record, previous_directory
    )
    run_config = replace(run_config, callbacks=callbacks)
    if (
        previous_record
        and previous_record.data
        and previous_directory != out
        and {source.name for source in run_config.sources} <= {info.name for info in previous_record.data.sources}
    ):
        run_config = replace(run_config, repeated_data=previous_record.data)
    return run_config
