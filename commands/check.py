"""`slmzoo check`: the zoo's own test contract, run on any preset."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from ..presets.registration import load_plugin
from ..presets.registry import get_preset
from ..runtime.errors import UsageError

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"


def check(preset: str, *, plugin: Sequence[str | os.PathLike[str]] = ()) -> bool:
    """Run the test contract on a preset, in a subprocess.

    Args:
        preset: The preset's name.
        plugin: The Python files that register it.

    Returns:
        Whether every test passed.

    Raises:
        UsageError: If the preset is unknown, or the test libraries are missing.
    """
    files = [plugin] if isinstance(plugin, str | os.PathLike) else plugin
    for file in files:
        load_plugin(file)
    get_preset(preset)
    if not (find_spec("pytest") and find_spec("hypothesis")):
        raise UsageError("The contract needs its test libraries: pip install pytest hypothesis")
    plugins = os.pathsep.join(os.path.abspath(file) for file in files)
    environment = os.environ | {
        "SLMZOO_CONTRACT_PRESET": preset,
        "SLMZOO_CONTRACT_PLUGINS": plugins,
        "SLMZOO_DEVICE": "cpu",
    }
    with tempfile.TemporaryDirectory() as temp_directory:
        # An empty configuration keeps pytest from reading that of a project around the package.
        (configuration := Path(temp_directory, "pytest.ini")).touch()
        options = [
            "-q",
            "-c",
            configuration,
            f"--rootdir={TESTS_DIRECTORY}",
            f"--confcutdir={TESTS_DIRECTORY}",
            "-p",
            "no:cacheprovider",
        ]
        command = [sys.executable, "-m", "pytest", *options, TESTS_DIRECTORY / "contract"]
        return subprocess.run(command, cwd=temp_directory, env=environment).returncode == 0
