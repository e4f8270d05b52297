"""Ties a record's metrics to the weights that they were measured on."""

from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open

from ..runtime.errors import UsageError
from .run_record import RECORD_FILE, RunRecord, read_record


def hash_weight_files(directory: Path) -> tuple[str, int]:
    """Return a digest of the weight files that does not depend on sharding, and the number of values stored."""
    unsharded_path = directory / "model.safetensors"
    digests = {}
    value_count = 0
    for path in [unsharded_path] if unsharded_path.exists() else directory.glob("model-*.safetensors"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118
                    tensor = file.get_tensor(name)
                    digests[name] = xxhash.xxh3_128_hexdigest(tensor.flatten().view(torch.uint8).numpy())
                    value_count += tensor.numel()
        except SafetensorError as error:
            raise UsageError(f"{path} is damaged: {error}") from error
    return xxhash.xxh3_128_hexdigest(repr(sorted(digests.items())).encode()), value_count


def hash_parameters(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for weight in model.parameters():
        digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def read_verified_record(directory: Path) -> RunRecord:
    """Return the directory's record after checking its weights digest, or an empty record if the model has none."""
    digest, value_count = hash_weight_files(directory)
    if value_count and not (directory / RECORD_FILE).exists():
        return RunRecord("unknown", parameters=value_count, weights_digest=digest)
    record = read_record(directory)
    if record.status == "running":
        raise UsageError(f"The run in {directory} has not ended; finish it or stop it with Ctrl-C first")
    if value_count and record.weights_digest != digest:
        raise UsageError(
            f"The weights in {directory} are not those that its {RECORD_FILE} describes, so its metrics do not "
            f"apply. Move {RECORD_FILE} elsewhere to continue without them."
        )
    return record
