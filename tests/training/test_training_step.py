"""A training step fit for an accelerator: no reads, fixed shapes, one graph, and few operations in the optimizer."""

import copy
from collections import Counter
from contextlib import nullcontext

import pytest
import slmzoo
import torch
from safetensors.torch import load_file
from slmzoo.evaluation.perplexity import score_documents
from slmzoo.modeling import linear
from slmzoo.modeling.forward_context import Step
from slmzoo.records.run_record import read_record
from slmzoo.runtime import device as hardware
from slmzoo.training import compile as compiling
from slmzoo.training import memory
from slmzoo.training.dataset import PrefetchingLoader
from slmzoo.training.optimizers import make_optimizer
from testing_utils import (
    DOCUMENTS,
    PRESETS,
    TRANSFORMERS,
    assert_close,
    build_random_model,
    collect_gradients,
    make_input_ids,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

PACKED = [name for name in TRANSFORMERS if PRESETS[name].fast.packing]
READING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2")


class OpCounter(TorchDispatchMode):
    """Notes each operation with its output's shape, and those that would make the host wait for a device."""

    def __init__(self):
        super().__init__()
        self.all = []
        self.reads = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        result = function(*args, **kwargs or {})
        self.all.append((name, getattr(result, "shape", None)))
        by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
        if name in READING or (by_mask and any(getattr(index, "dtype", None) == torch.bool for index in args[1])):
            self.reads.append(name)
        return result


class CopyCounter(TorchFunctionMode):
    """These reach no dispatcher on a CPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("tolist", "cpu")
        return function(*args, **kwargs or {})


class RecordingCallback(TrainerCallback):
    """Watches from the start of one step to the start of the next, and so all that Trainer does between them."""

    def __init__(self):
        self.steps = []
        self.modes = None

    def on_step_begin(self, args, state, control, **_):
        if self.modes:
            for mode in self.modes:
                mode.__exit__(None, None, None)
            self.steps.append(self.modes)
        self.modes = (
            [mode.__enter__() for mode in (OpCounter(), CopyCounter())] if state.global_step in (3, 4) else None
        )

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step > 5


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(linear, "HOST_DEVICES", set())


def record_steps(train, name, directory, **settings):
    watcher = RecordingCallback()
    train(name, directory, steps=10_000, set=settings, callbacks=[watcher])
    assert len(watcher.steps) == 2
    return watcher.steps


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.slow
def test_plain_step_reads_no_value_and_repeats_its_shapes(name, train, tmp_path, as_on_an_accelerator):
    # Clipping also keeps the tables' gradients dense, as they are on an accelerator.
    steps = record_steps(train, name, tmp_path, max_grad_norm=1.0, weight_average=0.9, micro_batch=2)
    assert [(operations.reads, duplicates.count) for operations, duplicates in steps] == [([], 0)] * 2
    assert steps[0][0].all == steps[1][0].all and len(steps[0][0].all) > 100


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
@pytest.mark.slow
def test_dense_model_reads_no_value_on_cpu_either(optimizer, train, tmp_path):
    steps = record_steps(train, "sprint", tmp_path, optimizer=optimizer)
    assert not any(operations.reads or duplicates.count for operations, duplicates in steps)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_step_needs_nothing_from_host(name, monkeypatch):
    """The meta device holds no values, and rejects to mix with the CPU."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _=None: False)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    model = build_random_model(name).train().to("meta")
    ids = make_input_ids(3, 20).to("meta")
    for packing in ({}, {"position_ids": ids}):
        model(ids, shift_labels=ids, return_logits=False, **packing).loss.backward()
    assert all(weight.grad.is_meta for weight in model.parameters())


@pytest.mark.parametrize("name", ["mor", "mor-token"])
def test_routers_fixed_form_gives_same_gradients(name, monkeypatch):
    model = build_random_model(name).train()
    ids = make_input_ids(3, 20)
    results = []
    positions = (torch.arange(20) % 13).expand(3, -1)
    for hosts in ({"cpu"}, set()):
        monkeypatch.setattr(linear, "HOST_DEVICES", hosts)
        model(ids, position_ids=positions, labels=ids, return_logits=False).loss.backward()
        results.append(collect_gradients(model))
    assert_close(*results)


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.slow
def test_forward_and_loss_trace_as_one_graph(name):
    model = build_random_model(name).train()
    ids = make_input_ids(3, 20)
    inputs = {"shift_labels": ids.roll(-1, 1), "return_logits": False, "num_items_in_batch": torch.tensor(60)}
    if model.config.isolates_documents:
        inputs["position_ids"] = (torch.arange(20) % 13).expand(3, -1)
    plain = model(ids, **inputs).loss
    plain.backward()
    expected = collect_gradients(model)
    torch.compiler.reset()
    traced = torch.compile(model.forward, fullgraph=True, dynamic=False, backend="aot_eager")(ids, **inputs).loss
    traced.backward()
    assert_close((traced, collect_gradients(model)), (plain, expected))


@pytest.mark.parametrize("name", ["sprint", "c4-gpt-mini", "gdr-d", "mor"])
def test_optimizers_operations_do_not_grow_with_layers(name):
    counts = []
    for layers in (3 if name == "gdr-d" else 2, 12):
        model = build_random_model(name, num_hidden_layers=layers)
        ids = make_input_ids(2, 9)
        optimizer = make_optimizer(model, PRESETS[name].fast, torch.float32)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        with OpCounter() as operations:
            optimizer.step()
        counts.append(Counter(name for name, _ in operations.all))
    assert counts[0] == counts[1] and counts[0]["baddbmm"]


def test_plain_rows_build_no_mask_and_isolated_ones_can_use_flex_attention():
    model = build_random_model("gdr-a")
    ids = make_input_ids(2, 20)
    assert Step(model.config, model.model.embed_tokens(ids), None, None, None).mask is None
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        inputs = {"position_ids": (torch.arange(20) % 13).expand(2, -1), "use_cache": False}
        expected = model(ids, **inputs).logits
        model.config._attn_implementation = "flex_attention"
        assert_close(model(ids, **inputs).logits, expected)


@pytest.mark.parametrize("unscales", [True, False])
def test_overflow_in_fp16_changes_no_weight_and_is_not_read(unscales):
    model = build_random_model("sprint")
    ids = make_input_ids(2, 9)
    recipe = PRESETS["sprint"].fast
    twin = copy.deepcopy(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = make_optimizer(model, recipe, torch.float32)
    before = copy.deepcopy(model.state_dict())
    for factor in (torch.inf, 1):
        assert_close(model.state_dict(), before, 0)
        model.zero_grad()
        scaler.scale(factor * model(ids, labels=ids).loss).backward()
        with OpCounter() as operations:
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert not operations.reads
    twin(ids, labels=ids).loss.backward()
    make_optimizer(twin, recipe, torch.float32).step()
    # The tables count the skipped step, which changes their first real one.
    names = [name for name in before if "embed" not in name]
    assert_close(*({name: each.state_dict()[name] for name in names} for each in (model, twin)))
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_divergence_between_logs_names_its_step_and_keeps_last_sound_weights(train, tmp_path):
    class Spoiler(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            if state.global_step == 13:
                model.model.norm.weight.data *= 1e4

    with pytest.raises(slmzoo.UsageError, match="at step 15,"):
        train("sprint", tmp_path, steps=1000, set={"validations": 100}, callbacks=[Spoiler()])
    assert read_record(tmp_path).training.kept_step == 10
    assert load_file(tmp_path / "model.safetensors")["model.norm.weight"].abs().max() < 10


@pytest.mark.parametrize("works", [True, False])
@pytest.mark.slow
def test_whole_compiled_step_or_its_failure_gives_plain_weights(works, train, tmp_path, monkeypatch, capsys):
    graphs = []
    modes = []
    original = torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph if works else lambda *_: torch.empty(2**50)

    def compile(function, mode, **options):
        modes.append(mode)
        return original(function, backend=backend, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(compiling, "WHOLE_STEP_DEVICES", {"cpu"})
    monkeypatch.setattr(
        "slmzoo.training.training_session.should_compile", lambda _, recipe, *__: recipe.compile == "auto"
    )
    for mode in ("never", "auto"):
        train("gdr-b", tmp_path / mode, set={"compile": mode, "validations": 2, "precision": "fp32"})
    assert len(graphs) == 1 and modes == ["reduce-overhead"]
    assert ("without compiling" in capsys.readouterr().err) != works
    assert_close(*(load_file(tmp_path / mode / "model.safetensors") for mode in ("never", "auto")))


@pytest.mark.parametrize("mode", ["auto", "always"])
def test_compiled_step_raises_error_that_is_not_compilers(mode, train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda *_, **__: 1 / 0)
    monkeypatch.setattr("slmzoo.training.training_session.should_compile", lambda *_: True)
    with pytest.raises(ZeroDivisionError):
        train("gdr-b", tmp_path, set={"compile": mode})


def test_prefetching_keeps_order_and_passes_errors_on():
    assert list(PrefetchingLoader(list("abcd"), batch_size=None, sampler=range(1, 4))) == list("bcd")
    with pytest.raises(IndexError):
        list(PrefetchingLoader(list("ab"), batch_size=None, sampler=range(3)))


def test_micro_batch_fit_counts_loss_chunk(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda _: 2**30)
    weight = torch.ones(2**16, requires_grad=True)
    cuda = torch.device("cuda")

    def fitted(vocabulary):
        def estimate_transient_bytes(rows):
            return memory.estimate_loss_bytes(512 * rows, vocabulary, torch.float32, cuda)

        return memory.fit_micro_batch(
            lambda rows: weight.repeat(rows).exp(), estimate_transient_bytes, 0, 64, 512, cuda
        )

    assert fitted(100) == 64 and fitted(50_000) == 5


def test_validation_reads_from_device_once(get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory("gdr-d"))
    with OpCounter() as operations, CopyCounter() as duplicates:
        score = score_documents(model, tokenizer, DOCUMENTS[:40])
    assert score.tokens > 3 * 2048 and (operations.reads, duplicates.count) == ([], 1)


def test_accelerators_speed_is_measured_and_rounded(monkeypatch):
    assert hardware.measure_matmul_flops(torch.device("cpu"), 64) > 0
    speeds = []
    for measured in (3.3e14, 3.6e14, 6e13):
        monkeypatch.setattr(hardware, "measure_matmul_flops", lambda _, measured=measured: measured)
        speeds.append(hardware.estimate_training_flops(torch.device("cuda")))
    assert speeds[0] == speeds[1] > 4 * speeds[2] - 1
