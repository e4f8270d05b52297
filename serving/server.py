"""The listening socket and the ASGI server."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from ..inference.loading import ModelName, is_classifier
from ..runtime.errors import UsageError, truncate_message

if TYPE_CHECKING:
    from uvicorn import Server

# How long running requests may continue after Ctrl-C.
SHUTDOWN_TIMEOUT_SECONDS = 2


def open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"Cannot listen on {host} at port {port} ({truncate_message(error, 100)}). Choose another with `port`."
        ) from error
    # Its connections inherit this. Without it, each small write waits 40 ms for the one before to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def open_server(
    models: Sequence[ModelName], key: str | None, int8: bool, trust_remote_code: bool
) -> Iterator["Server"]:
    import uvicorn

    from .middleware import AccessControlMiddleware
    from .routes import make_api
    from .served_model import ServedClassifier, ServedModel, ServedModels
    from .web_ui import mount_web_ui

    with ExitStack() as exit_stack:
        served: ServedModels = {}
        for model in models:
            entry = (ServedClassifier if is_classifier(model) else ServedModel)(model, trust_remote_code, int8)
            served[entry.name] = entry
            if isinstance(entry, ServedModel):
                exit_stack.enter_context(closing(entry.worker))
        app = make_api(served)
        close_pages = mount_web_ui(app, served)

        class Server(uvicorn.Server):
            async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
                close_pages()  # An open page holds a connection that never ends by itself.
                await super().shutdown(sockets)

        options = {
            "log_level": "warning",
            "ws": "none",
            "server_header": False,
            "timeout_graceful_shutdown": SHUTDOWN_TIMEOUT_SECONDS,
        }
        yield Server(uvicorn.Config(AccessControlMiddleware(app, key), **options))  # pyright: ignore[reportArgumentType]
