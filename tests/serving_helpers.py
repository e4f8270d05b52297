"""`slmzoo serve` as a process."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import requests
import slmzoo
from filelock import FileLock
from testing_utils import build_reference_model
from transformers import AutoTokenizer


@contextmanager
def run_server(*arguments, port=0, **environment):
    command = [sys.executable, "-m", "slmzoo", "serve", *map(str, arguments), "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process, requests.Session() as session:
        try:
            line = process.stdout.readline()
            assert line, process.stderr.read()
            process.url = re.search(r"http://[\d.:]+", line)[0]
            process.web = session
            process.web.trust_env = False
            yield process
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=30)[1]
        finally:
            process.kill()


def get_worker_seconds(server):
    """Return the CPU time of all but the main thread, on which Gradio polls its queue every millisecond."""
    threads = psutil.Process(server.pid).threads()
    return sum(thread.user_time + thread.system_time for thread in threads if thread.id != server.pid)


def is_busy(server):
    before = get_worker_seconds(server)
    time.sleep(0.5)
    return get_worker_seconds(server) - before > 0.04


def write_served_models(session_directory, routed_directory, chat_directory):
    """Return a routed model, a chat model's export, and `endless`, a stock model that writes for many minutes."""
    directory = session_directory / "served"
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            tokenizer = AutoTokenizer.from_pretrained(routed_directory)
            endless = build_reference_model("llama", len(tokenizer), 2**17)
            endless.lm_head.weight.data[tokenizer.eos_token_id] = 0
            for part in (endless, tokenizer):
                part.save_pretrained(directory / "endless")
            slmzoo.export(chat_directory, "onnx", directory / "chat", precision="f32")
    return [routed_directory, directory / "chat", directory / "endless"]
