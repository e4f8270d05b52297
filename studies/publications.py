"""The write-ups that `slmzoo reproduce` repeats, as data. Their sizes, data and recipes are in the presets."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Figure(NamedTuple):
    label: str
    # The keys that lead to our value in the experiment's result.
    path: tuple[str, ...]
    published: float | None


@dataclass(frozen=True)
class Publication:
    title: str
    # In Markdown.
    credit: str
    experiment: Literal["run", "ablation", "ladder"]
    figures: tuple[Figure, ...]
    # Why our figures and theirs cannot be compared exactly, even at full scale.
    differences: tuple[str, ...]
    presets: tuple[str, ...] = ()
    settings: dict[str, object] = field(default_factory=dict)
    steps: int | None = None
    # Of the authors' largest run.
    parameters: int | None = None
    tokens: int | None = None
    cost: str | None = None


OWN_SPLIT = "Our held-out documents are not theirs, and we score each document alone rather than in packed blocks."
OWN_TOKENIZER = "Our tokenizer is trained anew, so a token covers a slightly different amount of text."


def describe_indic_gpt(language: str, tokens: int, validation: float, test: float, bits: float) -> Publication:
    return Publication(
        f"The {language} GPT",
        "Prateek-Tiwari10's [LMA Phase 2](https://huggingface.co/Prateek-Tiwari10/LMA_phase2)",
        "run",
        (
            Figure("Validation loss", ("validation", "nats_per_token"), validation),
            Figure("Test loss", ("test", "nats_per_token"), test),
            Figure("Test bits per byte", ("test", "bits_per_byte"), bits),
        ),
        (
            "Their corpus is not published. Ours is FineWeb-2, so both the training text and the test text differ.",
            OWN_TOKENIZER,
        ),
        presets=(f"{language.lower()}-gpt",),
        parameters=27_882_176,
        tokens=tokens,
    )


GDR_TRAINING_LOSSES = {"gdr-a": 3.4880, "gdr-b": 3.4852, "gdr-c": 3.4771, "gdr-d": 3.4702}
# The essay states no losses, so these are from makemore and its lectures, which it follows.
MAKEMORE_LOSSES = {
    "names-bigram": None,
    "names-neural-bigram": 2.48,
    "names-mlp": 2.170,
    "names-mlp-bn": 2.105,
    "names-cnn": 1.993,
    "names-rnn": None,
    "names-lstm": None,
    "names-gru": None,
    "names-transformer": 1.92,
}

PUBLICATIONS = {
    "mor": Publication(
        "Mixture of Recursion",
        "Girinath11's [Recursive Language Model](https://huggingface.co/Girinath11/recursive-language-model-48m)",
        "run",
        (
            Figure("Validation loss", ("validation", "nats_per_token"), 4.59),
            Figure("Validation perplexity", ("validation", "perplexity"), 98.86),
        ),
        (
            "Their router reads the whole sequence, later tokens included. Ours is causal.",
            "Their evaluation loss includes the router's loss, and ours does not.",
            "They validate on 1,000 FineWeb-Edu documents cut at 384 tokens, and we on whole documents of the mixture.",
        ),
        presets=("mor",),
        parameters=48_208_641,
        tokens=4686 * 32 * 384,
        cost="2 h 11 min on one T4",
    ),
    "gdr": Publication(
        "The GDR ablation",
        "NAME0x0's [HAGI ablation](https://huggingface.co/NAME0x0/hagi-ablation-a)",
        "ablation",
        (
            *(
                Figure(f"{arm}, loss on training text", ("seen_text_loss", arm), loss)
                for arm, loss in GDR_TRAINING_LOSSES.items()
            ),
            Figure("D - B, held out", ("difference", "gdr-d", "gdr-b"), 0.0175),
            Figure("D-nogeo - B, held out", ("difference", "gdr-d-nogeo", "gdr-b"), 0.0176),
        ),
        (
            "Their training-text losses and their D-nogeo difference are of one seed. Ours are means over all seeds.",
            "Their held-out comparison appears to come from shorter runs than their training-text losses.",
            OWN_SPLIT,
        ),
        presets=(*GDR_TRAINING_LOSSES, "gdr-d-nogeo"),
        steps=7630,
        parameters=114_630_146,
        tokens=7630 * 65536,
        cost="one A100, for a time that they do not state",
    ),
    "hindi": describe_indic_gpt("Hindi", 508_604_908, 3.5392, 3.5341, 0.4883),
    "nepali": describe_indic_gpt("Nepali", 507_953_177, 3.8935, 3.9183, 0.4315),
    "c4": Publication(
        "C4 GPT-mini",
        "GiangSon-5's [C4 GPT-mini](https://huggingface.co/GiangSon-5/c4-gpt-mini-causallm)",
        "run",
        (
            Figure("Validation loss", ("validation", "nats_per_token"), 4.5382),
            Figure("Test loss", ("test", "nats_per_token"), 4.5744),
            Figure("Test perplexity", ("test", "perplexity"), 96.97),
        ),
        (OWN_SPLIT, OWN_TOKENIZER),
        presets=("c4-gpt-mini",),
        parameters=44_909_056,
        tokens=203_816_960,
        cost="27.4 min on one A100",
    ),
    "names": Publication(
        "The names ladder",
        "an essay that follows Andrej Karpathy's [makemore](https://github.com/karpathy/makemore)",
        "ladder",
        tuple(Figure(f"{name}, test loss", (name,), loss) for name, loss in MAKEMORE_LOSSES.items()),
        (
            "The essay states no losses, so the published figures are makemore's, on its own random splits.",
            "Every model gets the essay's plain SGD for the same steps. makemore trains longer, and some with AdamW.",
        ),
        settings={"split": "random"},
        steps=10_000,
    ),
}
