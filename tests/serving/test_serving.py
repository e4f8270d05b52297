"""`slmzoo serve` as a process, with the real `openai` client."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import slmzoo
import torch
from chat_helpers import ANSWERS, make_messages
from docs_helpers import ROOT, find_code_blocks
from serving_helpers import is_busy, run_server, write_served_models
from testing_utils import DOCUMENTS
from transformers import AutoTokenizer

# The client warns that /v1/completions is deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
GREEDY = {"model": "mor-token", "prompt": "The", "temperature": 0, "max_tokens": 30}
QUESTION = make_messages("Balk dun sest!")


def make_client(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=120)


@pytest.fixture(scope="module")
def server(get_trained_directory, chat_model_directory, classifier_directory, session_directory):
    models = write_served_models(session_directory, get_trained_directory("mor-token"), chat_model_directory)
    with run_server(*models, classifier_directory) as process:
        yield process


@pytest.fixture
def client(server):
    with make_client(server) as client:
        yield client


def test_completions_equal_generate_whole_and_streamed(client, get_trained_directory):
    model_and_tokenizer = slmzoo.load(get_trained_directory("mor-token"))
    assert [model.id for model in client.models.list()] == ["mor-token", "chat", "endless", "topics"]
    assert client.models.retrieve("chat").id == "chat"
    answer = client.completions.create(**GREEDY)
    assert "The" + answer.choices[0].text == slmzoo.generate(
        model_and_tokenizer, "The", temperature=0, max_new_tokens=30
    )
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 30)
    assert answer.usage.total_tokens == 31 + len(model_and_tokenizer[1]("The")["input_ids"])
    *chunks, last = client.completions.create(**GREEDY, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].text for chunk in chunks) == answer.choices[0].text
    assert (chunks[-1].choices[0].finish_reason, last.usage, last.choices) == ("length", answer.usage, [])

    sampled = GREEDY | {"temperature": 0.9, "top_p": 0.9, "seed": 5}
    texts = [choice.text for choice in client.completions.create(**sampled | {"prompt": ["The", "The"]}, n=2).choices]
    assert texts[:2] == texts[2:] and texts[0] != texts[1]
    assert "The" + texts[0] == slmzoo.generate(
        model_and_tokenizer, "The", temperature=0.9, top_p=0.9, seed=5, max_new_tokens=30
    )
    stop = texts[0][15:21]
    for stream in (False, True):
        answer = client.completions.create(**sampled, stop=[stop], stream=stream)
        choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
        assert "".join(choice.text for choice in choices) == texts[0].partition(stop)[0]
        assert choices[-1].finish_reason == "stop"

    unending = {"model": "mor-token", "prompt": "The", "logit_bias": {str(model_and_tokenizer[1].eos_token_id): -100}}
    assert (
        client.completions.create(**unending).usage.total_tokens
        == model_and_tokenizer[0].config.max_position_embeddings
    )
    generated = (
        client.completions.create(**GREEDY, frequency_penalty=2, presence_penalty=2, logprobs=0).choices[0].logprobs
    )
    assert len(set(generated.tokens)) > 20


def test_log_probabilities_are_models_own(client, get_trained_directory):
    model, tokenizer = slmzoo.load(get_trained_directory("mor-token"))
    ids = [tokenizer.bos_token_id, *tokenizer("The name नेपाल")["input_ids"]]
    expected = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    options = {"model": "mor-token", "prompt": ids, "echo": True, "logprobs": 2, "temperature": 0}
    choice = client.completions.create(**options, max_tokens=1).choices[0]
    expected_logprobs = [None, *expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
    assert choice.logprobs.token_logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    assert [*choice.logprobs.top_logprobs[-1].values()] == pytest.approx(expected[-1].topk(2).values.tolist(), abs=1e-4)
    assert "bytes:\\xe0" in choice.logprobs.tokens and choice.logprobs.text_offset[-1] == len("The name नेपाल")
    for prompt in ("The name नेपाल", "caf\ufffd", "a </s> b"):
        assert client.completions.create(**options | {"prompt": prompt}, max_tokens=0).choices[0].text == prompt


def test_chat_model_answers_and_stops(client):
    options = {"model": "chat", "messages": QUESTION, "temperature": 0}
    (choice,) = client.chat.completions.create(**options, logprobs=True, top_logprobs=3).choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", ANSWERS[1], "stop")
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == ANSWERS[1]
    assert all(
        entry.top_logprobs[0].token == entry.token and len(entry.top_logprobs) == 3 for entry in choice.logprobs.content
    )
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    with client.chat.completions.stream(**options | {"messages": parts}) as stream:
        assert stream.get_final_completion().choices[0].message.content == ANSWERS[1]
    assert client.chat.completions.create(**options, max_completion_tokens=1).choices[0].finish_reason == "length"


def test_generated_eos_has_logprob(client, get_trained_directory):
    tokenizer = AutoTokenizer.from_pretrained(get_trained_directory("mor-token"))
    ids = tokenizer("The name")["input_ids"]
    options = {"prompt": ids, "echo": True, "logprobs": 1, "logit_bias": {str(tokenizer.eos_token_id): 100}}
    (choice,) = client.completions.create(**GREEDY | options).choices
    assert len(choice.logprobs.token_logprobs) == len(ids) + 1
    assert (choice.text, choice.logprobs.tokens[-1]) == ("The name", tokenizer.eos_token)


def test_healed_logprob_tokens_join_to_text(client, get_trained_directory):
    (choice,) = client.completions.create(**GREEDY | {"prompt": "The name of "}, logprobs=2).choices
    assert "".join(choice.logprobs.tokens) == choice.text
    assert "The name of " + choice.text == slmzoo.generate(
        get_trained_directory("mor-token"), "The name of ", temperature=0, max_new_tokens=30
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_p": 0},
        {"temperature": 1e-9},
        {"top_k": -1},
        {
            "parallel_tool_calls": False,
            "tool_choice": "auto",
            "service_tier": "auto",
            "store": True,
            "prompt_cache_key": "a",
        },
    ],
)
def test_harmless_fields_are_accepted(client, fields):
    (choice,) = client.chat.completions.create(
        model="chat", messages=QUESTION, temperature=0, extra_body=fields
    ).choices
    assert choice.message.content == ANSWERS[1]


def test_trailing_assistant_message_is_continued(client):
    messages = [*QUESTION, {"role": "assistant", "content": "No, it"}]
    (choice,) = client.chat.completions.create(model="chat", messages=messages, temperature=0).choices
    assert "No, it" + choice.message.content == ANSWERS[1]


def test_health_route_answers(server):
    assert server.web.get(f"{server.url}/health").json() == {"status": "ok"}


@pytest.mark.parametrize("add_bos_token", [False, True])
@pytest.mark.parametrize(
    ("tokenized_requests", "batch_size", "num_concurrent"), [(True, 1, 1), (True, 3, 2), (False, 1, 1), (False, 3, 1)]
)
def test_lm_eval_local_completions_equals_hf_backend(
    server, get_trained_directory, add_bos_token, tokenized_requests, batch_size, num_concurrent
):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    model, tokenizer = slmzoo.load(get_trained_directory("mor-token"))
    context = model.config.max_position_embeddings
    api_options = {"tokenized_requests": tokenized_requests, "batch_size": batch_size, "num_concurrent": num_concurrent}
    remote = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model="mor-token",
        tokenizer=str(get_trained_directory("mor-token")),
        max_length=context,
        add_bos_token=add_bos_token,
        **api_options,
    )
    local = HFLM(model, tokenizer=tokenizer, backend="causal", add_bos_token=add_bos_token)
    texts = [" ".join(text.split()[1:12]) for text in DOCUMENTS[:6]]

    def run_both(method, arguments):
        requests = [Instance(method, {}, argument, index) for index, argument in enumerate(arguments)]
        return [getattr(backend, method)(requests) for backend in (remote, local)]

    pairs = [(text.rpartition(" ")[0], " " + text.rpartition(" ")[2]) for text in texts] + [("", texts[0])]
    actual, expected = run_both("loglikelihood", pairs)
    assert [score for score, _ in actual] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
    if not add_bos_token:  # With it, the API backend scores a second start token.
        actual, expected = run_both("loglikelihood_rolling", [(text,) for text in texts])
        assert actual == pytest.approx(expected, abs=1e-3)
    # A text prompt always gets a start token.
    if tokenized_requests or add_bos_token:
        settings = {"until": ["\n\n"], "max_gen_toks": 8, "do_sample": False}
        requests = [Instance("generate_until", {}, (text, settings), 0) for text in texts]
        unhealed = [Instance("generate_until", {}, (text, settings | {"token_healing": False}), 0) for text in texts]
        continuations = remote.generate_until(requests if tokenized_requests else unhealed)
        # The hf backend decodes a continuation alone, so it takes a leading space for the tokenizer's prefix.
        assert [text.removeprefix(" ") for text in continuations] == local.generate_until(requests)


def test_documented_client_runs(server, capsys):
    (code,) = find_code_blocks(ROOT / "docs/serving.md", "python")
    scope = {}
    exec(code.replace("http://127.0.0.1:8000", server.url), scope)
    scope["client"].close()
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("model", ["mor-token", "chat", "endless"])
def test_eight_clients_get_text_that_each_gets_alone(client, model):
    def ask(number):
        options = GREEDY | {"model": model, "prompt": "The class " * number + "of", "max_tokens": 60 - 5 * number}
        return client.completions.create(**options).choices[0].text

    alone = [*map(ask, range(8))]
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(ask, [*range(8)] * 2)] == alone * 2


@pytest.mark.parametrize("stream", [False, True])
def test_dropped_client_stops_its_work(server, stream):
    body = json.dumps({"model": "endless", "temperature": 0, "stream": stream})
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        assert any(is_busy(server) for _ in range(10))
    assert not all(is_busy(server) for _ in range(10))


def test_bad_requests_get_error_body(server, client):
    def get_status(path="/v1/completions", method="POST", **options):
        response = server.web.request(method, server.url + path, **options)
        assert response.json()["error"]["message"]
        return response.status_code

    for change in (
        *({"prompt": value} for value in ([], [[]], [-1], [10**9], 5, [1, "a"], "word " * 5000, ["a"] * 200)),
        *({"temperature": value} for value in (-1, "hot", 1e9)),
        *({"max_tokens": value} for value in (-1, 1.5, True)),
        *({"n": 0}, {"n": 10**6}, {"top_p": 2}, {"stop": [""]}, {"logprobs": 99}, {"logit_bias": {"99999": 1}}),
        *({"suffix": "x"}, {"best_of": 2}, {"tempature": 1}, {"model": None}),
    ):
        assert get_status(json=GREEDY | change) == 400, change
    for body in (
        b"",
        b"{",
        b"[]",
        b"\xff",
        b"[" * 10**5,
        b'{"model": "chat", "prompt": "\\ud800"}',
        b'{"model": "chat", "top_p": NaN}',
    ):
        assert get_status(data=body) == 400, body[:30]
    for change in (
        {"messages": []},
        {"model": "mor-token"},
        {"tools": [{}]},
        {"messages": [*QUESTION, {"role": "assistant", "content": "Yes", "tool_calls": [{"id": "1"}]}]},
        {"response_format": {"type": "json_object"}},
    ):
        assert get_status("/v1/chat/completions", json={"model": "chat", "messages": QUESTION} | change) == 400
    assert get_status(data=b" " * 2**21) == get_status(data=iter([b" " * 2**19] * 3)) == 413
    assert get_status(json=GREEDY, headers={"Origin": "http://elsewhere.example"}) == 403
    assert get_status("/v1/models", "GET", headers={"Host": "elsewhere.example"}) == 403
    assert (
        get_status("/gradio_api/upload")
        == get_status(f"/gradio_api/file={ROOT}/LICENSE", "GET")
        == get_status("/v1/embeddings")
        == 404
    )
    with pytest.raises(openai.NotFoundError, match="Choose from mor-token"):
        client.completions.create(**GREEDY | {"model": "distilbert/distilgpt2"})
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(**GREEDY | {"prompt": "word " * 5000})
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(slmzoo.UsageError, match="Choose another with `port`"):
        slmzoo.serve("absent", port=int(server.url.rpartition(":")[2]))


def test_api_key_protects_api_and_web_ui(get_trained_directory):
    with run_server(get_trained_directory("names-lstm"), SLMZOO_API_KEY="secret") as server:
        with make_client(server, "guess") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        with make_client(server, "secret") as client:
            assert client.completions.create(model="names-lstm", prompt="").choices[0].text.isalpha()
        assert server.web.get(f"{server.url}/health").json() == {"status": "ok"}
        for auth, status in ((None, 401), (("me", "guess"), 401), (("me", "secret"), 200)):
            assert server.web.get(server.url, auth=auth).status_code == status


def test_suggestions_and_classifications_equal_python_api(server, get_trained_directory, classifier_directory):
    def post(route, **body):
        return server.web.post(f"{server.url}/v1/{route}", json=body)

    expected = slmzoo.suggest(get_trained_directory("mor-token"), "The cl", n=2)
    assert post("suggestions", model="mor-token", prompt="The cl", n=2).json()["suggestions"] == expected
    texts = ["a mango", "the hammer"]
    rows = post("classifications", model="topics", input=texts).json()["data"]
    assert [row["scores"] for row in rows] == [
        pytest.approx(prediction.scores) for prediction in slmzoo.classify(classifier_directory, texts)
    ]
    for response in (
        post("suggestions", model="topics"),
        post("suggestions", model="mor-token", n=0),
        post("suggestions", model="mor-token", n=10**6),
        post("classifications", model="mor-token", input="a"),
        post("classifications", model="topics", input=[]),
        post("classifications", model="topics", input=" "),
        post("completions", model="topics"),
    ):
        assert response.status_code == 400 and response.json()["error"]["message"]
