"""The `slmzoo` command: thin calls into the Python API."""

import io
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from ..runtime.allocator import keep_freed_memory
from ..runtime.errors import SignalInterrupt, UsageError
from ..runtime.logging_utils import discard_output, is_main_process, log_info
from . import formatting
from .arguments import name_flags, parse_arguments
from .chat_repl import run_chat_repl
from .classifier_formatting import show_predictions
from .plan_formatting import show_plan


def read_input_lines() -> list[str]:
    try:
        return [line.decode("utf-8-sig") for line in sys.stdin.buffer]
    except UnicodeDecodeError as error:
        raise UsageError("Standard input is not UTF-8 text") from error


def run_command(command: str, options: dict[str, Any]) -> Callable[[], None]:
    """Run `command`, and return a function that prints its result."""
    api = import_module("..", __package__)
    as_json = options.pop("json", False)
    match command:
        case "list":
            return partial(formatting.show_presets, api.list())
        case "settings":
            return partial(formatting.show_settings, api.settings(**options))
        case "data":
            return partial(formatting.show_dataset_report, api.data(**options), as_json)
        case "train" | "finetune" | "study" | "reproduce" if "dry_run" in options:
            return partial(show_plan, getattr(api, command)(**options), as_json)
        case "train" | "finetune" | "study" | "reproduce" if as_json:
            return partial(formatting.show_json, getattr(api, command)(**options))
        case "train" | "finetune":
            return partial(formatting.show_run, getattr(api, command)(**options), options.get("out"))
        case "generate" if "n" in options:
            if "show_depth" in options:
                raise UsageError("--show-depth shows one text, so it cannot go with -n")
            return partial(formatting.show_samples, api.generate(**options))
        case "generate":
            return partial(formatting.show_stream, api.stream(**options))
        case "suggest":
            return partial(formatting.show_lines, api.suggest(text=options.pop("prompt", ""), **options))
        case "classify":
            texts = options.pop("texts", None) or [line for line in read_input_lines() if line.strip()]
            return partial(show_predictions, api.classify(texts=texts, **options), as_json)
        case "chat":
            return partial(run_chat_repl, api.chat(**options))
        case "serve":
            return partial(api.serve, **options)
        case "eval":
            return partial(formatting.show_evaluations, api.compare(**options), as_json)
        case "import":
            return partial(
                print, f"Imported {api.import_checkpoint(**options).parameters:,} parameters to {options['out']}"
            )
        case "publish":
            return partial(formatting.show_uploads, api.publish(**options))
        case "study" | "reproduce":
            getattr(api, command)(**options)
            directory = options.get("out") or f"runs/reproduce-{options['name']}"
            return partial(print, Path(directory, "report.md").read_text(encoding="utf-8"), end="")
        case "check":
            if not api.check(**options):
                raise UsageError(f"{options['preset']} does not pass the contract")
            return partial(print, f"{options['preset']} passes the contract")
        case _:
            return partial(print, f"Wrote {getattr(api, command)(**options)}")


def decode_argument(text: str) -> str:
    """Decode the terminal's bytes, which Python hands over undecoded under a locale that is not UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def prepare_process(command: str, options: dict[str, Any]) -> None:
    if "set" in options:
        options["set"] = dict(options["set"])
    for name in options.keys() & {"prompt", "system"}:
        options[name] = decode_argument(options[name])
    if "texts" in options:
        options["texts"] = list(map(decode_argument, options["texts"]))
    if command in ("train", "finetune", "study", "reproduce"):
        keep_freed_memory()
    if command != "list":
        from transformers.utils import logging

        # Hide Transformers' load and save progress bars, which finish instantly. The Hub's download bars stay.
        logging._tqdm_active = False
    if command != "check" and "plugin" in options:
        from ..presets.registration import load_plugin

        for file in options.pop("plugin"):
            load_plugin(file)


@contextmanager
def raise_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exception, so that staging directories are removed."""

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        raise SignalInterrupt("", signal_number)

    # A signal that is ignored, as under nohup, stays ignored.
    candidates = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    signal_numbers = [number for number in candidates if signal.getsignal(number) == signal.SIG_DFL]
    for number in signal_numbers:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    options = vars(parse_arguments(arguments))
    command = options.pop("command")
    try:
        with raise_on_termination():
            prepare_process(command, options)
            print_result = run_command(command, options)
        try:
            if is_main_process():
                print_result()
                sys.stdout.flush()
        except BrokenPipeError:  # The command has finished, and its reader has closed the pipe.
            discard_output(sys.stdout)
    except (UsageError, OSError) as error:
        sys.exit(f"slmzoo: {name_flags(str(error))}")
    except MemoryError:
        sys.exit("slmzoo: out of memory")
    except KeyboardInterrupt as interrupt:
        log_info(f"\n{interrupt}".rstrip())
        sys.exit(128 + getattr(interrupt, "signal_number", signal.SIGINT))
