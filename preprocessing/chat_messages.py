"""Typed chat messages, and parsing them from the message formats in common use.

Every field of a message is used, is known metadata, or is rejected by name.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..runtime.errors import UsageError

CONTENT_FIELDS = ("content", "value", "text", "parts")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Passed to the chat template unchanged.
TEMPLATE_FIELDS = ("name", "tool_call_id")
# Each flag with the value that keeps a reply in the loss.
LOSS_FLAGS = {
    "weight": True,
    "label": True,
    "kto_tag": True,
    "train": True,
    "training": True,
    "loss": True,
    "masked": False,
}
FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
METADATA_FIELD = re.compile(
    r"(.*[ _.-])?(id|ids|idx|uuid|index|key|hash|url|path|file|filename|date|time|timestamp|source|dataset|subset|split"
    r"|category|categories|topic|domain|task|type|tags|lang|language|script|country|license|licence|author|generator"
    r"|model|model_name|version|count|length|turns?|meta|metadata|annotations|finish_reason)"
    r"|.*_at|(num|n)_.*|unnamed: \d+|parallel_tool_calls|"
)
ROLE_ALIASES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "ai", "bot", "chatbot", "model", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
TOOL_CALL_ROLES = ("function_call", "tool_call")
TEXT_PART_TYPES = ("text", "input_text", "output_text")
OTHER_PART_TYPE = re.compile(r"(input_)?(image|audio|video|file)(_url)?|tool_use|tool_result|thinking|refusal")

# "context" is a reply that the model only conditions on. "rejected" is one that the data marks as bad.
type LossRole = Literal["target", "context", "rejected"]


class RecordError(UsageError):
    """A record cannot be read. The reader adds the source and the line number."""


@dataclass(frozen=True)
class ChatMessage:
    role: str
    content: str
    loss_role: LossRole = "target"
    tool_calls: list[object] = field(default_factory=list)
    reasoning: str = ""
    template_fields: dict[str, str] = field(default_factory=dict)

    def to_text(self) -> str:
        """Join the reasoning, the content and the JSON of the tool calls."""
        parts = [self.reasoning, self.content, to_json(self.tool_calls) if self.tool_calls else ""]
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Conversation:
    messages: list[ChatMessage]
    tools: list[object] = field(default_factory=list)
    is_preference_pair: bool = False

    @cached_property
    def text(self) -> str:
        """The conversation as one plain document, without the replies that are marked as bad."""
        parts = [to_json(self.tools)] if self.tools else []
        parts += [message.to_text() for message in self.messages if message.loss_role != "rejected"]
        return "\n\n".join(parts)

    def describe_exclusions(self) -> Iterator[str]:
        if self.is_preference_pair:
            yield "preference pairs, of which only 'chosen' is trained on"
        if any(message.loss_role == "rejected" for message in self.messages):
            yield "replies marked as bad are not trained on"


type Document = str | Conversation


def get_text(document: Document) -> str:
    return document if isinstance(document, str) else document.text


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | Mapping) and not value)


def parse_embedded_json(value: object) -> object:
    """Parse a string that holds a JSON object or a list of objects, as table cells do. Return other values as given."""
    if isinstance(value, str) and re.match(r"\s*(\[\s*[{\[\]]|\{)", value):
        with suppress(ValueError):
            return json.loads(value)
    return value


def is_message(value: object) -> bool:
    return isinstance(value, Mapping) and ("role" in value or ("from" in value and "value" in value))


def as_message_list(value: object) -> list[Mapping[str, object]] | None:
    """Return `value` as a non-empty list of raw messages, or None if it is anything else."""
    value = parse_embedded_json(value)
    return value if isinstance(value, list) and value and all(map(is_message, value)) else None


def normalize_fields(record: Mapping[str, object], ignored_fields: Collection[str]) -> dict[str, object]:
    """Return the non-empty fields of `record` that are not in `ignored_fields`, by case-folded name."""
    fields = {}
    for original_name, value in record.items():
        name = str(original_name).strip().casefold()
        if name in ignored_fields or is_empty(value):
            continue
        if name in fields:
            raise RecordError(f"two fields are called {name!r}")
        fields[name] = value
    return fields


def reject_unused_fields(names: Collection[str], owner: str) -> None:
    if unused_names := [name for name in names if not METADATA_FIELD.fullmatch(name)]:
        raise RecordError(
            f"{owner} has fields that would not be trained on: {', '.join(map(repr, unused_names))}. Merge them into "
            f"the messages, or drop them with `data` 'SOURCE,ignore={'+'.join(unused_names)}'"
        )


def pop_is_rejected(fields: dict[str, object]) -> bool:
    """Remove the loss flags from `fields`, and return whether any of them marks the reply as bad."""
    is_rejected = False
    for name in fields.keys() & LOSS_FLAGS.keys():
        value = fields.pop(name)
        text_value = str(value).strip().casefold()
        # A numeric label may be a class index.
        is_numeric_label = name == "label" and text_value not in ("true", "false")
        if text_value not in FLAG_VALUES or is_numeric_label:
            accepted = "true or false" if name == "label" else "0, 1, true or false"
            raise RecordError(
                f"{name!r} must be {accepted}, got {value!r:.60}. To train on every reply, add ignore={name}"
            )
        is_rejected |= FLAG_VALUES[text_value] != LOSS_FLAGS[name]
    return is_rejected


def get_part_text(part: object) -> str | None:
    """Return the text of a content part, or None if `part` is other data."""
    if part is None or isinstance(part, str):
        return part or ""
    if not isinstance(part, Mapping):
        return None
    fields = {name: value for name, value in part.items() if not is_empty(value)}
    part_type = str(fields.pop("type", ""))
    if OTHER_PART_TYPE.fullmatch(part_type):
        raise RecordError(f"a message has a part of type {part_type!r}, and only text parts can be trained on")
    if part_type in TEXT_PART_TYPES:
        texts = [parse_content(fields.pop(name)) for name in CONTENT_FIELDS if name in fields]
        reject_unused_fields(fields, "a text part")
        return "\n".join(texts)
    return parse_content(fields["text"]) if not part_type and fields.keys() == {"text"} else None


def parse_content(value: object) -> str:
    """Convert a string, a list of text parts, or any other JSON value to a message's text."""
    parts = value if isinstance(value, list) else [value]
    texts = [get_part_text(part) for part in parts]
    if None in texts:
        return to_json(value)
    return "\n".join(filter(None, texts))


