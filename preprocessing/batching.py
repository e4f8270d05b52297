"""Documents in batches of a bounded size."""

from collections.abc import Iterable, Iterator


def batch_by_characters(documents: Iterable[str], chars: int = 2**21) -> Iterator[list[str]]:
    """Yield batches that are large enough to keep every core encoding, and small enough to bound memory."""
    batch: list[str] = []
    size = 0
    for text in documents:
        batch.append(text)
        if (size := size + len(text) + 16) >= chars:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def take_characters(documents: Iterable[str], chars: int) -> list[str]:
    """Return the first whole documents that make up about `chars` characters."""
    return next(batch_by_characters(documents, chars), [])
