"""Tracing a model to ONNX, and running the result."""

import os
from importlib.util import find_spec

from ...runtime.errors import UsageError

# ONNX Runtime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def require_onnx_runtime() -> None:
    """Raise UsageError unless ONNX Runtime and the exporter's libraries are installed."""
    if missing := [name for name in ("onnxruntime", "onnxscript", "onnx_ir") if find_spec(name) is None]:
        raise UsageError(
            f"ONNX exports and int8 need {', '.join(missing)}. ONNX Runtime has no build for Python 3.15, "
            "so install slmzoo under Python 3.14 to use them."
        )
