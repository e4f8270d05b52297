"""OpenAI's response bodies."""

import secrets
import time
from collections.abc import Sequence

from starlette.responses import JSONResponse

from ..inference.request_state import OutputToken, RequestState
from .served_model import ServedModel

Json = dict[str, object]
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
# JSON has no infinity. OpenAI writes this for a token of probability 0.
MIN_LOGPROB = -9999.0


def make_error_body(status: int, message: str, code: str | None = None, param: str | None = None) -> Json:
    return {
        "error": {
            "message": message,
            "type": ERROR_TYPES.get(status, "invalid_request_error"),
            "param": param,
            "code": code,
        }
    }


def make_error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> JSONResponse:
    return JSONResponse(make_error_body(status, message, code, param), status)


def clamp_logprob(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > MIN_LOGPROB else MIN_LOGPROB


class CompletionResponseBuilder:
    """The response to one request, whole or in chunks."""

    prefix = "cmpl"
    object_name = "text_completion"
    chunk_object_name = "text_completion"

    def __init__(self, served: ServedModel, requests: Sequence[RequestState], choices_per_prompt: int) -> None:
        self.served = served
        self.requests = requests
        self.choices_per_prompt = choices_per_prompt
        self.head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": served.name}
        # The characters that each choice has been sent, once it has been sent anything.
        self.sent: dict[int, int] = {}

    def format_token(self, token: int, prompt_byte_count: int) -> str:
        """Return a token's text, with a partial character in OpenAI's `bytes:` notation."""
        content = self.served.get_token_bytes(token)[prompt_byte_count:]
        try:
            return content.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in content)

    def build_logprobs(self, choice_index: int, tokens: list[OutputToken]) -> Json:
        offsets = []
        offset = self.sent.get(choice_index, 0)
        for token in tokens:
            offsets.append(offset)
            offset += len(token.text)
        return {
            "tokens": [
                self.format_token(token.id, token.prompt_byte_count) for token in tokens if token.id is not None
            ],
            "token_logprobs": [clamp_logprob(token.logprob) for token in tokens],
            "top_logprobs": [
                None
                if token.logprob is None
                else {
                    self.format_token(other, token.prompt_byte_count): clamp_logprob(logprob)
                    for other, logprob in token.top_logprobs
                }
                for token in tokens
            ],
            "text_offset": offsets,
        }

    def build_content(self, choice_index: int, text: str, is_chunk: bool) -> Json:
        return {"text": text}

    def build_choice(self, choice_index: int, tokens: list[OutputToken], is_chunk: bool) -> Json:
        text = "".join(token.text for token in tokens)
        logprobs = None
        if self.requests[choice_index].params.top_logprobs is not None:
            logprobs = self.build_logprobs(choice_index, [token for token in tokens if token.id is not None])
        choice = {
            "index": choice_index,
            **self.build_content(choice_index, text, is_chunk),
            "logprobs": logprobs,
            "finish_reason": tokens[-1].finish_reason,
        }
        self.sent[choice_index] = self.sent.get(choice_index, 0) + len(text)
        return choice

    def build_usage(self) -> Json:
        prompt_tokens = sum(len(request.prompt.token_ids) for request in self.requests[:: self.choices_per_prompt])
        completion_tokens = sum(len(request.output_ids) for request in self.requests)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        }

    def build_response(self, tokens: list[list[OutputToken]]) -> Json:
        choices = [
            self.build_choice(choice_index, choice_tokens, False) for choice_index, choice_tokens in enumerate(tokens)
        ]
        return {**self.head, "object": self.object_name, "choices": choices, "usage": self.build_usage()}

    def build_chunk(self, choice_index: int, tokens: list[OutputToken]) -> Json:
        return {
            **self.head,
            "object": self.chunk_object_name,
            "choices": [self.build_choice(choice_index, tokens, True)],
        }

    def build_usage_chunk(self) -> Json:
        return {**self.head, "object": self.chunk_object_name, "choices": [], "usage": self.build_usage()}


class ChatResponseBuilder(CompletionResponseBuilder):
    prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_object_name = "chat.completion.chunk"

    def build_logprob_entry(self, token: int, logprob: float | None) -> Json:
        return {
            "token": self.format_token(token, 0),
            "logprob": clamp_logprob(logprob),
            "bytes": [*self.served.get_token_bytes(token)],
        }

    def build_logprobs(self, choice_index: int, tokens: list[OutputToken]) -> Json:
        entries = [
            self.build_logprob_entry(token.id, token.logprob)
            | {"top_logprobs": [self.build_logprob_entry(*other) for other in token.top_logprobs]}
            for token in tokens
            if token.id is not None and not token.is_eos
        ]
        return {"content": entries}

    def build_content(self, choice_index: int, text: str, is_chunk: bool) -> Json:
        message = {"content": text} if choice_index in self.sent else {"role": "assistant", "content": text}
        return {"delta" if is_chunk else "message": message}
