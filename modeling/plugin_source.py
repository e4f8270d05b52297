"""Extracts the code that a researcher's own classes need from their file. Checkpoints do not carry this module."""

import ast
import symtable
from pathlib import Path
from types import ModuleType

from .remote_code import PACKAGE, add_shipped_source, get_flat_name, is_shipped


def find_read_globals(scope: symtable.SymbolTable) -> set[str]:
    """Return the globals that `scope` reads. A function's parameters and locals shadow globals of the same name."""
    is_function = isinstance(scope, symtable.Function)
    read_names = {
        name.get_name()
        for name in scope.get_symbols()
        if name.is_referenced() and (name.is_global() or not is_function)
    }
    return read_names.union(*map(find_read_globals, scope.get_children()))


def find_changed_globals(node: ast.stmt, scope: symtable.SymbolTable, variables: set[str]) -> set[str]:
    """Return the globals that `node` binds or assigns into, and those of `variables` on which it calls a method."""
    changed = {name.get_name() for name in scope.get_symbols() if name.is_assigned() or name.is_imported()}
    for inner in () if isinstance(node, ast.ClassDef | ast.FunctionDef) else ast.walk(node):
        is_store = isinstance(inner, ast.Attribute | ast.Subscript) and not isinstance(inner.ctx, ast.Load)
        root = inner.value.func if isinstance(inner, ast.Expr) and isinstance(inner.value, ast.Call) else inner
        is_call = root is not inner and isinstance(root, ast.Attribute)
        while isinstance(root, ast.Attribute | ast.Subscript):
            root = root.value
        if isinstance(root, ast.Name) and (is_store or is_call) and root.id in variables:
            changed.add(root.id)
    return changed


def select_needed_statements(
    module: ModuleType, tree: ast.Module, classes: set[str]
) -> tuple[list[ast.stmt], set[str]]:
    """Return the statements that `classes` depend on, and the names that they use.

    The rest of the file, such as its `slmzoo.register` call or a script with local paths, is not shipped.
    """
    variables = {name for name, value in vars(module).items() if not isinstance(value, ModuleType)}
    statements = []
    for node in tree.body:
        if not (isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)):
            scope = symtable.symtable(ast.unparse(node), "<statement>", "exec")
            statements.append((node, find_changed_globals(node, scope, variables), find_read_globals(scope)))
    needed = {*classes, "annotations"}
    resolved = set()
    while needed != resolved:
        resolved = set(needed)
        needed.update(*(read for _, changed, read in statements if changed & resolved))
    return [node for node, changed, _ in statements if changed & needed], needed


def flatten_imports(node: ast.ImportFrom, module: ModuleType, needed: set[str], sources: dict[str, str]) -> str:
    """Rewrite `from slmzoo import Block` as an import from the checkpoint's own files."""
    lines = []
    for alias in node.names:
        name = alias.asname or alias.name
        if name in needed:
            defining_module = getattr(getattr(module, name), "__module__", str(node.module))
            if not is_shipped(defining_module):
                raise ValueError(f"{module.__file__}: the model uses {name}, which checkpoints do not carry")
            add_shipped_source(defining_module, sources)
            lines.append(f"from .{get_flat_name(defining_module)} import {ast.unparse(alias)}")
    return "\n".join(lines)


def add_custom_source(module: ModuleType, classes: set[str], sources: dict[str, str]) -> None:
    source = Path(str(module.__file__)).read_text(encoding="utf-8-sig")
    statements, needed = select_needed_statements(module, ast.parse(source), classes)
    lines = source.split("\n")
    parts = []
    for node in statements:
        if isinstance(node, ast.Import) and any(alias.name.partition(".")[0] == PACKAGE for alias in node.names):
            raise ValueError(f"{module.__file__}: write `from slmzoo import NAME` for the names that the model uses")
        if isinstance(node, ast.ImportFrom) and str(node.module).partition(".")[0] == PACKAGE:
            parts.append(flatten_imports(node, module, needed, sources))
        else:
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            parts.append("\n".join(lines[first - 1 : node.end_lineno]))
    sources[f"{get_flat_name(module.__name__)}.py"] = "\n\n".join(parts) + "\n"
