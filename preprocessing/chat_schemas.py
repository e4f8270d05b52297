"""Conversion of conversation records to `Conversation`: message lists, instruction records and preference pairs.

Every field of a record is used, is known metadata, repeats a message, or is rejected by name.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from .chat_messages import (
    ChatMessage,
    Conversation,
    LossRole,
    RecordError,
    as_message_list,
    is_empty,
    is_message,
    normalize_fields,
    parse_content,
    parse_embedded_json,
    parse_json_list,
    parse_message,
    pop_is_rejected,
    reject_unused_fields,
)

MESSAGE_LIST_FIELDS = ("messages", "conversations", "conversation")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
PROMPT_FIELDS = ("instruction", "prompt", "question", "query")
# Appended to the prompt, in this order.
PROMPT_SUFFIX_FIELDS = ("input", "context")
REPLY_FIELDS = ("chosen", "output", "response", "completion", "answer")
PREFERENCE_METADATA = re.compile(r"(.*[_-])?(chosen|rejected)([_-](score|rating|reward|model))?|margin")


def has_conversation_fields(names: Iterable[str]) -> bool:
    """Return whether a record with these field names can hold a conversation."""
    normalized_names = {name.strip().casefold() for name in names}
    has_prompt = not normalized_names.isdisjoint((*PROMPT_FIELDS, "input"))
    has_reply = not normalized_names.isdisjoint(REPLY_FIELDS)
    return (has_prompt and has_reply) or not normalized_names.isdisjoint((*MESSAGE_LIST_FIELDS, "chosen"))


def is_conversation(record: Mapping[str, object]) -> bool:
    fields = {name.strip().casefold(): value for name, value in record.items()}
    list_fields = (*MESSAGE_LIST_FIELDS, "chosen")
    if any(as_message_list(fields.get(name)) for name in list_fields):
        return True
    has_prompt = not fields.keys().isdisjoint((*PROMPT_FIELDS, "input"))
    return has_prompt and not fields.keys().isdisjoint(REPLY_FIELDS)


def merge_consecutive_messages(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Drop empty messages and join consecutive ones of one role, because many templates require roles to alternate."""
    groups: list[list[ChatMessage]] = []
    for message in messages:
        if not message.to_text():
            continue
        previous = groups[-1][-1] if groups else None
        if (
            previous is not None
            and (previous.role, previous.loss_role) == (message.role, message.loss_role)
            and previous.template_fields == message.template_fields
            and not (previous.tool_calls or message.reasoning)
        ):
            groups[-1].append(message)
        else:
            groups.append([message])
    merged = []
    for group in groups:
        content = "\n\n".join(message.content for message in group if message.content)
        merged.append(replace(group[0], content=content, tool_calls=group[-1].tool_calls))
    return merged


def set_loss_role(messages: list[ChatMessage], loss_role: LossRole) -> list[ChatMessage]:
    """Give `loss_role` to the assistant messages that are targets."""
    return [
        replace(message, loss_role=loss_role)
        if message.role == "assistant" and message.loss_role == "target"
        else message
        for message in messages
    ]


