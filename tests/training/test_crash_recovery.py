"""kill -9 at random moments."""

import json
import os

import pytest
from safetensors.torch import load_file
from testing_utils import assert_close, run_python

# Forking after the imports puts every kill inside the run itself: set-up, steps, saves or the final write.
SCRIPT = """
import json, os, random, signal, time, traceback
import slmzoo.presets.run_config, matplotlib.figure

def start(out):
    if pid := os.fork():
        return pid
    try:
        settings = {"batch_size": 4, "max_documents": 40, "checkpoint_seconds": 0, "samples": 0, "validations": 3, "score_chars": 1}
        slmzoo.train("mor", sys.argv[1], out=out, size="tiny", max_steps=60, set=settings)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)

def saved():
    return os.stat("killed/checkpoint.pt").st_mtime_ns if os.path.exists("killed/checkpoint.pt") else 0

began = time.time()
assert os.waitpid(start("unbroken"), 0)[1] == 0
pace, chance, outcomes = (time.time() - began) / 60, random.Random(0), []
for attempt in range(20):
    before, pid, deadline = saved(), start("killed"), time.time() + 100 * pace
    while attempt % 4 and saved() == before and time.time() < deadline:
        time.sleep(0.002)
    time.sleep(chance.uniform(0, 3 * pace))
    os.kill(pid, signal.SIGKILL)
    outcomes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
assert os.waitpid(start("killed"), 0)[1] == 0
print(json.dumps(outcomes))
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_killed_run_matches_uninterrupted_run(text_dataset_path, tmp_path):
    outcomes = json.loads(
        run_python(SCRIPT, text_dataset_path, cwd=tmp_path, without=(), env={"CUDA_VISIBLE_DEVICES": ""})
    )
    assert outcomes == [-9] * 20
    assert json.loads((tmp_path / "killed/run.json").read_text())["training"]["epochs"] > 2
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("killed", "unbroken")), 0)
    assert not list((tmp_path / "killed").glob(".slmzoo-staging*"))
