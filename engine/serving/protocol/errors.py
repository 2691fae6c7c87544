"""Errors in OpenAI's shape."""

import logging
from dataclasses import dataclass, field

from pydantic import BaseModel

from branchwise.engine.errors import InputError, TooLongError, UpstreamError, WorkerError, first_line
from branchwise.engine.serving.running_release import BusyError

log = logging.getLogger(__name__)

CLIENT_LEFT = 499, "The client has left."
_RESTART_SECONDS = 5


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


@dataclass(eq=False)
class APIError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: Exception) -> "APIError":
        match error:
            case APIError():
                return error
            case UpstreamError():
                log.error("%s", error)
                retry = {"Retry-After": str(_RESTART_SECONDS)} if isinstance(error, WorkerError) else {}
                return cls(
                    502, "The model's server has failed. The gateway's log says why.", "bad_gateway", None, retry
                )
            case TooLongError():
                return cls(400, str(error), "context_length_exceeded")
            case InputError():
                return cls(400, str(error))
            case BusyError():
                return cls(429, str(error), "rate_limit_exceeded", headers={"Retry-After": str(error.retry_after)})
            case WorkerError():
                retry = {"Retry-After": str(_RESTART_SECONDS)}
                cause = first_line(error).partition(". ")[0].rstrip(".")  # the rest is for the server's log
                return cls(503, f"{cause}. Try again later.", "worker_unavailable", headers=retry)
        log.error("A request failed: %s", first_line(error), exc_info=error)
        return cls(500, "The server failed on this request. Its log says why.")

    @property
    def body(self) -> Error:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return Error(error=ErrorDetail(message=self.message, type=kind, param=self.param, code=self.code))
