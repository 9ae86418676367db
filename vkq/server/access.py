"""What a request must pass before it is parsed."""

import asyncio
import hmac

from starlette.requests import Request

from vkq.server.errors import ApiError
from vkq.server.settings import Settings


def authorize(http: Request, settings: Settings) -> None:
    if settings.api_key is None:
        return
    scheme, _, key = http.headers.get("authorization", "").partition(" ")
    right = hmac.compare_digest(key.strip().encode(), settings.api_key.encode())
    if scheme.lower() != "bearer" or not right:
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
