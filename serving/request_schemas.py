"""OpenAI's request bodies. A field that the server could not honor is rejected, and never skipped."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from ..inference.sampling import SEED_COUNT, SamplingParams
from ..preprocessing.chat_messages import ChatMessage
from ..runtime.errors import UsageError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
StopString = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Count = Annotated[StrictInt, Field(ge=0)]
LogprobCount = Annotated[StrictInt, Field(ge=0, le=MAX_LOGPROBS)]
EmptyList = Annotated[list[object], Field(max_length=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StrictRequestModel(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: object) -> object:
        """Drop null fields, which clients send for options that they leave unset."""
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class StreamOptions(StrictRequestModel):
    include_usage: bool = False
    include_obfuscation: bool = False


class BaseRequest(StrictRequestModel):
    model: str
    max_tokens: Count | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    temperature: float | None = None
    top_p: float = 1.0
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=MAX_STOP_STRINGS)] = []
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These three are not OpenAI's. As in vLLM, a top_k of -1 keeps all tokens.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    token_healing: bool = True
    # These cannot change the answer.
    user: str = ""
    safety_identifier: str = ""
    service_tier: str = ""
    store: bool = False
    metadata: dict[str, object] = {}
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""

    def to_sampling_params(self) -> SamplingParams:
        return SamplingParams(
            max_new_tokens=self.max_tokens,
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=None if self.seed is None else self.seed % SEED_COUNT,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            token_healing=self.token_healing,
        )


class CompletionRequest(BaseRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] = ""
    logprobs: LogprobCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def to_sampling_params(self) -> SamplingParams:
        return replace(super().to_sampling_params(), top_logprobs=self.logprobs, echo=self.echo)

    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        prompt_list = [prompt for prompt in self.prompt if not isinstance(prompt, int)]
        if len(prompt_list) * self.n > MAX_CHOICES:
            raise UsageError(f"A request may ask for at most {MAX_CHOICES} choices over all of its prompts")
        return prompt_list or [[token for token in self.prompt if isinstance(token, int)]]


class TextContentPart(BaseModel):
    type: Literal["text"]
    text: str


class RequestMessage(StrictRequestModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextContentPart]
    name: str = ""
    tool_calls: EmptyList = []
    # These cannot change the answer.
    id: str = ""
    annotations: list[object] = []
    cache_control: dict[str, object] = {}

    def to_chat_message(self) -> ChatMessage:
        role = "system" if self.role == "developer" else self.role
        text = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return ChatMessage(role, text, template_fields={"name": self.name} if self.name else {})


class ResponseFormat(StrictRequestModel):
    type: Literal["text"] = "text"


class ChatCompletionRequest(BaseRequest):
    messages: Annotated[list[RequestMessage], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: LogprobCount = 0
    response_format: ResponseFormat = ResponseFormat()
    tools: EmptyList = []
    # Without tools, these cannot change the answer.
    tool_choice: Literal["none", "auto"] = "none"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = ["text"]

    def to_sampling_params(self) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise UsageError("top_logprobs needs logprobs to be true")
        return replace(
            super().to_sampling_params(),
            max_new_tokens=self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )


class SuggestionRequest(StrictRequestModel):
    model: str
    prompt: str = ""
    n: StrictInt = 3


class ClassificationRequest(StrictRequestModel):
    model: str
    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)]
