"""One replica: the usual app and engine in a Ray actor, which takes requests from the router."""

import asyncio
import threading
from collections.abc import AsyncIterator
from dataclasses import replace

from starlette.types import Message

from vkq.api.loader import Loader
from vkq.api.options import Options
from vkq.backends import choose_backend, list_devices
from vkq.errors import DeviceError
from vkq.server.app import build_app
from vkq.server.settings import Settings
from vkq.server.worker import Worker


class Replica:
    def __init__(self, model: str, options: Options, settings: Settings) -> None:
        import ray

        loader = Loader(model, on_gpu(options, ray.get_gpu_ids()))
        engine = loader.start()
        self._worker, self._context = Worker(engine), engine.context
        self._app = build_app(engine, loader.tokenizer, self._worker, settings)
        threading.Thread(target=self._generate, daemon=True).start()

    def context(self) -> int:
        return self._context

    def check_health(self) -> None:
        """Ray replaces a replica when this raises."""
        if self._worker.failure is not None:
            raise DeviceError(str(self._worker.failure))

    async def post(self, path: str, body: bytes) -> AsyncIterator[Message]:
        """The answer's ASGI messages. The router cancels this when its client leaves."""
        received: asyncio.Queue[Message] = asyncio.Queue()
        sent: asyncio.Queue[Message | None] = asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        scope = {"type": "http", "method": "POST", "path": path, "headers": [], "query_string": b""}
        running = asyncio.ensure_future(self._app(scope, received.get, sent.put))
        running.add_done_callback(lambda _: sent.put_nowait(None))
        try:
            while message := await sent.get():
                yield message
        finally:
            received.put_nowait({"type": "http.disconnect"})

    def _generate(self) -> None:
        while self._worker.failure is None:
            self._worker.run_once()


def gpus_of(options: Options) -> list[int]:
    """The indices of this machine's GPUs, as the chosen backend numbers them."""
    backend = "vulkan" if options.profile else options.backend
    if backend == "numpy":
        return []
    backend = choose_backend(None) if backend == "auto" else backend
    return [d.index for d in list_devices() if d.backend == backend and d.is_gpu and d.usable]


def on_gpu(options: Options, assigned: list[int | str]) -> Options:
    """Ray hides the other GPUs from CUDA, but Vulkan still lists them all."""
    if not assigned or len(gpus := gpus_of(options)) < 2:
        return options
    if not str(assigned[0]).isdecimal() or int(assigned[0]) >= len(gpus):
        raise DeviceError(f"Ray's GPU {assigned[0]} is not among Vulkan's: use --backend cuda")
    return replace(options, device=gpus[int(assigned[0])])
