import io
from functools import partial
from unittest.mock import patch

import pytest
import sentencepiece
import slmzoo
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from slmzoo.inference.detokenizer import IncrementalDetokenizer
from slmzoo.preprocessing import tokenization
from slmzoo.preprocessing.sentencepiece_converter import convert_sentencepiece
from slmzoo.preprocessing.tokenization import adopt_tokenizer, encode_texts
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from testing_utils import ARCHITECTURES, DOCUMENTS, PRESETS, build_random_model, read_texts
from transformers import AutoTokenizer, DataCollatorForLanguageModeling

HINDI = ["विद्यार्थी किताबें पढ़ते हैं। यह मेरी किताब है।"] * 20
FITTERS = {
    "c4-gpt-mini": train_byte_bpe,
    "hindi-gpt": train_sentencepiece,
    "sprint": partial(train_byte_bpe, prefix_space=True),
}


@pytest.fixture(scope="module", params=FITTERS)
def fitted(request, tmp_path_factory):
    """Saved beside a model and loaded again, as users get it."""
    directory = tmp_path_factory.mktemp("tokenizer")
    FITTERS[request.param](DOCUMENTS[:30] + HINDI, 600, False).save_pretrained(directory)
    build_random_model(request.param).config.save_pretrained(directory)
    return AutoTokenizer.from_pretrained(directory)


@given(text=st.text())
@example(text="\u0930\u094d\u200d\u092f \u0915\u094d\u200c\u0937 \u095b \u091c\u093c")
@example(text="  two  spaces\r\n\ttab \u2581 </s> <s> <pad> <unk> <0x41> ")
def test_fitted_tokenizers_are_lossless_and_special_tokens_stay_text(fitted, text):
    (ids,) = encode_texts(fitted, [text])
    assert fitted.decode(ids) == text
    assert not set(ids) & set(fitted.all_special_ids)


@pytest.mark.parametrize("word", ["किताबें", "विद्यार्थी"])
def test_hindi_words_are_one_pre_token(fitted, word):
    assert len(fitted.backend_tokenizer.pre_tokenizer.pre_tokenize_str(word)) == 1


def test_pad_is_its_own_token_within_vocabulary(fitted):
    assert len(fitted) == 600
    assert fitted.bos_token_id == fitted.eos_token_id == 2 != fitted.pad_token_id


@given(text=st.text("किताबें abc😀\n", min_size=1, max_size=12), cut=st.integers(0, 12))
def test_streamed_pieces_join_to_whole_text(fitted, text, cut):
    prompt_ids, output_ids = encode_texts(fitted, [text[:cut], " " * bool(text[:cut]) + text[cut:]])
    pieces = list(map(IncrementalDetokenizer(fitted.backend_tokenizer, prompt_ids).add, output_ids))
    assert text[:cut] + "".join(pieces) == fitted.decode(prompt_ids + output_ids)
    assert not any("\ufffd" in piece for piece in pieces)


@pytest.mark.parametrize("collapse", [False, True])
def test_converted_sentencepiece_gives_same_ids_on_real_text(shared, collapse):
    texts = read_texts(shared / "data/hi_wikipedia.jsonl.gz", 60)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(texts).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=3000,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=collapse,
        minloglevel=2,
    )
    unseen = [
        *read_texts(shared / "data/hi_web.jsonl.gz", 60),
        *read_texts(shared / "data/flores_dev_ne.jsonl.gz"),
        " a  b\n c ",
    ]
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert encode_texts(convert_sentencepiece(model.getvalue()), unseen) == original.encode(unseen)


@pytest.mark.parametrize(("name", "own_pad"), [("openai-community/gpt2", False), ("HuggingFaceTB/SmolLM2-135M", True)])
def test_published_vocabulary_never_grows(name, own_pad):
    original = AutoTokenizer.from_pretrained(name)
    adopted = adopt_tokenizer(original)
    assert len(adopted) == len(original)
    assert adopted(DOCUMENTS[:5])["input_ids"] == original(DOCUMENTS[:5])["input_ids"]
    assert (adopted.pad_token_id != adopted.eos_token_id) == own_pad


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.slow
def test_model_overfitted_with_stock_collator_stops_by_itself(name, get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory(name))
    text = "ruby" if PRESETS[name].tokenizer == "characters" else "the value of x"
    ids = [tokenizer.bos_token_id, *encode_texts(tokenizer, [text])[0], tokenizer.eos_token_id]
    batch = DataCollatorForLanguageModeling(tokenizer, mlm=False)([{"input_ids": ids}, {"input_ids": ids[:2]}]).to(
        model.device
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.2 if name == "names-bigram" else 5e-3)
    for _ in range(50):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert slmzoo.generate((model, tokenizer), temperature=0) == text
    assert "".join(slmzoo.stream((model, tokenizer), text[:3], temperature=0)) == text


@given(text=st.text("किताबें abc😀\n", min_size=900, max_size=2000), spaces=st.booleans())
def test_long_text_in_parts_has_ids_of_whole(fitted, text, spaces):
    text = text if spaces else text.replace(" ", "a")
    with patch.object(tokenization, "MAX_ENCODED_CHARS", 420):
        parts = list(tokenization.encode_in_parts(fitted, text))
    assert len(parts) > 2 and all(is_exact for _, is_exact in parts)
    assert [token for ids, _ in parts for token in ids] == encode_texts(fitted, [text])[0]


def test_special_token_in_prompt_is_that_token(fitted):
    start = fitted.bos_token_id
    word = encode_texts(fitted, ["the"])[0]
    assert tokenization.encode_prompt(fitted, "the</s>") == [start, *word, start]
    assert tokenization.encode_prompt(fitted, "</s>") == [start]


@pytest.mark.parametrize("preset", ["sprint", "mor", "hindi-gpt"])
def test_word_list_gets_ids_of_its_sentence(preset, get_trained_directory):
    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory(preset))
    words = ["The", "function", "returns", "किताबें"]
    assert tokenizer(words, is_split_into_words=True).input_ids == tokenizer(" ".join(words)).input_ids
