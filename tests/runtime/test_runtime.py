"""Process-level behavior: the import hook, random state, write errors and memory errors."""

import resource
import signal
from unittest import mock

import pytest
import torch
from slmzoo import UsageError
from slmzoo.records.weights_digest import hash_parameters
from slmzoo.runtime import distributed
from slmzoo.runtime.state_isolation import preserve_rng_state
from slmzoo.training.checkpoints import Checkpoint
from slmzoo.training.memory import is_out_of_memory
from slmzoo.training.state import TrainingState
from testing_utils import run_python


@pytest.mark.slow
def test_reloaded_package_registers_with_transformers(tmp_path):
    code = "import importlib, slmzoo; importlib.reload(slmzoo); import transformers; assert 'TransformersImportHook' not in str(sys.meta_path); print(list(transformers.CONFIG_MAPPING))"
    assert "mixture_of_recursion" in run_python(code, cwd=tmp_path, without=())


def test_random_state_is_forked_for_accelerator_type():
    with (
        mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("mps")),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        mock.patch("torch.random.fork_rng") as fork_rng,
        preserve_rng_state(),
    ):
        fork_rng.assert_called_once_with([0], device_type="mps")


def test_windows_allocation_failure_is_out_of_memory():
    assert is_out_of_memory(RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."))


@pytest.mark.parametrize("size_limit", [100, 2000, 100_000, 400_700])
def test_checkpoint_write_failure_raises_usage_error(size_limit, tmp_path):
    checkpoint = Checkpoint({"weight": torch.zeros(100_000)}, None, {}, None, TrainingState())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        with pytest.raises(UsageError, match="Could not write"):
            checkpoint.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())


def test_ranks_wait_on_host_group_with_long_timeout():
    with (
        mock.patch.object(distributed, "get_process_state"),
        mock.patch("torch.distributed.new_group") as new_group,
        mock.patch("torch.distributed.broadcast_object_list") as broadcast,
    ):
        assert distributed.run_on_main_process(lambda: 7) == 7
    distributed.get_host_group.cache_clear()
    assert broadcast.call_args.args[2] is new_group.return_value
    assert new_group.call_args.kwargs["backend"] == "gloo" and new_group.call_args.kwargs["timeout"].days >= 1


def test_parameter_digest_reads_bf16_weights():
    layer = torch.nn.Linear(2, 2).bfloat16()
    digest = hash_parameters(layer)
    layer.bias.data += 1
    assert hash_parameters(layer) != digest
