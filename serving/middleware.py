"""Who may reach the server, and how much they may send."""

import asyncio
import base64
import binascii
import hmac
import ipaddress
import re
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .responses import make_error_response

MAX_BODY_BYTES = 2**20
# Gradio also has routes that store, read and fetch files. The web UI needs none of them.
ALLOWED_ROUTES = re.compile(
    r"(GET|POST) /v1/.*|POST /gradio_api/(queue/join|cancel|reset)|GET /gradio_api/(app_id|queue/data|heartbeat/[\w-]+)"
    r"|GET /(config|theme\.css|favicon\.ico|(assets|static|svelte)/.*)?"
)


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def get_request_key(headers: Headers) -> bytes:
    """Return an API client's bearer token, or the password that a browser asked for."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return credentials.strip().encode("latin-1")
    try:
        return base64.b64decode(credentials.encode("latin-1")).partition(b":")[2]
    except binascii.Error:
        return b""


def make_too_large_response() -> Response:
    return make_error_response(413, f"A request may have at most {MAX_BODY_BYTES:,} bytes")


class AccessControlMiddleware:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self.app = app
        self.key = key

    def validate_request(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        origin = headers.get("origin")
        length = headers.get("content-length", "")
        if self.key and not hmac.compare_digest(get_request_key(headers), self.key.encode()):
            response = make_error_response(
                401, "This server needs its API key. In a browser, that is the password.", "invalid_api_key"
            )
            response.headers["WWW-Authenticate"] = 'Basic realm="slmzoo", charset="UTF-8"'
            return response
        # A web page can make a browser call this machine, under the page's own host name (DNS rebinding) or under ours.
        if not self.key and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return make_error_response(403, "To be reached by another name, the server needs an API key")
        if origin is not None and origin.partition("://")[2] != host:
            return make_error_response(403, "Pages of other sites may not call this server")
        if not ALLOWED_ROUTES.fullmatch(f"{scope['method']} {scope['path']}"):
            return make_error_response(404, "This server has a page at / and its API below /v1")
        return make_too_large_response() if length.isdecimal() and int(length) > MAX_BODY_BYTES else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        # Health probes send no key, and the answer says nothing about the models.
        is_health_probe = (scope["method"], scope["path"]) == ("GET", "/health")
        if not is_health_probe and (response := self.validate_request(scope)):
            return await response(scope, receive, send)
        # A body need not state its length, so it is read here, up to the limit.
        body = bytearray()
        is_complete = False
        while not is_complete:
            if (message := await receive())["type"] == "http.disconnect":
                return
            body += message.get("body", b"")
            is_complete = not message.get("more_body")
            if len(body) > MAX_BODY_BYTES:
                return await make_too_large_response()(scope, receive, send)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay_body() -> Message:
            return unread.pop() if unread else await receive()

        # Shutdown cancels the requests that are still running, which is no failure to log.
        with suppress(asyncio.CancelledError):
            await self.app(scope, replay_body, send)
