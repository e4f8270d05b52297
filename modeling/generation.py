"""A fast loop for greedy and sampled `generate` calls.

It runs the model's own forward pass with Transformers' logits processors and stopping criteria. Other kinds of call use
Transformers' loop.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList, TopKLogitsWarper
from transformers.cache_utils import DynamicCache

from .cache import preallocate_cache
from .cuda_graphs import acquire_graph_runner, has_forward_hooks, release_graph_runner, should_use_graph

SUPPORTED_ARGUMENTS = {
    *("input_ids", "attention_mask", "position_ids", "depth", "tokenizer", "streamer"),
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
}
UNSUPPORTED_SETTINGS = (
    *("return_dict_in_generate", "is_assistant", "prefill_chunk_size", "cache_implementation", "token_healing"),
    *("output_attentions", "output_hidden_states", "penalty_alpha", "guidance_scale"),
)
# Transformers' own default.
DEFAULT_NEW_TOKENS = 20
# These read the scores and not which tokens they belong to, so they may see the top k alone.
TOKEN_AGNOSTIC_PROCESSORS = (
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
    transformers.LogitNormalization,
)


def compute_argmax(scores: Tensor) -> Tensor:
    # NumPy's search is vectorized, and torch's is not.
    if scores.is_cpu:
        return torch.from_numpy(scores.float().numpy().argmax(-1, keepdims=True))
    return scores.argmax(-1, keepdim=True)


def build_sampler(
    processors: LogitsProcessorList, sampled: bool, generator: torch.Generator | None = None
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function from the input ids and the logits to each row's next token [batch, 1]."""
    position = next((index for index, entry in enumerate(processors) if type(entry) is TopKLogitsWarper), None)
    pre_processors = processors
    post_processors = []
    top_k = None
    if position is not None and all(type(entry) in TOKEN_AGNOSTIC_PROCESSORS for entry in processors[position + 1 :]):
        pre_processors = processors[:position]
        post_processors = processors[position + 1 :]
        top_k = processors[position].top_k

    def select_token(tokens: Tensor, scores: Any) -> Tensor:
        for processor in pre_processors:
            scores = processor(tokens, scores)
        candidates = None
        if top_k:
            scores, candidates = scores.topk(min(top_k, scores.shape[-1]))
        for processor in post_processors:
            scores = processor(tokens, scores)
        selected = scores.softmax(-1).multinomial(1, generator=generator) if sampled else compute_argmax(scores)
        return selected if candidates is None else candidates.gather(1, selected)

    return select_token


@contextmanager
def disable_onednn() -> Iterator[None]:
    """Disable oneDNN, whose CPU kernels are up to twice as slow as torch's own for one token."""
    backend: Any = torch.backends.mkldnn
    was_enabled = backend.enabled
    backend.enabled = False
    try:
        yield
    finally:
        # Writing back False could leave it disabled permanently when two threads overlap.
        if was_enabled:
            backend.enabled = True


def select_kernels(tokens: Tensor) -> AbstractContextManager[None]:
    return disable_onednn() if tokens.numel() == 1 and tokens.is_cpu else nullcontext()


