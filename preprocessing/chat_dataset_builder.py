"""From conversations to held-out splits and training tokens. Unlike a document, a conversation is never divided."""

import json
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ..runtime.errors import UsageError
from .batching import batch_by_characters
from .chat_messages import ChatMessage, Conversation, Document, get_text
from .chat_rendering import RenderedChat
from .chat_template import ChatTemplateEncoder
from .config import DataConfig
from .dataset_builder import DatasetBuilder, compute_script_fractions, track_documents
from .hash_set import FrozenHashSet, isin_sorted, sort_unique
from .reader import DatasetReader
from .shingles import compute_shingles
from .splits import DatasetSplits, get_document_key, split_by_count

PLAIN_TEXT_HINT = "`set` conversations=text trains on all of it as plain text"
STREAM_SAMPLE_BYTES = 2**27
STANDARD_ROLES = ("system", "user", "assistant", "tool")


def contains_conversations(first_documents: list[Document], chat_encoder: ChatTemplateEncoder | None) -> bool:
    """Return whether any source starts with a conversation, or with text already rendered by the model's template."""
    return any(
        isinstance(document, Conversation) or (chat_encoder and chat_encoder.parse(document))
        for document in first_documents
    )


def serialize_document(document: Document) -> str:
    """Return one string, so that conversations are sampled and keyed as documents are.

    The split of a stored run depends on it, so a field appears only where it differs from its default.
    """
    if isinstance(document, str):
        return json.dumps(document, ensure_ascii=False)
    defaults = vars(ChatMessage("", ""))
    messages = [
        {name: value for name, value in vars(message).items() if name == "content" or value != defaults[name]}
        for message in document.messages
    ]
    content = {"messages": messages, "tools": document.tools} if document.tools else messages
    return json.dumps(content, ensure_ascii=False, default=str)


def deserialize_document(serialized: str) -> Document:
    content = json.loads(serialized)
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        content = {"messages": content, "tools": []}
    return Conversation([ChatMessage(**fields) for fields in content["messages"]], content["tools"])


def hash_long_passages(texts: list[str]) -> np.ndarray:
    """Return the shingles of texts that are long enough to have any. Short replies, such as "Yes.", recur naturally."""
    shingles = compute_shingles(texts)
    return shingles.hashes[shingles.hashes != shingles.keys[shingles.owners]]


class ChatDatasetBuilder(DatasetBuilder):
    """Splits conversations by count, and leaves out of the scores those whose replies occur in training."""

    def __init__(self, reader: DatasetReader, settings: DataConfig) -> None:
        super().__init__(reader, settings)
        self.sample = [get_text(deserialize_document(serialized)) for serialized in self.splits.sample]
        self.survey.scripts = compute_script_fractions(self.sample)
        # Hashes of the held-out replies' passages that also occur in the training data.
        self.leaked = np.zeros(0, np.uint64)

    def draw_splits(self) -> DatasetSplits:
        serialized_documents = track_documents(map(serialize_document, self.documents()), "Reading")
        sample = self.sample_documents(serialized_documents, STREAM_SAMPLE_BYTES if self.reader.is_streamed else None)
        return split_by_count(sample, self.settings.held_out)

    def documents(self) -> Iterator[Document]:
        return self.reader.read_documents(None, self.settings.min_chars, self.settings.max_chars)

    def held_out(self, chat_encoder: ChatTemplateEncoder, split: str) -> list[RenderedChat]:
        """Return the split's conversations whose replies share no long passage with training. Call this after
        `training`.
        """
        texts = self.splits.test if split == "test" else self.splits.validation
        chats = [chat for text in texts if (chat := render_document(chat_encoder, deserialize_document(text))).replies]
        excluded = self.leaked
        if split == "validation":  # The weights are chosen on it, so it must not hold the test replies either.
            test_replies = [reply for chat in self.held_out(chat_encoder, "test") for reply in chat.get_reply_texts()]
            excluded = sort_unique(np.concatenate([excluded, hash_long_passages(test_replies)]))
        if not self.splits_by_content or not len(excluded):
            return chats
        return [chat for chat in chats if not isin_sorted(hash_long_passages(chat.get_reply_texts()), excluded).any()]

    def iterate_training_documents(self) -> Iterator[str]:
        """Yield the serialized training conversations."""
        for index, document in enumerate(self.documents()):
            self.survey.read.add(get_text(document))
            serialized = serialize_document(document)
            if get_document_key(index, serialized, self.splits_by_content) not in self.splits.held_out_keys:
                yield serialized

    def training(self, chat_encoder: ChatTemplateEncoder) -> Iterator[list[RenderedChat]]:
        """Yield batches of training conversations. Only exact duplicates are dropped, since many share a long
        instruction.
        """
        held_out_chats = [
            render_document(chat_encoder, deserialize_document(text))
            for text in self.splits.validation + self.splits.test
        ]
        held_out_passages = FrozenHashSet(
            hash_long_passages([reply for chat in held_out_chats for reply in chat.get_reply_texts()])
        )
        seen_keys: set[int] = set()
        for batch in batch_by_characters(islice(self.iterate_training_documents(), self.settings.max_documents), 2**19):
            retained = []
            for serialized in batch:
                document = deserialize_document(serialized)
                if (key := get_document_key(0, serialized, True)) in seen_keys:
                    self.survey.exact_copies.add(get_text(document))
                if key not in seen_keys or not self.settings.drop_copies:
                    retained.append(document)
                seen_keys.add(key)
            texts = [get_text(document) for document in retained]
            self.duplicate_detector.find(compute_shingles(texts))
            passages = hash_long_passages(texts)
            self.leaked = sort_unique(np.concatenate([self.leaked, passages[held_out_passages.contains(passages)]]))
            yield [render_document(chat_encoder, document) for document in retained]


def render_document(chat_encoder: ChatTemplateEncoder, document: Document) -> RenderedChat:
    if isinstance(document, Conversation):
        # An unknown role may be the assistant's, whose replies would then be left out of the loss.
        if unknown_roles := sorted({message.role for message in document.messages} - {*STANDARD_ROLES}):
            raise UsageError(
                f"A conversation has the roles {unknown_roles}. Rename them to {', '.join(STANDARD_ROLES)}, "
                f"or {PLAIN_TEXT_HINT}."
            )
        return chat_encoder.render(document.messages, tools=document.tools)
    if (chat := chat_encoder.parse(document)) is None:
        raise UsageError(
            f"The data mixes conversations with other text, such as {document[:60]!r}. "
            f"Separate them, or {PLAIN_TEXT_HINT}."
        )
    return chat
