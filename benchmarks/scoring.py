"""Scoring beside lm-evaluation-harness at its best batch size, on the same model in fp32.

python benchmarks/scoring.py [--full]
"""

import math
from functools import partial
from itertools import islice

from common import DATA, load_or_measure, print_header, print_row, require_data
from decoding import build_paper_model, english_tokenizer, measure_median_seconds
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from reference_models import build_reference_model
from slmzoo.evaluation.perplexity import score_documents
from slmzoo.preprocessing.reader import DatasetReader
from slmzoo.preprocessing.sources import to_sources

TEXTS = {"Short: 128 FLORES sentences": ("flores_dev_en", 128), "Long: a WikiText-2 article": ("wikitext2_raw_test", 1)}
BATCH_SIZES = (1, 8, 32)


def compare_with_harness(file: str, count: int) -> dict[str, float]:
    model = build_paper_model("c4-gpt-mini")
    tokenizer = english_tokenizer()
    with DatasetReader(to_sources(DATA / f"{file}.jsonl.gz")) as reader:
        texts = list(islice(reader.documents(), count))
    requests = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in texts]
    totals = {}

    def measure_slmzoo() -> None:
        totals["slmzoo"] = score_documents(model, tokenizer, texts)

    def harness(wrapped: HFLM) -> None:
        totals["harness"] = -sum(wrapped.loglikelihood_rolling(requests, disable_tqdm=True))

    peers = [partial(harness, HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=n)) for n in BATCH_SIZES]
    local, *peer_result = measure_median_seconds(measure_slmzoo, *peers)
    assert math.isclose(totals["slmzoo"].nats, totals["harness"], rel_tol=1e-5)
    best = min(peer_result)
    tokens = totals["slmzoo"].tokens
    stock = HFLM(
        build_reference_model(model, 0).eval().to(model.device),
        tokenizer=tokenizer,
        batch_size=BATCH_SIZES[peer_result.index(best)],
    )
    (plain,) = measure_median_seconds(partial(harness, stock))
    return {"slmzoo": tokens / local, "same": tokens / best, "stock": tokens / plain}


if __name__ == "__main__":
    require_data()
    print_header(["Documents", "Tokens/s", "Against the harness on our model", "On the stock class"])
    for label, source in TEXTS.items():
        rates = load_or_measure(compare_with_harness, *source)
        print_row(
            [label, f"{rates['slmzoo']:,.0f}", *(f"{rates['slmzoo'] / rates[key]:.2f}x" for key in ("same", "stock"))]
        )
