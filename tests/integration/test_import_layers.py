"""The package's layout."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
# A directory may import those before it.
ORDER = re.findall(r"(?m)^\| `(\w+)/` \|", (ROOT / "docs/code.md").read_text(encoding="utf-8"))


def test_code_docs_list_every_package():
    assert len(ORDER) == 15 and {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(ORDER)


def test_imports_point_one_way():
    for index, directory in enumerate(ORDER):
        for path in (ROOT / directory).rglob("*.py"):
            package = ".".join(("slmzoo", *path.parent.relative_to(ROOT).parts))
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.level:
                    target = resolve_name("." * node.level + (node.module or ""), package).split(".")[1:]
                    if target:
                        assert target[0] in ORDER[: index + 1], f"{path} imports {target[0]}"
                    else:
                        assert [alias.name for alias in node.names] == ["__version__"], path
