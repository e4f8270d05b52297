"""`slmzoo data`."""

from ..preprocessing.config import PREPARATION_VERSION
from ..preprocessing.dataset_builder import DatasetReport, TextDatasetBuilder
from ..preprocessing.reader import DatasetReader
from ..preprocessing.sources import DataArgument, to_sources
from ..presets.registry import get_preset
from ..runtime.errors import UsageError
from ..training.overrides import Overrides, apply_overrides
from ..training.preset import Preset

# A Hub dataset may be endless.
STREAMED_DOCUMENTS = 10_000


def inspect_data(
    data: DataArgument, *, preset: str | Preset = "sprint", recipe: str = "fast", set: Overrides | None = None
) -> DatasetReport:
    """Report what a run would read and how it would split it, without training.

    Args:
        data: The sources, as for `train`.
        preset: The preset whose reading rules apply.
        recipe: "fast" or "published".
        set: Recipe fields. A Hub dataset is read up to 10,000 documents, unless this has `max_documents`.

    Returns:
        The files, split sizes, duplicates, scripts and a few documents.

    Raises:
        UsageError: If a source cannot be read.
    """
    resolved_preset = get_preset(preset)
    sources = to_sources(data)
    overrides = dict(set or {})
    if "max_tokens" in overrides:
        raise UsageError("Counting tokens needs the run's tokenizer; limit the reading with max_documents")
    if any(source.is_hub for source in sources):
        overrides.setdefault("max_documents", STREAMED_DOCUMENTS)
    resolved_recipe, _ = apply_overrides(resolved_preset.recipe(recipe, "small"), resolved_preset.model_type, overrides)
    with DatasetReader(sources, resolved_preset.is_list) as reader:
        builder = TextDatasetBuilder(reader, resolved_recipe, resolved_preset.is_list, PREPARATION_VERSION)
        for _ in builder.training():
            pass
    return builder.survey
