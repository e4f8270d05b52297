"""`slmzoo serve`."""

import os
from collections.abc import Sequence
from importlib.util import find_spec

from ..inference.loading import ModelName, get_display_name
from ..runtime.errors import UsageError
from ..serving.server import open_listener, open_server

API_KEY_VARIABLE = "SLMZOO_API_KEY"


def serve(
    models: ModelName | Sequence[ModelName],
    *,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    int8: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Serve models with OpenAI's API at /v1 and a web UI at /, until interrupted.

    Args:
        models: Directories, ONNX exports or Hub ids.
        port: The TCP port. 0 takes a free one.
        host: The address to listen on. One that is not loopback needs an API key.
        api_key: The key that clients must send. The default is $SLMZOO_API_KEY.
        int8: Run the models' 8-bit graphs in ONNX Runtime.
        trust_remote_code: Allow models that bring their own code.

    Raises:
        UsageError: If a model cannot be loaded, the port is in use, or a key is missing.
    """
    if missing := [name for name in ("fastapi", "uvicorn", "gradio") if find_spec(name) is None]:
        raise UsageError(f"Serving needs the `serve` extra: pip install {' '.join(missing)}")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    from ..serving.middleware import is_loopback

    models = [models] if isinstance(models, str | os.PathLike) else models
    key = api_key or os.environ.get(API_KEY_VARIABLE)
    names = [get_display_name(model) for model in models]
    if not names or len(set(names)) < len(names):
        raise UsageError("Name at least one model. Each is served under its directory's name, so those must differ.")
    if not key and not is_loopback(host):
        raise UsageError(
            f"Others could reach {host or 'every address'}, so the server needs an API key. Set {API_KEY_VARIABLE}."
        )
    with open_listener(host, port) as listener, open_server(models, key, int8, trust_remote_code) as server:
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        print(f"Serving {', '.join(names)} at {address}, with OpenAI's API at {address}/v1", flush=True)
        server.run([listener])
