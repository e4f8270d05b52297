"""Requests that share a batch get what each would get alone."""

import asyncio
import random

import peft
import pytest
import slmzoo
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx_helpers import export_and_load_onnx
from slmzoo.inference.batch import ModelRunner, merge_batches
from slmzoo.inference.detokenizer import get_token_bytes
from slmzoo.inference.engine import GenerationEngine
from slmzoo.inference.prompts import Prompt
from slmzoo.inference.request_state import OutputToken, RequestState, StopStringMatcher
from slmzoo.inference.sampling import SamplingParams
from slmzoo.preprocessing.tokenizer_training import train_byte_bpe, train_sentencepiece
from slmzoo.serving.highlighting import SURPRISE, TranscriptEntry, group_graphemes, render_transcript
from slmzoo.serving.worker import MAX_WAITING_COUNT, EngineWorker, OutputStream, QueueFullError
from testing_utils import (
    ARCHITECTURES,
    DOCUMENTS,
    assert_close,
    build_random_model,
    build_reference_model,
    make_input_ids,
)
from transformers import AutoModelForCausalLM, MambaConfig, MistralConfig

TOKENIZERS = [fit(DOCUMENTS[:20], 500, False) for fit in (train_byte_bpe, train_sentencepiece)]


@pytest.mark.parametrize("name", [*ARCHITECTURES, "gpt2", "llama", "onnx"])
@torch.inference_mode()
@pytest.mark.slow
def test_merge_batches_preserves_logits_as_rows_join_and_leave(name, tmp_path):
    with torch.inference_mode(False):
        source = (
            build_random_model(name)
            if name in ARCHITECTURES
            else build_random_model("sprint")
            if name == "onnx"
            else build_reference_model(name)
        )
        model = export_and_load_onnx(source, tmp_path)[0] if name == "onnx" else source
    texts = make_input_ids(40, 48)
    probability = random.Random(0)
    rows = None
    members = []
    expected = source(texts).logits
    runner = ModelRunner(model)
    for newcomer, text in enumerate(texts.tolist()):
        staying = [index for index in range(len(members)) if rows.lengths[index] < 44 and probability.random() > 0.25]
        parts = [(rows, staying)] if staying else []
        members = [members[index] for index in staying]
        if not staying or probability.random() > 0.4:
            parts.append((runner.prefill([text[: probability.randint(1, 20)]])[0], [0]))
            members.append(newcomer)
        rows = merge_batches(parts, 3)
        for _ in range(probability.randint(0, 3)):
            indices = members, [*rows.lengths]
            assert_close(runner.decode(rows, texts[indices].tolist()).logits[:, -1], expected[indices], 1e-3)


def build_request(model, token_ids, max_new_tokens):
    return RequestState(
        (model, TOKENIZERS[0]), Prompt(token_ids, frozenset(), max_new_tokens), SamplingParams(temperature=0)
    )


def generate_ids(engine, requests):
    return [request.output_ids for request in engine.generate(requests)]


def build_unmergeable_model(kind):
    torch.manual_seed(0)
    if kind == "mamba":
        return AutoModelForCausalLM.from_config(
            MambaConfig(vocab_size=40, hidden_size=16, num_hidden_layers=1, eos_token_id=None, initializer_range=1.0)
        ).eval()
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MistralConfig(vocab_size=40, num_hidden_layers=1, sliding_window=4, eos_token_id=None, **shape)
    model = AutoModelForCausalLM.from_config(config).eval()
    if kind == "sliding window":
        return model
    config_class = peft.PromptTuningConfig if kind == "prompt tuning" else peft.PrefixTuningConfig
    model = build_reference_model("llama")
    model.generation_config.eos_token_id = None
    return peft.get_peft_model(model, config_class(task_type="CAUSAL_LM", num_virtual_tokens=3)).eval()


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("kind", ["sliding window", "mamba", "prompt tuning", "prefix tuning"])
def test_engine_matches_generate_when_batches_cannot_merge(kind):
    model = build_unmergeable_model(kind)
    configs = [([3, 4], 9), ([3, 4], 4), ([5, 6, 7, 8, 9, 10], 9)]
    expected = []
    for token_ids, count in configs:
        input_ids = torch.tensor([token_ids])
        output = model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=count)
        expected.append(output[0, len(token_ids) :].tolist())
    assert generate_ids(GenerationEngine(model), [build_request(model, *config) for config in configs]) == expected


def test_engine_step_failure_ends_only_running_requests():
    model = build_random_model("gdr-a")
    engine = GenerationEngine(model, max_batch_size=16)

    def fail_on_batches(_, __, output):
        if len(output.logits) > 1:
            raise MemoryError

    with model.register_forward_hook(fail_on_batches), pytest.raises(MemoryError):
        generate_ids(engine, [build_request(model, [1, 2], 40) for _ in range(3)])
    assert [*map(len, generate_ids(engine, [build_request(model, [1, 2], 46) for _ in range(20)]))] == [46] * 20


def test_output_stream_counts_towards_queue_limit_before_it_is_read():
    model = build_random_model("names-bigram")
    worker = EngineWorker(model)
    worker.close()

    async def fill_queue():
        stream = OutputStream([(worker, build_request(model, [1], 1)) for _ in range(MAX_WAITING_COUNT)])
        with pytest.raises(QueueFullError):
            OutputStream([(worker, build_request(model, [1], 1))])
        stream.close()
        OutputStream([(worker, build_request(model, [1], 1))])

    asyncio.run(fill_queue())
    assert worker.count_waiting() == 1


@given(
    st.lists(st.text("ab", max_size=3), min_size=1, max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=2),
)
def test_streamed_text_ends_before_first_stop_string_to_be_completed(pieces, stops):
    strings = StopStringMatcher(stops)
    displayed = ""
    complete = ""
    for index, piece in enumerate(pieces):
        displayed = displayed + strings.release_text(piece, index + 1 == len(pieces))
        complete = complete + piece
        if strings.has_matched:
            break
    assert displayed == complete[: min((complete.index(stop) for stop in stops if stop in complete), default=None)]
    assert strings.has_matched == any(stop in "".join(pieces) for stop in stops)


@given(st.sampled_from(TOKENIZERS), st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=20))
def test_token_bytes_concatenate_to_text(tokenizer, text):
    ids = tokenizer(f"the {text}")["input_ids"]
    assert (
        b"".join(get_token_bytes(tokenizer.backend_tokenizer, token) for token in ids).lstrip()
        == f"the {text}".encode()
    )


def test_highlighting_keeps_graphemes_whole_and_escapes_markup():
    pieces = ["न", "मस्", "ते", " क", "", "ि", "ताब"]
    groups = group_graphemes([OutputToken(1, piece, -1.0) for piece in pieces])
    assert ["".join(token.text for token in group) for group in groups] == ["न", "मस्ते", " कि", "ताब"]
    page = render_transcript(
        [TranscriptEntry("<b>", [OutputToken(1, "<img src=x>${a}{{b}}", -1.0)], notice="<i>")], SURPRISE
    )
    assert not any(markup in page for markup in ("<b>", "<img", "<i>", "${", "{{"))


def test_serve_rejects_public_host_and_duplicate_names_before_loading(monkeypatch):
    monkeypatch.delenv("SLMZOO_API_KEY", raising=False)
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(slmzoo.UsageError, match="needs an API key"):
            slmzoo.serve("absent", host=host)
    with pytest.raises(slmzoo.UsageError, match="must differ"):
        slmzoo.serve(["absent", "absent"])
