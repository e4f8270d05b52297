"""The names that `import slmzoo` offers."""

import ast
import inspect
from pathlib import Path

import pytest
import slmzoo
from slmzoo.cli.arguments import name_flags
from slmzoo.modeling.registry import CLASSES

PUBLIC_NAMES = set(dir(slmzoo)) - {"UsageError", "__version__"}
FUNCTION_NAMES = sorted(name for name in PUBLIC_NAMES if inspect.isfunction(getattr(slmzoo, name)))


def test_dir_lists_every_builtin_model_class():
    assert {name for name, cls in CLASSES.items() if cls.__module__.startswith("slmzoo.")} <= PUBLIC_NAMES


def test_type_checkers_see_same_names_and_no_getattr():
    module = ast.parse(Path(slmzoo.__file__).read_text())
    (branch,) = (node for node in module.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    assert {alias.asname for node in branch.body for alias in node.names} == PUBLIC_NAMES
    assert [node.name for node in branch.orelse] == ["__getattr__"]


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_public_function_documents_arguments_and_result(name):
    function = getattr(slmzoo, name)
    signature = inspect.signature(function)
    assert ("Args:" in function.__doc__) == bool(signature.parameters)
    assert signature.return_annotation is None or "Returns:" in function.__doc__ or "Yields:" in function.__doc__
    if name != "stream":  # It refers to `generate`.
        assert all(f"{parameter}:" in function.__doc__ for parameter in signature.parameters)


def test_name_flags_replaces_only_parameters_that_have_flags():
    assert name_flags("Give `max_steps` or `minutes`, not `norm`") == "Give --max-steps or --minutes, not `norm`"
