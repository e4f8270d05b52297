"""Dataclasses as stored data and as documented settings."""

import inspect
import re
from dataclasses import fields, is_dataclass
from typing import Any


class ItemAccessMixin:
    """Adds item access to a dataclass's fields: `score["bits_per_byte"]`."""

    def __getitem__(self, name: str) -> Any:
        if name not in vars(self):
            raise KeyError(name)
        return getattr(self, name)


def from_json[Value](kind: type[Value], content: object) -> Value:
    """Build nested dataclasses from parsed JSON. Raise ValueError if `content` does not match `kind`."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_python(content)


def get_field_docs(cls: type) -> dict[str, str]:
    """Return the comment above each field, in the class or in a base class."""
    docs: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        try:
            source = inspect.getsource(owner) if is_dataclass(owner) else ""
        except (OSError, TypeError):  # A class from a notebook has no source.
            continue
        for comment, name in re.findall(r"(?m)((?:^    #.*\n)+)    (\w+):", source):
            docs[name] = " ".join(line.strip(" #") for line in comment.splitlines())
    return {field.name: docs.get(field.name, "") for field in fields(cls)}
