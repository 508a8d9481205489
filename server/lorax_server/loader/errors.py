"""The kinds of `UserError` that the loader's callers tell apart."""

from lorax_server.errors import UserError


class OutsideRootsError(UserError):
    """The path is not under an adapter root."""


class NotFoundError(UserError):
    """There is no such adapter or model, or the caller may not see it."""


class SourceError(UserError):
    """The source gave no verdict: it is down, slow or out of reach."""


class NotReadyError(UserError):
    """The loader has only just started."""
