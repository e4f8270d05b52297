"""Extracting the commands and code blocks of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


SUBSTITUTIONS = {
    r"^HuggingFaceFW/fineweb-2,config=\w+": "corpus.txt",
    r"^NAME0x0/hagi-ablation-d": "reference/gdr-d",
    r"^Prateek-Tiwari10/.*": "reference/lma-hindi",
    r"^downloads/": "reference/gdr-a/",
    r"^(distilbert/distilgpt2|HuggingFaceTB/SmolLM2-135M)$": "stock",
    r"^lambada_openai,": "",
    r"^you/": "owner/",
}


QUICK = {"batch_size": 2, "validations": 1, "score_chars": 500}


def find_code_blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


def find_commands(page):
    """Less `serve`, which does not return."""
    return re.findall(
        r"(?m)(?:^|-m )slmzoo (?!serve)(.*)", "\n".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    )


def reduce_command_budget(arguments):
    """Return the same command with a tiny model and budget."""
    for pattern, replacement in SUBSTITUTIONS.items():
        arguments = [re.sub(pattern, replacement, argument) for argument in arguments]
    kind = arguments[1] if arguments[0] == "study" else arguments[0]
    if kind == "reproduce" and "--minutes" in arguments:
        arguments[arguments.index("--minutes") + 1] = "0.02"
    if kind == "eval" and "--keystrokes" in arguments:
        arguments += ["--limit", "1"]
    if "--tflops" in arguments or kind not in ("train", "finetune", "ablation", "sweep", "ladder"):
        return arguments
    for option in ("--minutes", "--max-steps", "--seeds", "--size"):
        if option in arguments:
            del arguments[arguments.index(option) : arguments.index(option) + 2]
    more = ["--max-steps", "2", *(f"--set={name}={value}" for name, value in QUICK.items())]
    more += {"ablation": ["--seeds=1", "--size=tiny"], "sweep": ["--size=tiny"], "train": ["--size=tiny"]}.get(kind, [])
    return arguments + more + ([] if "--data" in arguments or "--config" in arguments else ["--data=corpus.txt"])
