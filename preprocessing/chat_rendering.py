"""Rendering a conversation with a chat template, and locating each message in the result.

Unicode noncharacters are put around each message before rendering, and removed afterwards.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from ..runtime.errors import UsageError, truncate_message
from .chat_messages import REASONING_FIELDS, ChatMessage, parse_embedded_json, to_json
from .chat_schemas import merge_consecutive_messages

NONCHARACTERS = [chr(code_point) for code_point in range(0xFDD0, 0xFDF0)]
PROBE_TEXT = "slmzoo_probe"
PROBE_QUESTION = {"role": "user", "content": "Question"}
# Character offsets, with the end excluded.
type Span = tuple[int, int]


@dataclass
class RenderedChat:
    text: str
    # Spans of text from the data, in which special tokens are not parsed.
    contents: list[Span]
    # Spans of the assistant messages that are in the loss.
    replies: list[Span]

    def get_reply_texts(self) -> list[str]:
        return [self.text[start:end] for start, end in self.replies]


class Markers(NamedTuple):
    """One marker opens a span, and the one that closes it gives its kind."""

    opening: str
    # The content of a message that is not in the loss.
    context: str
    # The content of a message that is in the loss.
    reply: str
    # A tool name or the reasoning of such a message, which the template surrounds with its own syntax.
    reply_anchor: str
    # Any other string from the data.
    literal: str

    def enclose(self, text: str, closing: str) -> str:
        """Put markers around `text`. Outer whitespace stays outside, where a template can trim it."""
        start = len(text) - len(text.lstrip())
        end = max(start, len(text.rstrip()))
        return f"{text[:start]}{self.opening}{text[start:end]}{closing}{text[end:]}"


def choose_markers(text: str) -> Markers:
    unused = [character for character in NONCHARACTERS if character not in text]
    if len(unused) < len(Markers._fields):
        raise UsageError("A message contains too many Unicode noncharacters to render")
    return Markers(*unused[: len(Markers._fields)])


def merge_spans(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def normalize_tool_call(call: object, parses_arguments: bool) -> dict[str, dict[str, object]]:
    """Convert a call to the `{"type": "function", "function": {...}}` form that templates read."""
    assert isinstance(call, Mapping)
    fields = dict(call) if isinstance(call.get("function"), Mapping) else {"type": "function", "function": call}
    function = dict(fields["function"])
    arguments = function.get("arguments") or {}
    if parses_arguments:
        function["arguments"] = parse_embedded_json(arguments)
    else:
        function["arguments"] = arguments if isinstance(arguments, str) else to_json(arguments)
    return fields | {"function": function}


class ChatRenderer:
    """Renders conversations. What the template does not render natively is passed as JSON text, or rejected."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # The text between a question and its reply, and the token that ends a reply. ChatTemplateEncoder sets both.
        self.reply_prefix = ""
        self.end_text = ""

    def apply_template(self, messages: list[dict[str, object]], tools: Sequence[object] = (), **options: bool) -> str:
        try:
            return str(self.tokenizer.apply_chat_template(messages, list(tools) or None, tokenize=False, **options))  # pyright: ignore[reportArgumentType]
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(str(message["role"]) for message in messages[:8])
            raise UsageError(
                f"The chat template rejects a conversation ({roles}): {truncate_message(error)}"
            ) from error

    def renders_probe(self, reply_fields: Mapping[str, object], tools: Sequence[object] = ()) -> bool:
        try:
            messages = [{**PROBE_QUESTION}, {"role": "assistant", "content": "Answer", **reply_fields}]
            return PROBE_TEXT in self.apply_template(messages, tools)
        except UsageError:
            return False

    @cached_property
    def renders_tools(self) -> bool:
        function = {"name": PROBE_TEXT, "description": "Probe", "parameters": {"type": "object", "properties": {}}}
        return self.renders_probe({}, [{"type": "function", "function": function}])

    @cached_property
    def parses_tool_arguments(self) -> bool | None:
        """Whether the template takes a call's arguments as an object or as JSON; None if it renders no calls."""
        call = {
            "id": "123456789",
            "function": {"name": "probe", "arguments": {"value": PROBE_TEXT}},
            "type": "function",
        }
        for parses_arguments in (True, False):
            if self.renders_probe({"content": "", "tool_calls": [normalize_tool_call(call, parses_arguments)]}):
                return parses_arguments
        return None

    @cached_property
    def reasoning_field(self) -> str | None:
        return next((name for name in REASONING_FIELDS if self.renders_probe({name: PROBE_TEXT})), None)

    def mark_special_tokens(self, value: object, markers: Markers) -> object:
        """Enclose each string inside `value` that spells a special token."""
        if isinstance(value, Mapping):
            return {key: self.mark_special_tokens(entry, markers) for key, entry in value.items()}
        if isinstance(value, list):
            return [self.mark_special_tokens(entry, markers) for entry in value]
        if isinstance(value, str) and any(token in value for token in self.special_tokens):
            return markers.enclose(value, markers.literal)
        return value

    def mark_message(self, message: ChatMessage, markers: Markers) -> dict[str, object]:
        is_target = message.role == "assistant" and message.loss_role == "target"
        anchor = markers.reply_anchor if is_target else markers.literal
        fields: dict[str, object] = {"role": message.role, "content": ""}
        if message.content or not (message.tool_calls or message.reasoning):
            fields["content"] = markers.enclose(message.content, markers.reply if is_target else markers.context)
        for name, value in message.template_fields.items():
            fields[name] = self.mark_special_tokens(value, markers)
        if message.reasoning:
            if self.reasoning_field is None:
                raise UsageError(
                    "The data has reasoning, which the model's chat template does not render. Move it into the "
                    f"content, or drop it with `data` 'SOURCE,ignore={'+'.join(REASONING_FIELDS)}'."
                )
            fields[self.reasoning_field] = markers.enclose(message.reasoning, anchor)
        calls = []
        for raw_call in message.tool_calls:
            call = normalize_tool_call(raw_call, bool(self.parses_tool_arguments))
            function = call["function"]
            function["arguments"] = self.mark_special_tokens(function["arguments"], markers)
            function["name"] = markers.enclose(str(function.get("name", "")), anchor)
            calls.append(call)
        return fields | {"tool_calls": calls} if calls else fields

    def inline_unrendered_fields(self, messages: list[ChatMessage], tools: Sequence[object]) -> list[ChatMessage]:
        """Move the tools and tool calls that the template would drop into the messages, as JSON."""
        if tools and not self.renders_tools:
            system_count = int(bool(messages) and messages[0].role == "system")
            system = merge_consecutive_messages([*messages[:system_count], ChatMessage("system", to_json(tools))])
            messages = system + messages[system_count:]
        if not any(message.tool_calls for message in messages) or self.parses_tool_arguments is not None:
            return messages
        return [
            replace(message, content=replace(message, reasoning="").to_text(), tool_calls=[]) for message in messages
        ]

    def render(
        self, messages: list[ChatMessage], for_reply: bool = False, tools: Sequence[object] = ()
    ) -> RenderedChat:
        """Render `messages`. With `for_reply`, the text ends with the opening of the next assistant message."""
        messages = self.inline_unrendered_fields(messages, tools)
        markers = choose_markers("".join(message.to_text() for message in messages) + to_json(tools))
        marked_messages = [self.mark_message(message, markers) for message in messages]
        marked_tools = [self.mark_special_tokens(tool, markers) for tool in tools if self.renders_tools]
        marked_text = self.apply_template(marked_messages, marked_tools, add_generation_prompt=for_reply)
        content_count = sum(bool(message["content"]) for message in marked_messages)
        if marked_text.count(markers.context) + marked_text.count(markers.reply) < content_count:
            roles = ", ".join(dict.fromkeys(message.role for message in messages))
            raise UsageError(f"The model's chat template leaves messages out of a conversation with the roles {roles}")
        return self.locate_spans(marked_text, markers)

    def locate_spans(self, marked_text: str, markers: Markers) -> RenderedChat:
        marker_pattern = re.compile(f"[{''.join(markers)}]")
        text = marker_pattern.sub("", marked_text)
        contents: list[Span] = []
        replies: list[Span] = []
        start = None
        context_end = 0
        for removed_count, match in enumerate(marker_pattern.finditer(marked_text)):
            offset = match.start() - removed_count
            marker = match[0]
            if marker == markers.opening:
                start = offset
                continue
            # A template that splits a message, as at </think>, may drop its opening marker.
            span = (offset if start is None else start, offset)
            contents.append(span)
            if marker == markers.reply and start is not None:
                replies.append(span)
            elif marker in (markers.reply, markers.reply_anchor):
                replies.append(self.expand_to_reply(text, span, context_end))
            elif marker == markers.context:
                context_end = offset
            start = None
        return RenderedChat(text, contents, merge_spans(replies))

    def expand_to_reply(self, text: str, span: Span, context_end: int) -> Span:
        """Return the span of the whole reply around `span`, up to its end token."""
        prefix_start = text.rfind(self.reply_prefix, context_end, span[0]) if self.reply_prefix else -1
        end = text.find(self.end_text, span[1])
        return (span[0] if prefix_start < 0 else prefix_start + len(self.reply_prefix), max(end, span[1]))
