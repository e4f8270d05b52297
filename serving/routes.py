"""The routes of OpenAI's API."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import closing

from fastapi import FastAPI, Request
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from ..inference.prompts import ContextLengthError, Prompt
from ..inference.request_state import OutputToken, RequestState
from ..inference.sampling import SamplingParams
from ..runtime.errors import UsageError, truncate_message
from ..runtime.logging_utils import log_info
from .request_schemas import ChatCompletionRequest, ClassificationRequest, CompletionRequest, SuggestionRequest
from .responses import ChatResponseBuilder, CompletionResponseBuilder, Json, make_error_body, make_error_response
from .served_model import ServedClassifier, ServedModel, ServedModels, require_classifier, require_language_model
from .worker import OutputStream, QueueFullError

# nginx's status for a client that has disconnected.
CLIENT_CLOSED = 499


class ModelNotFoundError(UsageError):
    pass


def handle_request_error(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        # Where a field may have several types, the error that got furthest says most.
        detail = max(
            error.errors(include_input=False), key=lambda entry: (len(entry["loc"]), entry["type"] != "missing")
        )
        field = truncate_message(detail["loc"][0], 100) if detail["loc"] else None
        reason = detail["msg"]
        if detail["type"] == "extra_forbidden" or detail["loc"][-1:] in (("tools",), ("tool_calls",)):
            reason = f"this server does not support {truncate_message(detail['loc'][-1], 100)}"
        elif detail["loc"][-1:] == ("type",):
            reason = "this server takes and gives only plain text"
        return make_error_response(400, f"{field or 'The body'}: {reason}", param=field)
    if isinstance(error, QueueFullError):
        return make_error_response(429, str(error), "rate_limit_exceeded")
    if isinstance(error, HTTPException):
        return make_error_response(error.status_code, error.detail)
    if isinstance(error, ModelNotFoundError):
        return make_error_response(404, str(error), "model_not_found", "model")
    return make_error_response(
        400, str(error), "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    )


def report_failure(builder: CompletionResponseBuilder, error: Exception) -> Json:
    """Log the failure and return a generic error body, since the reason may name local files."""
    log_info(f"{builder.served.name} failed on a request: {truncate_message(error)}")
    return make_error_body(500, "The model failed on this request")


def format_event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


class SSEResponse(StreamingResponse):
    def __init__(self, builder: CompletionResponseBuilder, stream: OutputStream, with_usage: bool) -> None:
        self.stream = stream
        events = self.generate_events(builder, with_usage)
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    async def generate_events(self, builder: CompletionResponseBuilder, with_usage: bool) -> AsyncGenerator[str]:
        try:
            # A slow reader gets several tokens at once.
            async for outputs in self.stream:
                tokens_by_choice = defaultdict(list)
                for index, token in outputs:
                    tokens_by_choice[index].append(token)
                yield "".join(
                    format_event(builder.build_chunk(index, tokens)) for index, tokens in tokens_by_choice.items()
                )
        except Exception as error:
            yield format_event(report_failure(builder, error))
            return
        if with_usage:
            yield format_event(builder.build_usage_chunk())
        yield "data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Send the events, and abort the requests if the client disconnects."""
        with closing(self.stream):
            await super().__call__(scope, receive, send)


async def collect_response(builder: CompletionResponseBuilder, stream: OutputStream) -> Response:
    tokens: list[list[OutputToken]] = [[] for _ in builder.requests]
    try:
        async for outputs in stream:
            for index, token in outputs:
                tokens[index].append(token)
    except Exception as error:
        return JSONResponse(report_failure(builder, error), 500)
    return JSONResponse(builder.build_response(tokens))


