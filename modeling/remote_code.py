"""Writes a model's own source into its checkpoint, as the flat files that Transformers loads."""

import re
import sys
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path

PACKAGE = "slmzoo"
SHIPPED_PACKAGES = ("modeling", "configuration")
RELATIVE_IMPORT = re.compile(r"^from (\.[\w.]+) import", re.MULTILINE)


def is_shipped(module: str) -> bool:
    """Return whether a module is one of the zoo's own that checkpoints carry, in the package or in a checkpoint."""
    return module.startswith(("transformers_modules.", *(f"{PACKAGE}.{directory}." for directory in SHIPPED_PACKAGES)))


def has_source(cls: type) -> bool:
    """Return False for a class that was defined in a notebook or at a prompt."""
    return Path(getattr(sys.modules[cls.__module__], "__file__", None) or "").is_file()


def get_flat_name(module: str) -> str:
    """Map `slmzoo.modeling.mor` to `modeling_mor`, and a plugin's `echo.py` to `modeling_custom_echo`."""
    if not is_shipped(module):
        return "modeling_custom_" + re.sub(r"\W", "_", Path(str(sys.modules[module].__file__)).stem)
    package, _, name = module.rpartition(".")
    return f"{package.rpartition('.')[2]}_{name}" if module.startswith(PACKAGE) else name


def add_shipped_source(module: str, sources: dict[str, str]) -> None:
    """Add the source of `module`, and of all that it imports, by file name."""
    file_name = f"{get_flat_name(module)}.py"
    loaded = sys.modules[module]

    def flatten(match: re.Match[str]) -> str:
        imported = resolve_name(match[1], loaded.__package__)
        add_shipped_source(imported, sources)
        return f"from .{get_flat_name(imported)} import"

    if file_name not in sources:
        sources[file_name] = ""
        sources[file_name] = RELATIVE_IMPORT.sub(flatten, Path(str(loaded.__file__)).read_text(encoding="utf-8"))


def collect_flat_sources(classes: dict[str, type]) -> dict[str, str]:
    """Return the sources by file name. Raise ValueError for code that a checkpoint cannot carry."""
    sources: dict[str, str] = {}
    for module in {cls.__module__ for cls in classes.values()}:
        if is_shipped(module):
            add_shipped_source(module, sources)
        else:
            import_module(f"{PACKAGE}.modeling.plugin_source").add_custom_source(
                sys.modules[module], {cls.__name__ for cls in classes.values()}, sources
            )
    return sources


def write_code(directory: Path, classes: dict[str, type]) -> dict[str, str]:
    """Write the source of the classes, given by Auto class name, and return the `auto_map`."""
    sources = collect_flat_sources(classes)
    directory.mkdir(parents=True, exist_ok=True)
    for name, source in sources.items():
        (directory / name).write_text(source, encoding="utf-8", newline="\n")
    return {auto: f"{get_flat_name(cls.__module__)}.{cls.__name__}" for auto, cls in classes.items()}
