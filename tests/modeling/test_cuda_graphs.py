"""Decoding by a recorded graph. Where there is no CUDA, a traced graph stands in: it too repeats fixed operations on
fixed memory."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from slmzoo.modeling import cuda_graphs, generation
from testing_utils import DEVICE, TRANSFORMERS, build_random_model, make_input_ids
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.on_device


class FakeGraphRecorder:
    def __init__(self, monkeypatch):
        self.recordings = 0
        self.replays = 0
        self.fault = None
        self.real_record = cuda_graphs.capture_graph
        self.local = threading.local()
        run = cuda_graphs.CudaGraphRunner.run

        def noting_the_step(step, *arguments):
            self.local.step = step
            return run(step, *arguments)

        monkeypatch.setattr(cuda_graphs.CudaGraphRunner, "run", noting_the_step)
        monkeypatch.setattr(cuda_graphs, "capture_graph", self.record)
        monkeypatch.setattr(cuda_graphs, "LENGTH_MULTIPLE", 16)
        if DEVICE.type != "cuda":
            monkeypatch.setattr(generation, "should_use_graph", lambda *_: True)

    def trace(self, function, step):
        length = int(step.cache.get_seq_length())
        with cuda_graphs.CAPTURE_LOCK:
            graph = make_fx(function)()  # It rejects to read a tensor's value.
        assert "lift_fresh" not in graph.code  # Nor may a recording copy from the host.
        step.rewind(length)  # Tracing ran the step, which recording does not.
        return graph

    def record(self, function):
        step = self.local.step
        fault = self.fault
        self.recordings += 1
        if fault == "refused":
            raise RuntimeError("operation not permitted when stream is capturing")
        graph = self.real_record(function) if DEVICE.type == "cuda" else self.trace(function, step)
        positions = step.positions.clone()

        def replay():
            self.replays += 1
            if fault == "frozen position":
                step.positions.copy_(positions)
            if fault == "spoilt cache":
                step.cache.layers[0].values.normal_()
            logits = graph()
            if fault == "stuck count":
                step.rewind(int(step.cache.get_seq_length()) - 1)
            return logits * torch.nan if fault == "not a number" else logits

        return replay


@pytest.fixture
def recorder(monkeypatch):
    return FakeGraphRecorder(monkeypatch)


def prompts(length=7, seed=1):
    ids = make_input_ids(3, length, seed)
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    return {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 20, "pad_token_id": 0}


def assert_plain_tokens(model, **options):
    assert torch.equal(model.generate(**options), model.generate(**options, return_dict_in_generate=True).sequences)


@pytest.mark.parametrize("name", [name for name in TRANSFORMERS if not name.startswith("mor")])
@pytest.mark.slow
def test_one_recording_serves_later_calls(name, recorder):
    model = build_random_model(name)
    assert_plain_tokens(model, **prompts())
    assert (recorder.recordings, recorder.replays) == (1, 18)
    assert_plain_tokens(model, **prompts(5, seed=2))
    assert (recorder.recordings, recorder.replays) == (1, 18 + 19)


@pytest.mark.parametrize("fault", ["refused", "frozen position", "spoilt cache", "stuck count", "not a number"])
def test_faulty_graph_gives_no_wrong_text(fault, recorder):
    recorder.fault = fault
    assert_plain_tokens(build_random_model("c4-gpt-mini"), **prompts())
    assert recorder.recordings == 1 and recorder.replays <= 1


@pytest.mark.slow
def test_cached_graph_tracks_model_weights_and_lifetime(recorder):
    model = build_random_model("gdr-b")
    assert_plain_tokens(model, **prompts())
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert_plain_tokens(model, **prompts())
    assert_plain_tokens(model, **prompts(), depth=1)
    assert recorder.recordings == 3
    # Nothing tells of this change but the check.
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert_plain_tokens(model, **prompts(), depth=1)
    calls = []
    with model.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        model.generate(**prompts())
    assert len(calls) == 20
    model.generate(**prompts())
    assert model in cuda_graphs.IDLE_RUNNERS
    buffered = len(cuda_graphs.IDLE_RUNNERS)
    del model
    gc.collect()
    assert len(cuda_graphs.IDLE_RUNNERS) < buffered


@pytest.mark.slow
def test_concurrent_calls_get_separate_graph_runners(recorder):
    model = build_random_model("sprint")
    inner = []
    expected = [model.generate(**prompts(seed=seed), return_dict_in_generate=True).sequences for seed in range(2)]
    model.generate(**prompts())

    def run_in_other_thread(ids, scores):
        if ids.shape[1] == 15:
            with ThreadPoolExecutor(1) as thread:
                inner.append(thread.submit(model.generate, **prompts(seed=1)).result())
        return scores

    outer = model.generate(**prompts(seed=0), logits_processor=[run_in_other_thread])
    assert torch.equal(outer, expected[0]) and torch.equal(inner[0], expected[1]) and recorder.recordings == 2
