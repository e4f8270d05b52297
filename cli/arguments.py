"""The command line's grammar. Each option is a keyword of the Python function of the same name."""

import argparse
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .. import __version__
from ..studies.publications import PUBLICATIONS
from ..training.preset import RECIPES, SIZES

Parser = argparse.ArgumentParser
if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[Parser]

DATA_HELP = (
    "a file, directory, archive, glob, URL or Hub dataset. Options follow commas: column, label, ignore, format, "
    "unit (line, paragraph, file), encoding, weight, config, split, revision"
)
EXAMPLES = {
    "list": ["list"],
    "settings": ["settings mor --size paper"],
    "data": ["data corpus.zip", "data 'news.csv,column=body' --json"],
    "train": [
        "train --data corpus.txt --out runs/best --minutes 10",
        "train hindi-gpt --data corpus.txt --out runs/hindi --minutes 10",
        "train --config runs/hindi/run.json --data corpus.txt --out runs/again --seed 1",
    ],
    "finetune": [
        "finetune runs/hindi --data poems.txt --out runs/poems --lora",
        "finetune runs/hindi --data chats.jsonl --out runs/chat",
        "finetune runs/english --task classify --data topics.csv --out runs/topics",
    ],
    "suggest": ["suggest runs/english --prompt 'The capital of the cou'"],
    "classify": ["classify runs/topics 'The team won the final'"],
    "chat": ["chat runs/chat"],
    "serve": ["serve runs/first runs/second --port 8000"],
    "generate": ["generate runs/english --prompt 'The city' --temperature 0.7", "generate runs/names -n 20"],
    "eval": ["eval runs/hindi --data test.txt --save", "eval runs/first runs/second"],
    "plot": ["plot runs/first runs/second --out curves.png --against time"],
    "import": ["import NAME0x0/hagi-ablation-d --out models/gdr-d"],
    "export": ["export runs/best --format onnx --out models/best", "export runs/hindi --format gguf --out hindi.gguf"],
    "card": ["card runs/hindi --license cc-by-4.0 --language hi"],
    "publish": ["publish runs/hindi --repo you/hindi-small --dry-run"],
    "check": ["check echo --plugin echo.py"],
    "ablation": ["study ablation gdr-a gdr-b --data corpus.txt --out runs/loops --equal flops"],
    "sweep": ["study sweep hindi-gpt --data corpus.txt --out runs/rates"],
    "ladder": ["study ladder --data names.txt --out runs/ladder"],
    "reproduce": ["reproduce gdr --dry-run --tflops 200", "reproduce hindi --data corpus.txt --minutes 10"],
    "depth": ["study depth runs/mor-token --data test.txt --out runs/depth"],
}


def parse_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"write KEY=VALUE, not {text!r}")
    return key.strip(), value.strip()


def parse_numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


def add_command(commands: "Commands", name: str, summary: str) -> Parser:
    examples = "".join(f"\n  slmzoo {line}" for line in EXAMPLES.get(name, ()))
    parser = commands.add_parser(
        name,
        help=summary,
        description=summary,
        epilog=f"examples:{examples}" if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # Omitted options are absent, so that the function's defaults or a resumed run's values apply.
        argument_default=argparse.SUPPRESS,
    )
    parser.set_defaults(parser=parser)
    if name != "study":
        parser.add_argument(
            "--plugin", action="append", metavar="FILE", help="a Python file that registers an architecture"
        )
    return parser


def add_data(parser: Parser, required: bool = False) -> None:
    parser.add_argument("--data", action="extend", nargs="+", required=required, metavar="SOURCE", help=DATA_HELP)


def add_run(parser: Parser, steps: str, minutes: bool = True, seed: bool = True) -> None:
    parser.add_argument("--out", metavar="DIR", help="the same command again resumes here")
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--max-steps", type=int, metavar="N", help=f"optimizer steps; default {steps}")
    if minutes:
        budget.add_argument("--minutes", type=float, metavar="M", help="training time; the whole schedule fits into it")
    if seed:
        parser.add_argument("--seed", type=int, metavar="N", help="default 0")
    add_set(parser)
    add_plan(parser)