class DecodeState:
    """Feeds a model its prompt and then one token at a time, with a cache that is allocated once."""

    @torch.inference_mode()
    def __init__(self, model: Any, prompt: Tensor, limit: int, arguments: dict[str, Any]) -> None:
        self.model = model
        self.limit = limit
        self.depth = arguments.get("depth")
        self.done = 0
        mask = arguments.get("attention_mask")
        positions = arguments.get("position_ids")
        self.real = torch.ones(len(prompt), limit, dtype=torch.bool, device=prompt.device)
        if mask is not None:
            self.real[:, : prompt.shape[1]] = mask
        self.padded = not self.real.all()
        default_positions = (self.real[:, : prompt.shape[1]].cumsum(1) - 1).clamp(min=0)
        self.positions: Tensor = default_positions if positions is None else positions.expand_as(default_positions)
        # The tokens and positions that were fed, for as long as a graph may fail.
        self.history: list[tuple[Tensor, Tensor]] = []
        self.graph = None
        self.cache = self.create_eager_cache()
        if should_use_graph(model, limit - prompt.shape[1]) and not has_forward_hooks(model):
            self.graph = acquire_graph_runner(model, len(prompt), limit, self.depth)
            self.graph.start(self.real[:, : prompt.shape[1]])
            self.cache = self.graph.cache

    def create_eager_cache(self) -> DynamicCache:
        return preallocate_cache(self.model.config.count_cache_layers(self.depth), self.limit)

    def logits(self, tokens: Tensor, mask: Tensor | None, positions: Tensor) -> Tensor:
        return self.model.next_logits(tokens, mask, positions, self.cache, self.depth)

    @torch.inference_mode()
    def feed(self, tokens: Tensor) -> Tensor:
        past = self.done
        self.done = self.done + tokens.shape[1]
        if past:
            self.positions = self.positions[:, -1:] + 1
        if self.graph is not None and not self.graph.is_checked:
            self.history.append((tokens, self.positions))
        if self.graph is not None and past:
            if (logits := self.graph.run(self.logits, tokens, self.positions, past)) is not None:
                return logits
            # The whole history is fed again, into a cache that the graph has not touched.
            self.graph = None
            self.cache = self.create_eager_cache()
            tokens, self.positions = (torch.cat(parts, 1) for parts in zip(*self.history, strict=True))
        return self.logits(tokens, self.real[:, : self.done] if self.padded else None, self.positions)

    def close(self) -> None:
        if self.graph is not None:
            release_graph_runner(self.model, self.graph)


def run_decode_loop(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    stream_to: Any = None,
    **arguments: Any,
) -> Tensor:
    """Run the fast loop. The signature is that of `generate`'s `custom_generate`."""
    # A caller's own stopping rule may replace that of max_length.
    limit = min(stopping_criteria.max_length or generation_config.max_length, model.config.max_position_embeddings)
    decode_state = DecodeState(model, input_ids, limit, arguments)
    select_token = build_sampler(logits_processor, bool(generation_config.do_sample))
    eos_token_ids = [criterion.eos_token_id for criterion in stopping_criteria if hasattr(criterion, "eos_token_id")]
    # The loop itself counts the length.
    criteria: list[Callable[..., Tensor]] = [
        criterion
        for criterion in stopping_criteria
        if type(criterion) is not transformers.MaxLengthCriteria or criterion.max_length < limit
    ]
    pad_token_id = generation_config.pad_token_id
    if pad_token_id is None and eos_token_ids and len(eos_token_ids[0]):
        pad_token_id = int(eos_token_ids[0][0])
    needs_padding = len(input_ids) > 1 and bool(eos_token_ids)
    finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
    next_ids = input_ids
    if stream_to is not None:
        stream_to.put(input_ids.cpu())
    while input_ids.shape[1] < limit and not finished.all():
        next_ids = select_token(input_ids, decode_state.feed(next_ids).to(input_ids.device, torch.float32, copy=True))
        if needs_padding and pad_token_id is not None:
            next_ids = next_ids.masked_fill(finished[:, None], pad_token_id)
        input_ids = torch.cat([input_ids, next_ids], 1)
        if stream_to is not None:
            stream_to.put(next_ids[:, 0].cpu())
        for criterion in criteria:
            finished |= criterion(input_ids, None)
    decode_state.close()
    if stream_to is not None:
        stream_to.end()
    return input_ids


def clamp_generation_length(context: int, prompt_length: int, settings: GenerationConfig) -> dict[str, int]:
    """Return the setting that stops generation at the end of the context, if the call would go past it."""
    if prompt_length >= context:
        raise ValueError(f"The prompt has {prompt_length} tokens, which fills this model's context of {context}")
    if settings.max_new_tokens is None and settings.max_length is not None:
        return {"max_length": context} if settings.max_length > context else {}
    capacity = context - prompt_length
    return {"max_new_tokens": capacity} if (settings.max_new_tokens or DEFAULT_NEW_TOKENS) > capacity else {}


