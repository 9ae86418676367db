"""What a request must pass before it is parsed."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from vkq.server.errors import ApiError
from vkq.server.settings import Settings

T = TypeVar("T")
_LARGE_BODY = 1 << 16  # bytes


class HostGuard:
    """Refuses a page whose own domain resolves to this machine, which CORS would let in.

    Only browsers send `Origin`, so programs behind a proxy may use any `Host`.
    """

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.active = settings.api_key is None and "*" not in settings.origins
        self._app, self._origins = app, settings.origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if self.active and scope["type"] == "http":
            headers = Request(scope).headers
            origin, host = headers.get("origin"), headers.get("host", "")
            if origin is not None and origin not in self._origins and not _is_local(host):
                message = f"pages from {origin} may not call this server: add --cors-origin"
                app = ApiError(403, message, code="foreign_host").response(scope["path"])
        await app(scope, receive, send)


class Workshop:
    """Runs the work on a body in a thread. Large ones take turns, as they need much memory."""

    def __init__(self) -> None:
        self._large = asyncio.Semaphore(2)

    async def run(self, work: Callable[[bytes], T], body: bytes) -> T:
        if len(body) < _LARGE_BODY:
            return await run_in_threadpool(work, body)
        async with self._large:
            return await run_in_threadpool(work, body)


def _is_local(host: str) -> bool:
    """Whether nobody else's DNS can stand behind this `Host`."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return f".{name}".endswith(".localhost") or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def authorize(http: Request, settings: Settings) -> None:
    if settings.api_key is None:
        return
    scheme, _, bearer = http.headers.get("authorization", "").partition(" ")
    keys = bearer if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
    if not any(
        hmac.compare_digest(key.strip().encode(), settings.api_key.encode()) for key in keys
    ):
        message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
        raise ApiError(401, message, None, "invalid_api_key", {"WWW-Authenticate": "Bearer"})


async def read_body(http: Request, settings: Settings) -> bytes:
    # Any page can post plain text without the browser asking CORS first. It cannot post JSON.
    kind = http.headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in http.headers and kind != "application/json":
        raise ApiError(415, "a browser must send `Content-Type: application/json`")
    _check_size(int(http.headers.get("content-length", 0)), settings.max_body)
    try:
        return await asyncio.wait_for(_read(http, settings.max_body), settings.client_seconds)
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body took over {settings.client_seconds:g} seconds") from None


async def _read(http: Request, limit: int) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        _check_size(len(body), limit)
    return bytes(body)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        message = f"the body is over {limit} bytes: shorten it, or serve with a larger --max-body"
        raise ApiError(413, message, code="body_too_large")