def add_plan(parser: Parser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the size, time and memory, and write nothing")
    parser.add_argument("--tflops", type=float, metavar="N", help="plan for a machine that sustains this rate")
    parser.add_argument("--json", action="store_true", help="print the plan or the result as JSON")


def add_set(parser: Parser) -> None:
    parser.add_argument(
        "--set", type=parse_override, action="append", metavar="KEY=VALUE", help="a field that `slmzoo settings` lists"
    )


def add_recipe(parser: Parser) -> None:
    parser.add_argument("--recipe", choices=RECIPES, help="default fast; published is the authors'")


def add_size(parser: Parser) -> None:
    parser.add_argument(
        "--size", choices=SIZES, help="default auto, which suits the text and the budget; in a study, small"
    )


def add_preset_choices(parser: Parser) -> None:
    add_size(parser)
    add_recipe(parser)
    add_tokenizer(parser)


def add_tokenizer(parser: Parser) -> None:
    parser.add_argument(
        "--tokenizer",
        metavar="ID_OR_DIR",
        help="use this tokenizer; by default one is fitted, or the published one found",
    )


def add_metadata_arguments(parser: Parser) -> None:
    parser.add_argument("--license", "--licence", metavar="ID", help="for the card, such as apache-2.0")
    parser.add_argument("--language", metavar="CODES", help="for the card, such as hi or hi,en")


def add_trust_remote_code(parser: Parser) -> None:
    parser.add_argument("--trust-remote-code", action="store_true", help="run a foreign model's own code")


def add_tasks(parser: Parser) -> None:
    parser.add_argument(
        "--tasks",
        metavar="NAMES",
        help="harness tasks or task files, with commas between; gdr is the GDR authors' four",
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first documents or examples")


def add_depth(parser: Parser) -> None:
    parser.add_argument("--depth", type=int, metavar="N", help="fix the passes of a looped or routed model")


def add_int8(parser: Parser) -> None:
    parser.add_argument(
        "--int8", action="store_true", help="8-bit weights in ONNX Runtime, for faster decoding on a CPU"
    )


def add_sampling(parser: Parser, new_tokens: int) -> None:
    max_new_tokens_help = f"default {new_tokens}, or to the end of the context"
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=max_new_tokens_help)
    parser.add_argument(
        "--temperature", type=float, metavar="T", help="0 is greedy; default 0.8; 1 for names or a copy head"
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="0 is all; default 50, 200 with a copy head, all for names"
    )
    parser.add_argument("--top-p", type=float, metavar="P", help="default 1")
    parser.add_argument("--repetition-penalty", type=float, metavar="X", help="default 1")
    parser.add_argument("--seed", type=int, metavar="N", help="default: other text each time")
    add_depth(parser)
    add_int8(parser)
    add_trust_remote_code(parser)


def add_training(commands: "Commands") -> None:
    train = add_command(commands, "train", "Train a preset on your text, or on its published data")
    train.add_argument("preset", nargs="?", help="see `slmzoo list`; default sprint")
    train.add_argument("--config", metavar="FILE", help="these options in TOML, or the run.json of a run to repeat")
    add_data(train)
    add_run(train, "2,000, or fewer on little text")
    add_preset_choices(train)
    add_metadata_arguments(train)

    finetune = add_command(commands, "finetune", "Continue any causal language model on text, conversations or labels")
    finetune.add_argument("model", help="a directory or Hub id")
    add_data(finetune, required=True)
    add_run(finetune, "1,000 or 3 epochs")
    finetune.add_argument(
        "--task", choices=("generate", "classify"), help="classify learns a label column; default generate"
    )
    finetune.add_argument("--lora", action="store_true", help="train an adapter, and save it and the merged model")
    finetune.add_argument("--lora-rank", type=int, metavar="N", help="default 16")
    finetune.add_argument(
        "--extend-vocab", type=int, metavar="N", help="first add this many tokens for the text's script"
    )
    add_metadata_arguments(finetune)
    add_trust_remote_code(finetune)


def add_inference_commands(commands: "Commands") -> None:
    generate = add_command(commands, "generate", "Continue a prompt")
    generate.add_argument("model", help="a directory or Hub id")
    generate.add_argument("--prompt", metavar="TEXT", help="default: start a new document")
    generate.add_argument("-n", "--num-samples", dest="n", type=int, metavar="N", help="list this many samples")
    generate.add_argument("--show-depth", action="store_true", help="color each token by the passes that it took")
    generate.add_argument(
        "--no-token-healing",
        dest="token_healing",
        action="store_false",
        help="do not let the model extend the prompt's last token",
    )
    add_sampling(generate, 128)

    chat = add_command(commands, "chat", "Talk with a model that has a chat template")
    chat.add_argument("model", help="a directory or Hub id")
    chat.add_argument("--system", metavar="TEXT", help="a system message to open with")
    add_sampling(chat, 512)

    suggest = add_command(commands, "suggest", "Suggest whole words, as a keyboard does")
    suggest.add_argument("model", help="a directory, an ONNX export or a Hub id")
    suggest.add_argument("--prompt", metavar="TEXT", help="what has been typed; a final space asks for the next word")
    suggest.add_argument("-n", type=int, metavar="N", help="the number of words; default 3")
    add_int8(suggest)
    add_trust_remote_code(suggest)

    classify = add_command(commands, "classify", "Label texts with a classifier")
    classify.add_argument("model", help="a directory, an ONNX export or a Hub id")
    classify.add_argument("texts", nargs="*", metavar="text", help="default: each line of standard input")
    classify.add_argument("--json", action="store_true", help="print every label's probability")
    add_int8(classify)
    add_trust_remote_code(classify)

    serve = add_command(commands, "serve", "Serve models through OpenAI's API, and on a page")
    serve.add_argument("models", nargs="+", metavar="model", help="a directory, an ONNX export or a Hub id")
    serve.add_argument("--port", type=int, metavar="N", help="default 8000; 0 takes a free one")
    serve.add_argument(
        "--host", metavar="ADDRESS", help="default 127.0.0.1; any other machine's access needs an API key"
    )
    serve.add_argument("--api-key", metavar="KEY", help="SLMZOO_API_KEY sets it too, and hides it from other users")
    add_int8(serve)
    add_trust_remote_code(serve)

    evaluate = add_command(commands, "eval", "Score models and rank them; with no data, runs on their common test text")
    evaluate.add_argument("models", nargs="+", metavar="model", help="a directory or Hub id")
    add_data(evaluate)
    add_tasks(evaluate)
    evaluate.add_argument("--context", type=int, metavar="N", help="window length; default the model's")
    evaluate.add_argument("--keystrokes", action="store_true", help="also measure what word suggestions save")
    evaluate.add_argument("--save", action="store_true", help="add the result to the directory's record and card")
    evaluate.add_argument("--json", action="store_true")
    add_depth(evaluate)
    add_int8(evaluate)
    add_trust_remote_code(evaluate)

    plot = add_command(commands, "plot", "Overlay runs' curves")
    plot.add_argument("runs", nargs="+", metavar="run", help="a directory")
    plot.add_argument("--out", required=True, metavar="FILE", help="ending in .png, .svg or .pdf")
    plot.add_argument("--against", choices=("tokens", "time", "flops"), help="default tokens")


def add_export_commands(commands: "Commands") -> None:
    import_parser = add_command(commands, "import", "Convert an original author's checkpoint, or a GPT-2 one")
    import_parser.add_argument("source", help="a directory, a weights file, or OWNER/NAME[/SUBFOLDER] on the Hub")
    import_parser.add_argument("--out", required=True, metavar="DIR")
    import_parser.add_argument("--subfolder")
    add_tokenizer(import_parser)
    add_metadata_arguments(import_parser)

    export = add_command(commands, "export", "Write a model as ONNX, as GGUF, or as a stock Transformers class")
    export.add_argument("model", help="a directory or Hub id")
    export.add_argument("--format", required=True, choices=("onnx", "gguf", "transformers"))
    export.add_argument("--out", required=True, metavar="PATH")
    export.add_argument(
        "--precision",
        choices=("f32", "int8", "int4", "f16", "q8_0"),
        help="ONNX: f32 and int8 by default, or one of those or int4. GGUF: f16 by default, q8_0 or f32",
    )
    export.add_argument("--depth", type=int, metavar="N", help="for ONNX: fix the passes of a looped or routed model")
    export.add_argument(
        "--skip-cleaning", action="store_true", help="for GGUF: leave out the tokenizer's normalization"
    )
    add_trust_remote_code(export)

    card = add_command(commands, "card", "Bring a directory's model card up to date, with your edits")
    card.add_argument("model", help="a directory")
    card.add_argument("--no-samples", action="store_true", help="erase the samples and example prompt for good")
    card.add_argument("--prefer", choices=("mine", "new"), help="where your edit and a new figure collide")
    add_metadata_arguments(card)

    publish = add_command(
        commands, "publish", "Check a directory and upload it to the Hub; several become a collection"
    )
    publish.add_argument("model", nargs="+", help="a directory")
    publish.add_argument("--repo", required=True, metavar="OWNER/NAME")
    publish.add_argument("--public", action="store_true", help="a new repo is private otherwise")
    publish.add_argument("--dry-run", action="store_true", help="leave the upload to be read, and send nothing")
    publish.add_argument(
        "--replace", action="store_true", help="overwrite another model, or card edits made on the Hub"
    )
    publish.add_argument("--onnx", action="append", metavar="DIR", help="also upload this ONNX export of the model")
    add_metadata_arguments(publish)


def add_studies(commands: "Commands") -> None:
    studies = add_command(
        commands, "study", "Run an ablation, a sweep, the names ladder or a depth study"
    ).add_subparsers(dest="kind", required=True)
    ablation = add_command(studies, "ablation", "Compare arms over paired seeds")
    ablation.add_argument("arms", nargs="+", metavar="PRESET[,KEY=VALUE]", help="the first is the baseline")
    ablation.add_argument("--seeds", type=int, metavar="N", help="default 5")
    add_run(ablation, "300", seed=False)
    ablation.add_argument(
        "--equal", choices=("tokens", "flops", "params"), help="what each arm gets the same of; default tokens"
    )
    add_preset_choices(ablation)
    add_tasks(ablation)

    sweep = add_command(studies, "sweep", "Find a learning rate")
    sweep.add_argument("preset")
    sweep.add_argument("--rates", type=parse_numbers, metavar="A,B,...", help="default: five around the recipe's")
    sweep.add_argument("--range-test", action="store_true", help="one run with a climbing rate")
    add_run(sweep, "200", minutes=False)
    add_preset_choices(sweep)

    ladder = add_command(studies, "ladder", "Train every names preset, side by side")
    add_run(ladder, "2,000", minutes=False)
    add_recipe(ladder)
    for parser in (ablation, sweep, ladder):
        add_data(parser)

    depth = add_command(studies, "depth", "Plot a looped or routed model's quality against its speed at each depth")
    depth.add_argument("model", help="a directory or Hub id")
    add_data(depth, required=True)
    depth.add_argument("--out", required=True, metavar="DIR")
    depth.add_argument("--limit", type=int, metavar="N", help="only the first documents")
    depth.add_argument("--max-depth", type=int, metavar="N", help="default: twice the trained depth")

    reproduce = add_command(commands, "reproduce", "Run a write-up's own experiment, and compare with its figures")
    reproduce.add_argument("name", choices=list(PUBLICATIONS))
    reproduce.add_argument("--out", metavar="DIR", help="default runs/reproduce-NAME; the same command resumes here")
    add_data(reproduce)
    reproduce.add_argument("--minutes", type=float, metavar="M", help="scale down to this much training time in all")
    reproduce.add_argument("--seeds", type=int, metavar="N", help="for gdr; default 5")
    add_plan(reproduce)


def add_inspection(commands: "Commands") -> None:
    add_command(commands, "list", "Show the presets, with their parameter counts and exports")

    settings = add_command(commands, "settings", "Show the keys that --set takes, with their values and meanings")
    settings.add_argument("preset", nargs="?", help="default sprint")
    add_size(settings)
    add_recipe(settings)

    data = add_command(commands, "data", "Show what a run would read and how it would split it")
    data.add_argument("data", nargs="+", metavar="SOURCE", help=DATA_HELP)
    data.add_argument("--preset", help="default sprint; a names preset reads a list")
    add_recipe(data)
    add_set(data)
    data.add_argument("--json", action="store_true")

    check = add_command(commands, "check", "Run the test contract on a preset")
    check.add_argument("preset")


def build_parser() -> Parser:
    parser = Parser("slmzoo", description="Small language models that are ordinary Transformers models.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for add in (add_inspection, add_training, add_inference_commands, add_export_commands, add_studies):
        add(commands)
    return parser


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse `arguments`. An unknown option prints its subcommand's usage, not the top-level parser's."""
    options, unknown = build_parser().parse_known_args(arguments)
    parser = vars(options).pop("parser")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return options


def name_flags(message: str) -> str:
    """Replace each parameter name in backticks with its command-line flag, as `max_steps` with --max-steps."""
    flags = set()
    parsers = [build_parser()]
    while parsers:
        for action in parsers.pop()._actions:
            flags.update(action.option_strings)
            if isinstance(action.choices, dict):
                parsers += action.choices.values()

    def replace_name(match: re.Match[str]) -> str:
        flag = f"--{match[1].replace('_', '-')}"
        return flag if flag in flags else match[0]

    return re.sub(r"`(\w+)`", replace_name, message)
