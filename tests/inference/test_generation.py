"""`generate` and `stream`: token healing, the model's generation config, and PEFT prompts."""

import peft
import pytest
import slmzoo
import torch
from hypothesis import given
from hypothesis import strategies as st
from slmzoo.inference.engine import GenerationEngine
from slmzoo.inference.prompts import PromptEncoder
from slmzoo.inference.request_state import RequestState
from slmzoo.inference.sampling import Sampler, SamplingParams, sample_tokens
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from testing_utils import DOCUMENTS, assert_close, build_random_model, build_reference_model

TEXTS = [*DOCUMENTS[:20], "किताबें पढ़ते हैं और किताब लिखते हैं " * 20]
PAIRS = [
    (build_random_model("gdr-a", vocab_size=600, max_position_embeddings=99), fit(TEXTS, 600, False))
    for fit in (train_byte_bpe, train_sentencepiece)
]
prompts = st.lists(st.sampled_from(["the", " ", "cla", "कि", "ताब", "\n", "😀"]), min_size=1, max_size=5).map("".join)


@given(st.sampled_from(PAIRS), prompts, st.integers(0, 99))
def test_healed_output_spells_tokens_that_model_read(model_and_tokenizer, prompt, seed):
    model, tokenizer = model_and_tokenizer
    params = SamplingParams(max_new_tokens=3, seed=seed, logit_bias=dict.fromkeys(range(3), -100))
    request = RequestState(model_and_tokenizer, PromptEncoder(model_and_tokenizer).encode_text(prompt, params), params)
    text = prompt + "".join(output.text for output in GenerationEngine(model).stream(request))
    expected = tokenizer.decode(request.token_ids[1:])
    # A random model can produce stray bytes, which the two decoders count differently.
    assert text.partition("\ufffd")[0].startswith(expected.partition("\ufffd")[0])
    assert len(request.output_ids) == 3


@given(st.sampled_from(PAIRS), prompts)
def test_healed_request_continues_as_its_tokens_do(model_and_tokenizer, prompt):
    params = SamplingParams(max_new_tokens=4, temperature=0, logit_bias=dict.fromkeys(range(3), -100))
    encoder = PromptEncoder(model_and_tokenizer)
    engine = GenerationEngine(model_and_tokenizer[0])
    (healed,) = engine.generate([RequestState(model_and_tokenizer, encoder.encode_text(prompt, params), params)])
    (plain,) = engine.generate(
        [RequestState(model_and_tokenizer, encoder.encode_ids(healed.token_ids[:-3], params), params)]
    )
    assert healed.output_ids[1:] == plain.output_ids[:3]


def test_prompt_ending_in_space_or_inside_word_continues_with_word(train, tmp_path):
    words = ["किताब", "पानी", "घर", "सड़क", "बाज़ार"]
    generator = torch.Generator().manual_seed(0)
    texts = [" ".join(words[index] for index in row) for row in torch.randint(5, (200, 12), generator=generator)]
    train("gdr-a", tmp_path, slmzoo.Texts(texts), steps=30, set={"held_out": 0})
    model_and_tokenizer = slmzoo.load(tmp_path)
    for prompt in ("पानी घर ", "पानी कि", "पानी किता", "घर सड"):
        text = slmzoo.generate(model_and_tokenizer, prompt, temperature=0, max_new_tokens=4)
        assert text.startswith(prompt) and text.split(" ")[len(prompt.split(" ")) - 1] in words
        assert "".join(slmzoo.stream(model_and_tokenizer, prompt, temperature=0, max_new_tokens=4)) == text


def test_generation_config_constraints_apply_and_beams_do_not():
    model = build_random_model("gdr-a", vocab_size=600, max_position_embeddings=99)
    tokenizer = PAIRS[0][1]
    input_ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode("the", add_special_tokens=False)]])
    unconstrained = model.generate(input_ids, max_new_tokens=2)[0, -2:].tolist()
    model.generation_config.update(
        no_repeat_ngram_size=1, suppress_tokens=unconstrained[:1], bad_words_ids=[unconstrained[1:]]
    )
    expected = model.generate(input_ids, max_new_tokens=30)[0, input_ids.shape[1] :].tolist()
    model.generation_config.num_beams = 4
    model_and_tokenizer = (model, tokenizer)
    params = SamplingParams(30, temperature=0, token_healing=False)
    (request,) = GenerationEngine(model).generate(
        [RequestState(model_and_tokenizer, PromptEncoder(model_and_tokenizer).encode_text("the", params), params)]
    )
    assert request.output_ids == expected[: len(request.output_ids)] and len(request.output_ids) > 5
    options = {"temperature": 0, "max_new_tokens": 30, "token_healing": False}
    text = "the" + "".join(output.text for output in request.outputs)
    assert (
        slmzoo.generate(model_and_tokenizer, "the", **options)
        == "".join(slmzoo.stream(model_and_tokenizer, "the", **options))
        == text
    )


def test_sample_tokens_follows_distribution():
    logits = torch.tensor([2.0, 1.0, 0.5, 0.0, -1.0])
    params = SamplingParams(temperature=0.7, top_k=4, top_p=0.9, seed=0)
    samplers = [Sampler(PAIRS[0][0], params.offset_seed(index)) for index in range(4000)]
    fractions = torch.tensor(sample_tokens([logits] * 4000, samplers)).bincount(minlength=5) / 4000
    assert_close(fractions, torch.tensor([*(logits[:3] / 0.7).softmax(0), 0, 0]), 0.02)


def test_sample_does_not_depend_on_batch():
    samples = slmzoo.generate(PAIRS[0], "the", n=70, seed=5, max_new_tokens=8)
    assert samples[66] == slmzoo.generate(PAIRS[0], "the", seed=71, max_new_tokens=8)


@pytest.mark.parametrize("config_class", [peft.PromptTuningConfig, peft.PrefixTuningConfig, peft.PromptEncoderConfig])
@pytest.mark.parametrize("kind", ["gdr-a", "llama"])
def test_eval_of_prompt_learning_model_equals_its_loss(config_class, kind):
    tokenizer = PAIRS[0][1]
    base = build_reference_model(kind, 600) if kind == "llama" else build_random_model(kind, vocab_size=600)
    model = peft.get_peft_model(base, config_class(task_type="CAUSAL_LM", num_virtual_tokens=5)).eval()
    text = DOCUMENTS[0][:60]
    input_ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]])
    labels = input_ids.index_fill(1, torch.tensor([0]), -100)
    expected = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), labels=labels).loss.item()
    assert slmzoo.eval((model, tokenizer), slmzoo.Texts([text]))["nats_per_token"] == pytest.approx(expected, rel=1e-4)
    assert slmzoo.eval((model, tokenizer), slmzoo.Texts(DOCUMENTS[:1]))["context"] == 43