class ConversationParser:
    """Consumes the fields of one record, so that those which remain can be rejected."""

    def __init__(self, record: Mapping[str, object], ignored_fields: Collection[str]) -> None:
        self.fields = normalize_fields(record, ignored_fields)
        self.ignored_fields = ignored_fields

    def parse_field(self, value: object, role: str) -> list[ChatMessage]:
        """Parse a list of messages, one message, or content that `role` writes."""
        if raw_messages := as_message_list([value] if is_message(value) else value):
            return [parse_message(raw_message, self.ignored_fields) for raw_message in raw_messages]
        return [] if is_empty(value) else [ChatMessage(role, parse_content(value))]

    def pop_first(self, names: Iterable[str], role: str) -> list[ChatMessage]:
        """Consume the first of `names` that the record has."""
        name = next((name for name in names if name in self.fields), None)
        return [] if name is None else self.parse_field(self.fields.pop(name), role)

    def pop_history(self) -> list[ChatMessage]:
        """Consume `history`, which holds messages or [prompt, reply] pairs."""
        history = parse_embedded_json(self.fields.pop("history", []))
        if as_message_list(history):
            return self.parse_field(history, "user")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise RecordError(f"'history' must hold messages or [prompt, reply] pairs, got {history!r:.60}")
        messages = []
        for prompt, reply in history:
            messages += [ChatMessage("user", parse_content(prompt)), ChatMessage("assistant", parse_content(reply))]
        return messages

    def pop_prompt(self) -> list[ChatMessage]:
        list_fields = [name for name in MESSAGE_LIST_FIELDS if as_message_list(self.fields.get(name))]
        if list_fields:
            return self.pop_first(list_fields, "user")
        messages = self.pop_history() + self.pop_first(PROMPT_FIELDS, "user")
        for name in PROMPT_SUFFIX_FIELDS:
            messages += self.pop_first([name], "user")
        return messages

    def pop_preference_pair(self, prompt: list[ChatMessage]) -> list[ChatMessage]:
        """Return the prompt and `chosen`. Replies in the prompt, which both answers share, are only context."""
        chosen = self.pop_first(["chosen"], "assistant")
        rejected = self.pop_first(["rejected"], "assistant")
        for name in [name for name in self.fields if PREFERENCE_METADATA.fullmatch(name)]:
            del self.fields[name]
        if chosen[0].role == "assistant":
            return set_loss_role(prompt, "context") + chosen
        # `chosen` repeats the prompt.
        if not all(any(message.content in other.content for other in chosen) for message in prompt):
            raise RecordError("'chosen' is a whole conversation, but it does not contain the record's prompt")
        shared_count = 0
        while shared_count < min(len(chosen) - 1, len(rejected)) and chosen[shared_count] == rejected[shared_count]:
            shared_count += 1
        return set_loss_role(chosen[:shared_count], "context") + chosen[shared_count:]

    def pop_exchanges(self) -> list[ChatMessage]:
        messages = self.pop_prompt()
        if "chosen" in self.fields:
            return self.pop_preference_pair(messages)
        if not messages or messages[-1].role != "assistant":
            messages += self.pop_first(REPLY_FIELDS, "assistant")
        return messages

    def is_redundant(self, value: object, messages: list[ChatMessage]) -> bool:
        """Return whether `value` only repeats what `messages` hold."""
        if isinstance(value, str) and not as_message_list(value):
            return any(value.strip() in message.content for message in messages)
        return bool(as_message_list(value)) and all(message in messages for message in self.parse_field(value, "user"))

    def parse(self) -> Conversation:
        is_preference_pair = "chosen" in self.fields
        system = self.pop_first(SYSTEM_FIELDS, "system")
        messages = self.pop_exchanges()
        if messages[: len(system)] != system:
            messages = system + messages
        tools = []
        for name in ("tools", "functions"):
            tools += parse_json_list(self.fields.pop(name, []), name)
        is_rejected = pop_is_rejected(self.fields)
        unused_names = [name for name, value in self.fields.items() if not self.is_redundant(value, messages)]
        reject_unused_fields(unused_names, "the record")
        if is_rejected:
            messages = set_loss_role(messages, "rejected")
        return Conversation(merge_consecutive_messages(messages), tools, is_preference_pair)


def parse_conversation(record: Mapping[str, object], ignored_fields: Collection[str] = ()) -> Conversation:
    """Convert a record for which `is_conversation` holds.

    Args:
        record: The fields of one JSON object or table row.
        ignored_fields: Case-folded names of record and message fields to drop.

    Raises:
        RecordError: If a field would be lost or has an unsupported value.
    """
    return ConversationParser(record, ignored_fields).parse()