class FastGenerationMixin(GenerationMixin):
    """Adds the fast loop to `generate`. Transformers detects a generating model by this name's suffix."""

    def next_logits(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor, cache: DynamicCache, depth: int | None
    ) -> Tensor:
        """Return the logits [batch, vocab_size] of the next token."""
        with select_kernels(tokens):
            output = self(tokens, mask, positions, cache=cache, depth=depth, logits_to_keep=1, return_dict=True)  # pyright: ignore[reportCallIssue]
        return output.logits[:, -1]

    def merge_generation_config(
        self: Any, provided: GenerationConfig | None, arguments: dict[str, Any]
    ) -> GenerationConfig:
        """Return the model's generation config, overridden by `provided` and then by `arguments`."""
        settings = copy.copy(self.generation_config)
        if provided is not None:
            vars(settings).update({name: value for name, value in vars(provided).items() if value is not None})
        vars(settings).update({name: value for name, value in arguments.items() if hasattr(settings, name)})
        return settings

    def can_use_fast_decode(self: Any, prompt: Tensor, settings: GenerationConfig, arguments: dict[str, Any]) -> bool:
        provided = {name for name, value in arguments.items() if value is not None and not hasattr(settings, name)}
        mask = arguments.get("attention_mask")
        # PEFT's prompt tuning and the like change each step's inputs through this method.
        prepare = getattr(self.prepare_inputs_for_generation, "__func__", None)
        return (
            provided <= SUPPORTED_ARGUMENTS
            and settings.get_generation_mode() in ("greedy_search", "sample")
            and not any(getattr(settings, name, None) for name in UNSUPPORTED_SETTINGS)
            and settings.use_cache is not False
            and (mask is None or mask.shape == prompt.shape)
            and (not settings.stop_strings or "tokenizer" in provided)
            and prepare is vars(GenerationMixin)["prepare_inputs_for_generation"]
            # Sharded processes must all take the same number of steps, which Transformers' loop ensures.
            and not (torch.distributed.is_available() and torch.distributed.is_initialized())
            and "custom_generate" in inspect.signature(vars(GenerationMixin)["generate"]).parameters
        )

    def generate(  # pyright: ignore[reportIncompatibleMethodOverride]
        self: Any,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run Transformers' `generate`, stopping at the end of the context and using the fast loop where possible."""
        settings = self.merge_generation_config(generation_config, kwargs)
        prompts = (kwargs.get("inputs_embeds"), inputs, kwargs.get("input_ids"))
        prompt = next((tensor for tensor in prompts if tensor is not None), None)
        length = 1 if prompt is None else prompt.shape[1]
        overrides: dict[str, object] = {
            **clamp_generation_length(self.config.max_position_embeddings, length, settings)
        }
        if prompt is not None and not args and self.can_use_fast_decode(prompt, settings, kwargs):
            # A custom loop is given neither the streamer nor the tokenizer.
            kwargs["custom_generate"] = partial(run_decode_loop, stream_to=kwargs.pop("streamer", None))
            tokenizer = kwargs.pop("tokenizer", None)
            if settings.stop_strings:
                criterion = transformers.StopStringCriteria(tokenizer, settings.stop_strings)
                kwargs["stopping_criteria"] = StoppingCriteriaList(
                    [*(kwargs.get("stopping_criteria") or []), criterion]
                )
                kwargs["stop_strings"] = None
        if overrides and generation_config is not None:
            generation_config = copy.deepcopy(generation_config)
            vars(generation_config).update(overrides)
            overrides = {name: value for name, value in overrides.items() if name in kwargs}
        return super().generate(inputs, generation_config, *args, **kwargs | overrides)  # pyright: ignore[reportAttributeAccessIssue]
