"""Scoring conversations: only the assistant's replies count, each with the token that ends it."""

from dataclasses import replace

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..modeling.loss import IGNORE_INDEX
from ..preprocessing.chat_rendering import RenderedChat
from ..preprocessing.chat_template import ChatTemplateEncoder
from ..preprocessing.contamination import ShingleSketch
from ..preprocessing.shingles import SHINGLE_LENGTH
from ..preprocessing.splits import count_utf8_bytes
from ..records.schema import EvalMetrics
from .kneser_ney import KneserNeyModel
from .perplexity import LabeledSequence, score_sequences


def score_replies(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    chats: list[RenderedChat],
    sketch: ShingleSketch | None = None,
    ngram: KneserNeyModel | None = None,
) -> EvalMetrics:
    sequences = []
    for chat, encoded in zip(chats, ChatTemplateEncoder(tokenizer).encode(chats), strict=True):
        replies = chat.get_reply_texts()
        # A short reply, such as "Yes.", recurs by nature, so it is no sign of contamination.
        long_replies = [reply for reply in replies if len(reply) > SHINGLE_LENGTH]
        labels = np.where(encoded.is_target, encoded.ids, IGNORE_INDEX)
        sequences.append(
            LabeledSequence(encoded.ids, labels, max(1, sum(map(count_utf8_bytes, replies))), long_replies)
        )
    score = score_sequences(model, [sequences], sketch=sketch, ngram=ngram).score
    return replace(score, replies_only=True)