async def send_response(
    request: Request, body: CompletionRequest | ChatCompletionRequest, builder: CompletionResponseBuilder
) -> Response:
    stream = OutputStream([(builder.served.worker, state) for state in builder.requests], is_incremental=body.stream)
    if body.stream:
        return SSEResponse(builder, stream, body.stream_options.include_usage)
    response = asyncio.ensure_future(collect_response(builder, stream))
    # The body has been read, so the next message can only say that the client has disconnected.
    disconnection = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([response, disconnection], return_when=asyncio.FIRST_COMPLETED)
        return response.result() if response.done() else Response(status_code=CLIENT_CLOSED)
    finally:
        stream.close()
        response.cancel()
        disconnection.cancel()


def build_choices(served: ServedModel, prompt: Prompt, params: SamplingParams, count: int) -> list[RequestState]:
    return [RequestState(served.pair, prompt, params.offset_seed(index)) for index in range(count)]


def make_api(models: ServedModels) -> FastAPI:
    app = FastAPI(openapi_url=None)
    started = int(time.time())
    for kind in (UsageError, ValidationError, HTTPException):
        app.add_exception_handler(kind, handle_request_error)

    def get_served_model(name: str) -> ServedModel | ServedClassifier:
        if name not in models:
            raise ModelNotFoundError(f"There is no model {name[:100]!r} here. Choose from {', '.join(models)}.")
        return models[name]

    @app.get("/health")
    async def get_health() -> Response:
        is_healthy = all(
            served.worker.thread.is_alive() for served in models.values() if isinstance(served, ServedModel)
        )
        return JSONResponse({"status": "ok" if is_healthy else "failed"}, 200 if is_healthy else 503)

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "slmzoo",
            "max_model_len": get_served_model(name).max_length,
        }

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [await show_model(name) for name in models]}

    def build_completion(body: CompletionRequest) -> CompletionResponseBuilder:
        served = require_language_model(get_served_model(body.model))
        params = body.to_sampling_params()
        requests = []
        for raw_prompt in body.prompts():
            if isinstance(raw_prompt, str):
                prompt = served.encoder.encode_text(raw_prompt, params)
            else:
                prompt = served.encoder.encode_ids(raw_prompt, params)
            requests += build_choices(served, prompt, params, body.n)
        return CompletionResponseBuilder(served, requests, body.n)

    def build_chat_completion(body: ChatCompletionRequest) -> CompletionResponseBuilder:
        served = require_language_model(get_served_model(body.model))
        params = body.to_sampling_params()
        prompt = served.encoder.encode_messages([message.to_chat_message() for message in body.messages], params)
        return ChatResponseBuilder(served, build_choices(served, prompt, params, body.n), body.n)

    # Tokenizing a long prompt must not hold up the other clients' streams.
    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = CompletionRequest.model_validate_json(await request.body())
        return await send_response(request, body, await asyncio.to_thread(build_completion, body))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = ChatCompletionRequest.model_validate_json(await request.body())
        return await send_response(request, body, await asyncio.to_thread(build_chat_completion, body))

    @app.post("/v1/suggestions")
    async def suggest(request: Request) -> Json:
        body = SuggestionRequest.model_validate_json(await request.body())
        served = require_language_model(get_served_model(body.model))
        words = await asyncio.to_thread(lambda: served.suggester.suggest(body.prompt, body.n))
        return {"object": "suggestions", "model": served.name, "suggestions": words}

    @app.post("/v1/classifications")
    async def classify(request: Request) -> Json:
        body = ClassificationRequest.model_validate_json(await request.body())
        served = require_classifier(get_served_model(body.model))
        texts = [body.input] if isinstance(body.input, str) else body.input
        predictions = await asyncio.to_thread(served.classifier.classify, texts)
        data = [{"index": index, **prediction._asdict()} for index, prediction in enumerate(predictions)]
        return {"object": "list", "model": served.name, "data": data}

    @app.api_route("/v1/{path:path}", methods=["GET", "POST"])
    async def handle_unknown_route() -> Response:
        return make_error_response(
            404,
            "Below /v1 are GET models, and POST completions, chat/completions, suggestions and classifications",
        )

    return app
