"""Tokenizing conversations with a chat template. Only the template writes control tokens; content stays text."""

import copy
import re
from dataclasses import dataclass
from itertools import chain

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ..runtime.errors import UsageError
from .chat_messages import ChatMessage
from .chat_rendering import ChatRenderer, RenderedChat
from .tokenization import encode_texts, get_private_backend

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
# ChatML, which llama.cpp and Ollama support. The `generation` block marks the tokens in TRL's loss.
DEFAULT_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass
class TokenizedChat:
    ids: np.ndarray
    # True at the tokens of each reply and at the one that ends it.
    is_target: np.ndarray


def ensure_chat_template(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Return `tokenizer` if it has a chat template, and otherwise a copy with the default template and its tokens."""
    if tokenizer.chat_template:
        return tokenizer
    starts_with_bos = tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_tokens([TURN_START, TURN_END], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}" + DEFAULT_CHAT_TEMPLATE if starts_with_bos else DEFAULT_CHAT_TEMPLATE
    return tokenizer


class ChatTemplateEncoder(ChatRenderer):
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        super().__init__(tokenizer)
        self.backend = Tokenizer.from_str(get_private_backend(tokenizer).to_str())
        self.backend.encode_special_tokens = False
        added_tokens = tokenizer.added_tokens_decoder
        self.special = {index: token.content for index, token in added_tokens.items() if token.special}
        question = ChatMessage("user", "Question")
        rendered_chat = self.render([question, ChatMessage("assistant", "Answer")])
        rendered_prompt = self.render([question], for_reply=True)
        if not rendered_chat.replies or not rendered_prompt.contents:
            raise UsageError("The model's chat template leaves messages out")
        suffix = rendered_chat.text[rendered_chat.replies[0][1] :]
        end_ids = [
            index for index in self.backend.encode(suffix, add_special_tokens=False).ids if index in added_tokens
        ]
        # The token that ends a reply. Without one, the model could not learn to stop.
        self.end = end_ids[0] if end_ids else None
        self.end_text = added_tokens[end_ids[0]].content if end_ids else ""
        self.reply_prefix = rendered_prompt.text[rendered_prompt.contents[-1][1] :]

    def parse(self, text: str) -> RenderedChat | None:
        """Locate the replies in text that is already rendered with this template. Return None for any other text."""
        if self.end is None or not self.reply_prefix.strip():
            return None
        pattern = f"(?s){re.escape(self.reply_prefix)}(.*?)(?={re.escape(self.end_text)}|\\Z)"
        replies = [match.span(1) for match in re.finditer(pattern, text)]
        return RenderedChat(text, [], replies) if replies and self.end_text in text[replies[0][0] :] else None

    def encode_as_text(self, token: str) -> list[int]:
        """Encode a special token's spelling as text. A leading line break prevents start-of-text handling."""
        prefix_ids, ids = encode_texts(self.tokenizer, ["\n", f"\n{token}"])
        return (
            ids[len(prefix_ids) :] if ids[: len(prefix_ids)] == prefix_ids else encode_texts(self.tokenizer, [token])[0]
        )

    def encode(self, chats: list[RenderedChat]) -> list[TokenizedChat]:
        encodings = self.backend.encode_batch([chat.text for chat in chats], add_special_tokens=False)
        return [
            self.label_tokens(chat, np.array(encoding.ids, np.int64), np.array(encoding.offsets).reshape(-1, 2))
            for chat, encoding in zip(chats, encodings, strict=True)
        ]

    def label_tokens(self, chat: RenderedChat, ids: np.ndarray, offsets: np.ndarray) -> TokenizedChat:
        def find_tokens(start: int, end: int) -> slice:
            return slice(np.searchsorted(offsets[:, 1], start, "right"), np.searchsorted(offsets[:, 0], end))

        is_content = np.zeros(len(ids), bool)
        is_target = np.zeros(len(ids), bool)
        for span in chat.contents:
            is_content[find_tokens(*span)] = True
        end_positions = np.flatnonzero((ids == self.end) & ~is_content)
        for span in chat.replies:
            reply = find_tokens(*span)
            next_end_index = np.searchsorted(end_positions, reply.stop)
            is_target[
                reply.start : end_positions[next_end_index] + 1 if next_end_index < len(end_positions) else reply.stop
            ] = True
        if not any(token in chat.text[start:end] for start, end in chat.contents for token in self.special.values()):
            return TokenizedChat(ids, is_target)
        pieces = [
            self.encode_as_text(chat.text[start:end]) if is_content_token and token_id in self.special else [token_id]
            for token_id, is_content_token, (start, end) in zip(ids.tolist(), is_content, offsets, strict=True)
        ]
        return TokenizedChat(np.array([*chain(*pieces)]), is_target.repeat([*map(len, pieces)]))


def get_chat_encoder(tokenizer: PreTrainedTokenizerFast) -> ChatTemplateEncoder | None:
    """Return an encoder, or None unless the tokenizer's template renders a plain question and answer."""
    try:
        return ChatTemplateEncoder(tokenizer) if tokenizer.chat_template else None
    except UsageError:
        return None
