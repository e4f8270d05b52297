"""`slmzoo export`."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from ..conversion.export import add_transformers_4_keys, to_stock, write_onnx_export, write_transformers_export
from ..inference.classifier import load_model_or_classifier
from ..inference.loading import ModelName, check_vocab_size, is_classifier, load_tokenizer
from ..inference.onnx import require_onnx_runtime
from ..inference.onnx.constants import GRAPH_FILES
from ..modeling.hub_upload import remove_local_paths
from ..runtime.atomic_io import require_empty, stage_directory
from ..runtime.errors import UsageError

# The precisions that each format takes.
PRECISIONS = {"transformers": (), "gguf": ("f16", "q8_0", "f32"), "onnx": tuple(GRAPH_FILES)}


def check_options(format: str, target: Path, precision: str | None, skip_cleaning: bool, depth: int | None) -> None:
    if format not in PRECISIONS:
        raise UsageError(f"format must be transformers, gguf or onnx, not {format!r}")
    if precision is not None and precision not in PRECISIONS[format]:
        choices = ", ".join(PRECISIONS[format])
        raise UsageError(
            f"For {format}, precision must be one of {choices}"
            if choices
            else "`precision` applies to GGUF and ONNX only"
        )
    if skip_cleaning and format != "gguf":
        raise UsageError("`skip_cleaning` applies to GGUF only")
    if depth is not None and format != "onnx":
        raise UsageError("`depth` applies to ONNX only")
    if format == "onnx":
        require_onnx_runtime()
    if format != "gguf":
        require_empty(target)
    elif target.exists():
        raise UsageError(f"{target} exists; choose another `out`")
    elif find_spec("gguf") is None:
        raise UsageError("GGUF export needs the gguf package: pip install gguf")


def export(
    model: ModelName,
    format: str,
    out: str | os.PathLike[str],
    *,
    precision: str | None = None,
    skip_cleaning: bool = False,
    depth: int | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Export a model for another runtime.

    Args:
        model: A directory or a Hub id.
        format: "transformers" for a stock class without remote code, "gguf" for llama.cpp and Ollama, or "onnx".
        out: An empty directory, or for GGUF a new file.
        precision: For ONNX, "f32", "int8" or "int4"; the default is the first two. For GGUF, "f16", "q8_0" or "f32".
        skip_cleaning: For GGUF, omit the tokenizer's normalizer.
        depth: For ONNX, the recursion depth to fix.
        trust_remote_code: Allow a model that brings its own code.

    Returns:
        `out`, as a path.

    Raises:
        UsageError: If the format cannot express the model exactly, or `out` is in use.
    """
    target = Path(out)
    check_options(format, target, precision, skip_cleaning, depth)
    if is_classifier(model) and (format != "onnx" or depth):
        raise UsageError(f"{model} is a classifier, which exports to ONNX only, and without `depth`")
    loaded_model = load_model_or_classifier(model, trust_remote_code)
    stock = None if format == "onnx" else to_stock(loaded_model)
    if stock and format == "gguf":
        from ..conversion.export_gguf import write_gguf

        check_vocab_size(loaded_model, tokenizer := load_tokenizer(model, trust_remote_code))
        with stage_directory(target.parent) as staging:
            write_gguf(stock, tokenizer, staging / target.name, precision or "f16", skip_cleaning)
        return target
    if format == "transformers" and not hasattr(loaded_model, "to_stock"):
        raise UsageError(f"This {loaded_model.config.model_type} model is a stock class already")
    # Only the card and license are copied from the source directory, so no training data can leak.
    with stage_directory(target) as staging:
        if stock is None:
            write_onnx_export(loaded_model, model, staging, precision, depth, trust_remote_code)
        else:
            write_transformers_export(loaded_model, stock, model, staging, trust_remote_code)
        remove_local_paths(staging)
        add_transformers_4_keys(staging)
        if Path(model, "LICENSE").is_file():
            shutil.copyfile(Path(model, "LICENSE"), staging / "LICENSE")
    return target