def parse_json_list(value: object, name: str) -> list[object]:
    """Return the tool definitions or tool calls in the field `name` as a list of objects."""
    value = parse_embedded_json(value)
    entries = value if isinstance(value, list) else [value]
    if not all(isinstance(entry, Mapping) for entry in entries):
        raise RecordError(f"{name!r} must hold JSON objects, got {value!r:.60}")
    return list(entries)


def parse_message(raw_message: Mapping[str, object], ignored_fields: Collection[str]) -> ChatMessage:
    """Parse a message in the OpenAI, ShareGPT or Gemini format."""
    if raw_message.keys().isdisjoint((*CONTENT_FIELDS, "tool_calls", "function_call")):
        raise RecordError("a message has no field 'content'")
    fields = normalize_fields(raw_message, ignored_fields)
    roles = [str(fields.pop(name)).strip().casefold() for name in ("role", "from") if name in fields]
    if not roles:
        raise RecordError("a message has an empty 'role'")
    role = ROLE_ALIASES.get(roles[0], roles[0])
    content = "\n".join(parse_content(fields.pop(name)) for name in CONTENT_FIELDS if name in fields)
    tool_calls = []
    if role in TOOL_CALL_ROLES:
        tool_calls += parse_json_list(content, role)
        role = "assistant"
        content = ""
    for name in ("tool_calls", "function_call"):
        tool_calls += parse_json_list(fields.pop(name, []), name)
    reasoning = "\n".join(parse_content(fields.pop(name)) for name in REASONING_FIELDS if name in fields)
    template_fields = {name: str(fields.pop(name)) for name in TEMPLATE_FIELDS if name in fields}
    # Exporters set the weight of every prompt to 0, which says nothing about its quality.
    is_rejected = pop_is_rejected(fields) and role == "assistant"
    reject_unused_fields(fields, "a message")
    return ChatMessage(role, content, "rejected" if is_rejected else "target", tool_calls, reasoning, template_fields)
