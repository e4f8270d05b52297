"""`checkpoint.pt`: one file, replaced atomically, so that a kill or a full disk leaves the previous checkpoint."""

import itertools
import pickle
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..records.run_directory import CHECKPOINT_FILE
from ..records.run_record import to_json_dict
from ..runtime.atomic_io import stage_directory, translate_write_errors
from ..runtime.dataclass_utils import from_json
from ..runtime.errors import UsageError
from .state import TrainingState

# Version 2 adds the EMA weights, and version 3 the round and the teachers.
CHECKPOINT_VERSION = 3
StateDict = dict[str, Tensor]


@dataclass
class Checkpoint:
    weights: StateDict
    best_weights: StateDict | None
    # None at the start of a round.
    optimizer: dict[str, Any] | None
    # fp16's loss scale.
    scaler: dict[str, Any] | None
    progress: TrainingState
    average: StateDict | None = None
    # The final weights of each earlier round.
    teachers: list[StateDict] = field(default_factory=list)

    def save(self, directory: Path) -> None:
        state = vars(self) | {"format_version": CHECKPOINT_VERSION, "progress": to_json_dict(self.progress)}
        with (
            stage_directory(directory) as staging,
            translate_write_errors(directory, "the last checkpoint is unharmed"),
        ):
            torch.save(state, staging / CHECKPOINT_FILE)


def copy_trainable_state(model: nn.Module) -> StateDict:
    """Return a copy of what training changes: trainable weights and running statistics."""
    state_keys = model.state_dict().keys()
    buffers = ((name, buffer) for name, buffer in model.named_buffers() if name in state_keys)
    trainable = ((name, weight) for name, weight in model.named_parameters() if weight.requires_grad)
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in itertools.chain(trainable, buffers)}


def read_checkpoint(directory: Path) -> Checkpoint | None:
    path = directory / CHECKPOINT_FILE
    if not path.exists():
        return None
    corruption_error = UsageError(f"{path} is damaged. Restore it from a copy, or train into another `out`.")
    try:
        # torch writes a checksum for each tensor, and does not look at it when loading.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise corruption_error
        state = torch.load(path, map_location="cpu", weights_only=True)
        if state.pop("format_version") > CHECKPOINT_VERSION:
            raise UsageError(f"{path} was written by a newer slmzoo; upgrade to resume it")
        return Checkpoint(**state | {"progress": from_json(TrainingState, state["progress"])})
    except UsageError:
        raise
    except (
        RuntimeError,
        EOFError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise corruption_error from error
