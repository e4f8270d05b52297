"""From text, token ids or messages to a validated prompt."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from ..preprocessing.chat_messages import ChatMessage
from ..preprocessing.chat_template import ChatTemplateEncoder, get_chat_encoder
from ..preprocessing.tokenization import encode_prompt, get_eos_token_id, require_alphabet
from ..runtime.errors import UsageError
from .capabilities import get_capabilities
from .loading import ModelAndTokenizer
from .sampling import SamplingParams
from .token_healing import find_healing_candidates

NO_TEMPLATE = "has no chat template. `slmzoo finetune MODEL --data chats.jsonl` teaches it to chat"


class ContextLengthError(UsageError):
    """A prompt leaves no room in the context."""


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    eos_token_ids: frozenset[int]
    # What the parameters and the context allow.
    max_new_tokens: int
    suppresses_first_eos: bool = False
    # By count, the tokens that may replace that many final ones. Empty if the prompt is not healed.
    healing_candidates: dict[int, list[int]] = field(default_factory=dict)


class PromptEncoder:
    def __init__(self, model_and_tokenizer: ModelAndTokenizer) -> None:
        self.model, self.tokenizer = model_and_tokenizer
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise UsageError("Generation needs a tokenizer.json, which this model lacks")
        self.max_length = get_capabilities(self.model).max_length
        self.vocab_size = self.model.config.get_text_config().vocab_size
        self.is_list = get_capabilities(self.model).is_list
        configured_ids = self.model.generation_config.eos_token_id
        eos_token_ids = configured_ids if isinstance(configured_ids, list) else [configured_ids]
        eos_token_ids = [*eos_token_ids, get_eos_token_id(self.tokenizer)]
        self.eos_token_ids = frozenset(token_id for token_id in eos_token_ids if token_id is not None)

    @cached_property
    def chat_format(self) -> ChatTemplateEncoder | None:
        return get_chat_encoder(self.tokenizer)

    def require_chat_format(self) -> ChatTemplateEncoder:
        if not self.tokenizer.chat_template:
            raise UsageError(f"This model {NO_TEMPLATE}, and it can continue a text as it is.")
        return self.chat_format or ChatTemplateEncoder(self.tokenizer)  # The constructor raises with the reason.

    def encode_ids(self, token_ids: list[int], params: SamplingParams) -> Prompt:
        """Validate `token_ids`, which are used as they are."""
        # Scoring clients count on one generated token, which a full context can still predict.
        capacity = self.max_length - len(token_ids) + params.scores_prompt
        if len(token_ids) > self.max_length or (capacity == 0 and params.max_new_tokens != 0):
            raise ContextLengthError(
                f"The prompt has {len(token_ids):,} tokens, which fills this model's context of {self.max_length:,}"
            )
        if not token_ids:
            raise UsageError("A prompt needs a token")
        for name, ids in (("prompt", token_ids), ("logit_bias", params.logit_bias)):
            if not all(0 <= token_id < self.vocab_size for token_id in ids):
                raise UsageError(f"{name}: token ids must be from 0 to {self.vocab_size - 1}")
        max_new_tokens = capacity if params.max_new_tokens is None else min(capacity, params.max_new_tokens)
        return Prompt(token_ids, self.eos_token_ids, max_new_tokens)

    def encode_text(self, text: str, params: SamplingParams) -> Prompt:
        """Encode `text` after the start token. A text whose tokens are scored is neither prefixed nor healed."""
        if self.is_list:
            require_alphabet(self.tokenizer, text)
        token_ids = encode_prompt(self.tokenizer, text, add_start_token=not (params.scores_prompt and text))
        prompt = replace(self.encode_ids(token_ids, params), suppresses_first_eos=not text)
        if not params.token_healing or params.scores_prompt or self.is_list:
            return prompt
        return replace(prompt, healing_candidates=find_healing_candidates(self.tokenizer, token_ids))

    def tokenize_messages(self, messages: list[ChatMessage]) -> list[int]:
        """Return the ids up to the start of the next reply, or to the end of a trailing assistant message."""
        chat_encoder = self.require_chat_format()
        if messages[-1].role != "assistant":
            rendered = chat_encoder.render(messages, for_reply=True)
        else:
            rendered = chat_encoder.render(messages)
            content = messages[-1].content
            whitespace = content[len(content.rstrip()) :]
            end = rendered.replies[-1][1]
            # A template may trim the message.
            rendered.text = rendered.text[: end + len(whitespace) * rendered.text.startswith(whitespace, end)]
        return chat_encoder.encode([rendered])[0].ids.tolist()

    def encode_messages(self, messages: list[ChatMessage], params: SamplingParams) -> Prompt:
        prompt = self.encode_ids(self.tokenize_messages(messages), params)
        reply_end = self.require_chat_format().end
        eos_token_ids = self.eos_token_ids if reply_end is None else self.eos_token_ids | {reply_end}
        is_continuation = messages[-1].role == "assistant" and bool(messages[-1].content)
        return replace(prompt, eos_token_ids=eos_token_ids, suppresses_first_eos=not is_continuation)

    def truncate_history(
        self, system: list[ChatMessage], messages: list[ChatMessage], params: SamplingParams
    ) -> list[ChatMessage]:
        """Drop the oldest exchanges of `messages` until the reply has room."""
        capacity = min(params.max_new_tokens or 0, self.max_length // 2)
        while len(messages) > 1 and len(self.tokenize_messages(system + messages)) + capacity > self.max_length:
            messages = messages[2:]
        return messages
