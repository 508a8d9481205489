"""What the clients raise. The classes that lorax-client has are chosen by the same rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Final

if TYPE_CHECKING:
    from lorax.types import ChatResponse, Response


class LoraxError(Exception):
    """The parent of all the others."""

    status_code: int | None = None  # of the answer, if there was one

    def __init__(self, message: str) -> None:
        super().__init__(message)

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than they keep in `args`, which would break them in a process pool.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(kind: type[LoraxError], args: tuple[Any, ...]) -> LoraxError:
    error = kind.__new__(kind)
    error.args = args
    return error


class ValidationError(LoraxError):
    """A bad argument, found here or by the server. Not a `ValueError`, which pydantic would wrap in its own."""


class GenerationError(LoraxError):
    """The adapter is missing, denied or cannot be served, or the shard failed."""


class IncompleteGenerationError(LoraxError):
    """The answer ended before its last token."""


class OverloadedError(LoraxError):
    """The server was still full after every retry."""


class BadRequestError(LoraxError):
    """Status 400."""


class ShardNotReadyError(LoraxError):
    """Status 403 or 424."""


class NotFoundError(LoraxError):
    """Status 404."""


class UnprocessableEntityError(LoraxError):
    """Status 422."""


class RateLimitExceededError(LoraxError):
    """Status 429, from a gateway."""


class ShardTimeoutError(LoraxError):
    """Status 504."""


class NotSupportedError(LoraxError):
    """Never raised. Programs written for lorax-client may import it."""

    def __init__(self, model_id: str) -> None:
        super().__init__(f"this client cannot use the model `{model_id}`")


class UnknownError(LoraxError):
    """Any other status."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(f"Error status {code}: {message}")
        self.status_code = code


class AuthenticationError(UnknownError):
    """Status 401: the API key is missing or wrong."""


class UnavailableError(UnknownError):
    """Status 503: the server was still starting or stopping after every retry."""


class ConnectionFailedError(LoraxError, ConnectionError):
    """The server could not be reached, or hung up."""


class RequestTimeoutError(LoraxError, TimeoutError):
    """The server said nothing for longer than the client's `timeout`."""


class LaunchError(LoraxError):
    """The server of `launch` did not start."""


class BatchError(LoraxError):
    """Prompt number `index` of `generate_many` failed with `__cause__`.

    `results` has, for each prompt, its answer, its error, or None if it was never sent.
    """

    index: int
    results: list[Response | ChatResponse | LoraxError | None]

    def __init__(self, index: int, results: list[Response | ChatResponse | LoraxError | None]) -> None:
        answered = sum(not (result is None or isinstance(result, LoraxError)) for result in results)
        super().__init__(
            f"prompt {index} failed: {results[index]}. The {answered} answers so far are in this error's `results`; "
            "pass `return_exceptions=True` to go on past failures"
        )
        self.index, self.results = index, results


_BY_TYPE: Final[Mapping[str, type[LoraxError]]] = {
    "generation": GenerationError,
    "incomplete_generation": IncompleteGenerationError,
    "overloaded": OverloadedError,
    "validation": ValidationError,
}
_BY_STATUS: Final[Mapping[int, type[LoraxError]]] = {
    400: BadRequestError,
    403: ShardNotReadyError,
    404: NotFoundError,
    422: UnprocessableEntityError,
    424: ShardNotReadyError,
    429: RateLimitExceededError,
    504: ShardTimeoutError,
}
_OTHER_STATUSES: Final[Mapping[int, type[UnknownError]]] = {401: AuthenticationError, 503: UnavailableError}


def parse_error(status_code: int, payload: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> LoraxError:
    """The error that a body `{error, error_type}` stands for. Its type counts before the status."""
    if isinstance(cause := payload.get("error"), Mapping):  # as on `/v1`, where a stream's error has its own status
        status_code = cause["code"] if isinstance(cause.get("code"), int) else status_code
        payload = {"error": cause.get("message", cause), "error_type": "overloaded" if status_code == 429 else None}
    message = str(payload.get("error", ""))
    if trace := (headers or {}).get("x-b3-traceid"):
        message += f" (trace {trace})"
    known = _BY_TYPE.get(str(payload.get("error_type"))) or _BY_STATUS.get(status_code)
    error = known(message) if known else _OTHER_STATUSES.get(status_code, UnknownError)(message, status_code)
    error.status_code = status_code
    return error
