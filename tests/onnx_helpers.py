"""Running a model in ONNX Runtime without an export directory, and an export in Node.js."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from docs_helpers import ROOT
from slmzoo.inference.capabilities import get_context_length
from slmzoo.inference.onnx import export as writing
from slmzoo.inference.onnx.config import build_onnx_config
from slmzoo.inference.onnx.model import OnnxForCausalLM, SessionCache
from slmzoo.inference.onnx.session import OnnxSession


def export_and_load_onnx(model, directory, precisions=("f32",)):
    config = build_onnx_config(model, get_context_length(model.config))
    writing.write_graphs(model, config, None, precisions, directory)
    return [
        OnnxForCausalLM(
            config, SessionCache(lambda _, kind=kind: OnnxSession(directory / writing.GRAPH_FILES[kind])), kind
        )
        for kind in precisions
    ]


def run_node(program, source):
    """Write `source` to the path `program`, run it in its directory with Transformers.js, and return its output."""
    modules = Path(os.environ.get("SLMZOO_NODE_MODULES") or ROOT / ".venv/node/node_modules")
    if not (modules / "@huggingface/transformers").exists() or not (node := shutil.which("node")):
        pytest.skip("Transformers.js is absent; run `make node`")
    if not (program.parent / "node_modules").exists():
        (program.parent / "node_modules").symlink_to(modules)
    program.write_text(source, encoding="utf-8")
    no_python = {"PATH": "", "ORT_DISABLE_TELEMETRY": "1"}
    printed = subprocess.run([node, program], cwd=program.parent, env=no_python, capture_output=True, encoding="utf-8")
    assert printed.returncode == 0, printed.stderr[-2000:]
    return printed.stdout
