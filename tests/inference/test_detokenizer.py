"""Text that is spelt token by token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.inference.detokenizer import IncrementalDetokenizer
from slmzoo.preprocessing.tokenization import encode_texts
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from testing_utils import DOCUMENTS

TOKENIZERS = {fit.__name__: fit(DOCUMENTS[:20], 500, False) for fit in (train_byte_bpe, train_sentencepiece)}
TOKENIZERS["prefix space"] = train_byte_bpe([*DOCUMENTS[:20], " कि खा गो" * 50], 500, False, prefix_space=True)
texts = st.lists(st.sampled_from(["\ufffd", " ", "\n", "the", "é", "कि", "😀", "</s>"]), max_size=8).map("".join)


def detokenize(detokenizer, ids):
    return "".join(map(detokenizer.add, ids))


@pytest.mark.parametrize("name", TOKENIZERS)
@given(text=texts, fraction=st.floats(0, 1))
def test_detokenizer_output_is_independent_of_prompt_boundary(name, text, fraction):
    backend = TOKENIZERS[name].backend_tokenizer
    (ids,) = encode_texts(TOKENIZERS[name], [text])
    cut = round(fraction * len(ids))
    assert (
        detokenize(IncrementalDetokenizer(backend, []), ids[:cut])
        + detokenize(IncrementalDetokenizer(backend, ids[:cut]), ids[cut:])
        == text
    )


@pytest.mark.parametrize("name", TOKENIZERS)
def test_detokenizer_replaces_stray_byte_without_buffering(name):
    tokenizer = TOKENIZERS[name]
    stray = encode_texts(tokenizer, ["😀"])[0][-1]
    (ids,) = encode_texts(tokenizer, ["कि"])
    decoded = detokenize(
        IncrementalDetokenizer(tokenizer.backend_tokenizer, []), [*ids, stray, tokenizer.eos_token_id, *ids]
    )
    assert decoded.replace(" ", "") == "कि\ufffdकि"
