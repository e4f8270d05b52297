"""The data stage of a run: from its sources to a tokenized corpus and the record of it."""

from dataclasses import replace

from ..preprocessing.config import PREPARATION_VERSION
from ..preprocessing.hub_dataset import pin_revision
from ..preprocessing.sources import Source
from ..preprocessing.token_cache import TokenizedCorpus, build_or_load_corpus, find_corpus
from ..records.schema import DatasetInfo, SourceInfo
from ..runtime.distributed import run_on_main_process
from ..runtime.errors import UsageError
from ..runtime.formatting import format_name_list
from ..runtime.logging_utils import log_info
from .run_config import RunConfig


def get_recorded_sources(data: DatasetInfo) -> list[Source]:
    """Return the recorded sources if all are Hub datasets. A record holds no local path."""
    if not all(source.hub for source in data.sources):
        return []
    return [
        Source(
            info.name,
            info.options.get("column"),
            weight=info.weight,
            config=info.config,
            split=info.split or "train",
            revision=info.revision,
            ignore=info.options.get("ignore"),
        )
        for info in data.sources
    ]


def describe_source(source: Source) -> SourceInfo:
    options = {
        name: value
        for name, value in source.options().items()
        if name in ("column", "label", "ignore", "unit", "encoding", "format")
    }
    info = SourceInfo(source.name, source.is_hub, source.weight, source.kind, options=options)
    return replace(info, config=source.config, split=source.split, revision=source.revision) if source.is_hub else info


def build_dataset(config: RunConfig, previous_record: DatasetInfo | None = None) -> tuple[TokenizedCorpus, DatasetInfo]:
    """Return the run's tokenized corpus and its description. A resumed run must get the same tokens as before."""
    existing = previous_record or config.repeated_data
    if existing and not config.sources:
        # Only a resumed run may use the cache without sources: a repeated run's settings could change the tokens.
        if previous_record and (corpus := find_corpus(previous_record.fingerprint)):
            return corpus, previous_record
        names = format_name_list([source.name for source in existing.sources])
        raise UsageError(f"A record holds no local path, so name this run's data again with `data`: {names}")

    revisions = {info.name: info.revision for info in existing.sources if info.hub} if existing else {}

    options = {info.name: info.options for info in existing.sources} if existing else {}

    def resolve_revision(source: Source) -> str | None:
        return (
            revisions[source.name]
            if source.name in revisions and not source.revision
            else pin_revision(source).revision
        )

    pinned_revisions = run_on_main_process(lambda: [resolve_revision(source) for source in config.sources])
    sources = [
        replace(source, **options.get(source.name, {}) | source.options() | {"revision": revision})
        for source, revision in zip(config.sources, pinned_revisions, strict=True)
    ]
    version = existing.version if existing else PREPARATION_VERSION
    corpus = build_or_load_corpus(sources, config.recipe, config.tokenizer, version)
    info = corpus.token_info
    report = corpus.survey
    if previous_record and previous_record.fingerprint != info.fingerprint:
        raise UsageError(
            f"{config.directory} holds a run on different data or with another tokenizer. Choose another `out`, or "
            "continue from its model with `slmzoo finetune`."
        )
    if config.repeated_data and config.repeated_data.fingerprint != info.fingerprint:
        log_info(
            "These are not the tokens of the run that is repeated: the text, a data setting or the tokenizer differs."
        )
    if run_on_main_process(lambda: info.fingerprint) != info.fingerprint:
        raise UsageError("This node has other data than the first one; give every node the same files")
    duplicates = report.exact_copies.documents + report.near_copies.documents
    return corpus, previous_record or DatasetInfo(
        fingerprint=info.fingerprint,
        documents=info.documents,
        tokens=info.tokens,
        bytes=info.bytes,
        validation_documents=report.validation.documents,
        test_documents=report.test.documents,
        validation_bytes=report.validation.bytes,
        test_bytes=report.test.bytes,
        sources=list(map(describe_source, sources)),
        version=version,
        copies_dropped=duplicates if report.copies_dropped else 0,
    )
