"""Honours the Hub's `RateLimit` header: once a quota is used up, no request that needs it is sent until it resets.

The Hub has a quota for its API and a larger one for "resolvers", the URLs of files. Both are per token, or per address
for anonymous requests. The two functions are event hooks of the HTTP client.
"""

import hashlib
import threading
import time
from typing import Final

from huggingface_hub.utils import httpx, parse_ratelimit_headers

LONGEST_WINDOW_SECONDS: Final = 600  # twice the Hub's own, so that a wrong header cannot shut it out for long

Quota = tuple[bytes, str, bytes]  # host, kind, and a hash of the token

_lock = threading.Lock()
_resets: dict[Quota, float] = {}


class RateLimitedError(Exception):
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds  # until the quota resets


def hold_back(request: httpx.Request) -> None:
    path = request.url.path
    quota = _quota(request, "resolvers" if "/resolve/" in path or "/api/resolve-cache/" in path else "api")
    with _lock:
        seconds = _resets.get(quota, 0) - time.monotonic()
    if seconds > 0:
        raise RateLimitedError(seconds)


def record(response: httpx.Response) -> None:
    """Raises for a refusal, which the library would otherwise sleep through where nothing can cancel it."""
    limit = parse_ratelimit_headers(response.headers)
    if limit is None or limit.remaining:
        return
    now, seconds = time.monotonic(), min(limit.reset_in_seconds + 1, LONGEST_WINDOW_SECONDS)  # the Hub rounds down
    with _lock:
        for past in [quota for quota, reset in _resets.items() if reset < now]:
            del _resets[past]
        _resets[_quota(response.request, limit.resource_type)] = now + seconds
    if response.status_code == 429:
        raise RateLimitedError(seconds)


def _quota(request: httpx.Request, kind: str) -> Quota:
    return request.url.netloc, kind, hashlib.sha256(request.headers.get("Authorization", "").encode()).digest()
