"""Errors in OpenAI's shape, or on its routes in Anthropic's."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from vkq.errors import DeviceError, Error, InputError

# At this code, Anthropic's tool runner goes on by sending the whole conversation each time.
NO_THREADS = "thread_unsupported_request"
_MAX_MESSAGE = 500  # a message may quote what the client sent
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large"}


class ApiError(Error):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @staticmethod
    def of(error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, DeviceError):
            return ApiError(503, f"the device has failed: {error}", code="device_failed")
        if isinstance(error, Error):
            return ApiError(400 if isinstance(error, InputError) else 500, str(error))
        logging.getLogger("vkq").error("a request failed: %r", error, exc_info=error)
        return ApiError(500, f"the server failed ({type(error).__name__}): see its log")

    def body(self) -> dict[str, Any]:
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        kind, param = _TYPES.get(self.status, usual), self.param and self.param[:_MAX_MESSAGE]
        message = str(self)[:_MAX_MESSAGE]
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        kind = _ANTHROPIC_TYPES.get(self.status, usual)
        error: dict[str, Any] = {"type": kind, "message": str(self)[:_MAX_MESSAGE]}
        if self.code == NO_THREADS:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def body_for(self, path: str) -> dict[str, Any]:
        return self.anthropic_body() if path.startswith("/v1/messages") else self.body()

    def response(self, path: str) -> Response:
        return json_response(self.body_for(path), self.status, self.headers)


def queue_full(length: int) -> ApiError:
    message = f"the queue is full ({length} requests): try again later"
    return ApiError(429, message, None, "queue_full", {"Retry-After": "1"})


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """A JSON response in ASCII. Starlette's own class cannot encode half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")
