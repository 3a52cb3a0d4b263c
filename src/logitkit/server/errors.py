"""Errors in the shape of OpenAI's API."""

import re
from collections.abc import Mapping
from typing import Any

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": f"{self!s:.1000}", **fields}}


def blamed(error: Exception, names: Mapping[str, str], status: int = 400) -> ApiError:
    """The library's error, with the field that it is about. `names` has the client's for ours."""
    if isinstance(error, ApiError):
        return error
    message = str(error) or type(error).__name__
    ours = next((word for word in re.findall(r"\w+", message[:300]) if word in names), None)
    if ours and (given := names[ours]) != ours:
        message = f"{given}: {message}"
    code = "context_length_exceeded" if "leaves no room in a context" in message else None
    return ApiError(message, names[ours] if ours else None, status, code)
