"""A graph in ONNX Runtime as a Transformers model, so that `generate`, the pipeline and scoring take it."""

import threading
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache

from ...configuration.third_party_registry import add_causal_lm_name
from ...modeling.cache import CACHE_NAME, resolve_cache
from ...modeling.causal_lm import ZooCausalLMOutput
from ...modeling.cuda_graphs import has_forward_hooks
from ...modeling.forward_context import has_restarts
from ...modeling.generation import FastGenerationMixin
from ...modeling.loss import IGNORE_INDEX, shift_labels_left, sum_cross_entropy
from ...runtime.errors import UsageError
from .config import OnnxModelConfig, read_onnx_config
from .constants import GRAPH_DIRECTORY, GRAPH_FILES
from .session import OnnxSession
from .threads import limit_torch_threads


class SessionCache:
    """One session for each requested depth, since a graph has a fixed depth."""

    def __init__(self, open_at: Callable[[int | None], OnnxSession]) -> None:
        self.open_at_depth = open_at
        self.lock = threading.Lock()
        self.opened: dict[int | None, OnnxSession] = {}

    def __deepcopy__(self, _: object) -> "SessionCache":
        return self

    def open(self, depth: int | None) -> OnnxSession:
        with self.lock:
            if depth not in self.opened:
                self.opened[depth] = self.open_at_depth(depth)
            return self.opened[depth]


class OnnxForCausalLM(PreTrainedModel, FastGenerationMixin):
    config_class = OnnxModelConfig

    def __init__(self, config: OnnxModelConfig, sessions: SessionCache, precision: str) -> None:
        super().__init__(config)
        self.sessions = sessions
        self.precision = precision
        add_causal_lm_name(type(self).__name__)
        self.post_init()
        self.eval()

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32

    def get_output_embeddings(self) -> None:
        return None

    def save_pretrained(self, *_: object, **__: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        raise UsageError("A model in ONNX Runtime is for inference only. Save or export the model that it came from.")

    generate = limit_torch_threads()(FastGenerationMixin.generate)

    def next_logits(
        self, tokens: Tensor, mask: Tensor | None, positions: Tensor, cache: DynamicCache, depth: int | None
    ) -> Tensor:
        """Return the next logits without `forward`'s checks and output class, which add 10% to the latency."""
        if has_forward_hooks(self):
            return super().next_logits(tokens, mask, positions, cache, depth)
        return torch.from_numpy(self.sessions.open(depth).run(tokens, mask, positions, 1, cache)["logits"][:, -1])

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        depth: int | None = None,
        **options: object,
    ) -> ZooCausalLMOutput:
        if options.get("output_hidden_states") or options.get("output_attentions"):
            raise UsageError("A model in ONNX Runtime gives logits, and no hidden states or attention weights")
        provided = past_key_values if cache is None else cache
        cache = DynamicCache() if provided is None else provided
        resolve_cache(cache, False, self.config.count_cache_layers())
        rows, length = input_ids.shape
        past = cache.get_seq_length()
        mask = torch.ones(rows, past + length, dtype=torch.long) if attention_mask is None else attention_mask.long()
        if position_ids is None:
            position_ids = (mask.cumsum(1)[:, past:] - 1).clamp(min=0)
        if length > 1 and has_restarts(position_ids, mask[:, past:].bool()):
            raise UsageError("A model in ONNX Runtime takes one document a row, so its positions cannot start again")
        arrays = self.sessions.open(depth).run(
            input_ids, mask, position_ids.expand(rows, length), logits_to_keep, cache
        )
        outputs: dict[str, object] = {name: torch.from_numpy(array) for name, array in arrays.items()}
        if labels is not None:
            targets = shift_labels_left(labels, mask[:, past:].bool())
            target_count = (targets != IGNORE_INDEX).sum().clamp(min=1)
            outputs["loss"] = sum_cross_entropy(torch.from_numpy(arrays["logits"]), targets) / target_count
        if use_cache is not False:
            outputs[CACHE_NAME] = cache
        return ZooCausalLMOutput(**outputs)  # pyright: ignore[reportArgumentType]


def choose_graph(directory: Path, int8: bool) -> tuple[Path, str]:
    """Return the path and the precision of an export's int8 graph, or else of its most precise one."""
    present = [kind for kind, name in GRAPH_FILES.items() if (directory / GRAPH_DIRECTORY / name).is_file()]
    missing = [name for name in ("tokenizer.json", "tokenizer_config.json") if not (directory / name).is_file()]
    if missing or not present:
        missing_description = " and ".join(missing) or f"graphs in {GRAPH_DIRECTORY}/"
        raise UsageError(
            f"The ONNX export {directory} lacks its {missing_description}. Copy all of the directory, or export again."
        )
    if int8 and "int8" not in present:
        raise UsageError(f"{directory} has no int8 graph. Export the model again without `precision`.")
    precision = "int8" if int8 else present[0]
    return directory / GRAPH_DIRECTORY / GRAPH_FILES[precision], precision


def open_export(directory: Path, int8: bool) -> OnnxForCausalLM:
    config = read_onnx_config(directory)
    path, precision = choose_graph(directory, int8)
    session = OnnxSession(path)

    def open_at_depth(depth: int | None) -> OnnxSession:
        if depth not in (None, config.depth):
            raise UsageError(f"An export has its depth built in. Export the model again with `depth` {depth}.")
        return session

    config.name_or_path = str(directory)
    model = OnnxForCausalLM(config, SessionCache(open_at_depth), precision)
    if (directory / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(directory)
    return model
