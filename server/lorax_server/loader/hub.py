"""Talks to the Hugging Face Hub, with a deadline on everything and errors that say what to do.

`hf_hub_download` answers from its cache without asking who is calling, so access is settled first, by `look_up`,
and downloads then name the commit that it returned.
"""

import os
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from typing import Any, Final, TypeVar

import huggingface_hub as hf
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, httpx, tqdm, validate_repo_id
from huggingface_hub.utils import logging as hub_logging

from lorax_server.adapters import cancellation
from lorax_server.errors import UserError
from lorax_server.loader import rate_limit
from lorax_server.loader.errors import NotFoundError, SourceError
from lorax_server.loader.remote import PROGRESS_SECONDS, Commit, Remote, is_plain_path

Result = TypeVar("Result")

STALL_SECONDS: Final = (
    180.0  # the library reports progress in steps of 10 MiB, which takes this long on a very slow line
)
SIZE_SECONDS: Final = 60.0  # a mirror may fetch the file before it answers
PARALLEL_FILES: Final = 4
# A request that was abandoned keeps its thread until its socket times out, so the router's bound does not cover these.
MAX_THREADS: Final = 512
RETRY_PAUSES: Final = (0.25, 1.0)
LONGEST_PAUSE_SECONDS: Final = 5.0  # in a look-up; if the Hub asks for more, the caller hears of it instead
PASSING_STATUSES: Final = (408, 429, 500, 502, 503, 504)
CALLER_HINT: Final = "pass a token that may read it as `api_token`"
OPERATOR_HINT: Final = "set HF_TOKEN to a token that may read it"

_threads = threading.BoundedSemaphore(MAX_THREADS)


@dataclass(frozen=True, kw_only=True)
class Repo(Remote):
    token: str | bool | None = field(repr=False)  # False: anonymous; None: whatever this machine is logged in with
    token_hint: str  # how this caller supplies a token

    def __post_init__(self) -> None:
        try:
            validate_repo_id(self.id)
        except ValueError:
            raise NotFoundError(
                f"{self.id!r:.200} is not a Hub id such as `owner/name`; a local path starts with `/` or `.`"
            ) from None
        if not is_plain_path(self.revision):
            raise NotFoundError(f"{self.revision!r:.200} is not a revision; name a branch, a tag or a commit")
        if isinstance(self.token, str) and not re.fullmatch(r"[!-~]+", self.token):
            raise UserError(f"the token has spaces or characters that no token has; {self.token_hint}")

    def look_up(self, seconds: float, gated_file: str) -> Commit:
        """Asks the Hub as this caller. A gated repository lists its files to anyone, so one of them is tried too."""

        def ask() -> Commit:
            info = hf.HfApi().model_info(
                self.id, revision=self.revision, files_metadata=True, token=self.token, timeout=seconds
            )
            if not re.fullmatch(r"[0-9a-f]{40}", sha := info.sha or ""):
                raise SourceError(f"the Hub named no commit for {self.id}; check HF_ENDPOINT")
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
            if info.gated and gated_file in sizes:
                url = hf.hf_hub_url(self.id, gated_file, revision=sha)
                hf.get_hf_file_metadata(url, token=self.token, timeout=seconds)
            return Commit(sha, sizes, not (info.private or info.gated), info.pipeline_tag)

        with self._explained():
            return _within(seconds, ask)

    def current_sha(self, seconds: float, file: str) -> str | None:
        """Where the revision points, if this caller may read `file`. It draws on a larger quota than `look_up` does."""
        url = hf.hf_hub_url(self.id, file, revision=self.revision)
        with self._explained():
            return _within(seconds, lambda: hf.get_hf_file_metadata(url, token=self.token, timeout=seconds).commit_hash)

    def with_sizes(self, commit: Commit) -> Commit:
        return replace(commit, sizes={name: self._size(commit, name) for name in commit.sizes})

    def download(self, commit: Commit, names: Sequence[str]) -> Generator[tuple[int, int], None, None]:
        missing = self.missing(commit, names)
        if not missing:
            return
        transfers = [_Transfer(self, commit, name, self._size(commit, name)) for name in missing]
        total = sum(transfer.size for transfer in transfers)
        waiting, running = list(transfers), set[Future[None]]()
        seen, seen_at = 0, time.monotonic()
        try:
            with self._explained():
                self._check_space(total)
                if self.is_in_disk_cache:  # here, so that an abandoned transfer cannot bring back a removed folder
                    for name in missing:
                        (self.snapshot(commit) / name).parent.mkdir(parents=True, exist_ok=True)
                yield 0, total
                while waiting or running:
                    while waiting and len(running) < PARALLEL_FILES:
                        running.add(_in_background(waiting.pop(0).run))
                    finished, running = wait(running, PROGRESS_SECONDS, "FIRST_COMPLETED")
                    for future in finished:
                        future.result()
                    done = sum(transfer.done for transfer in transfers)
                    if finished or done != seen:
                        seen, seen_at = done, time.monotonic()
                    elif time.monotonic() - seen_at > STALL_SECONDS:
                        raise self._stalled()
                    yield done, total and max(done, total)
        finally:
            for transfer in transfers:
                transfer.abandoned.set()

    @property
    def _folder(self) -> Path:
        return self.cache / f"models--{self.id.replace('/', '--')}"

    def _size(self, commit: Commit, name: str) -> int:
        """Some mirrors list files without their sizes."""
        url = hf.hf_hub_url(self.id, name, revision=commit.sha)

        def ask() -> int:
            return hf.get_hf_file_metadata(url, token=self.token, timeout=SIZE_SECONDS).size or 0

        with self._explained():
            return commit.sizes[name] or _within(SIZE_SECONDS, ask)

    def _stalled(self) -> SourceError:
        # The library waits for another process's download of the same file, and does not say so.
        locks = "" if self.is_in_disk_cache else f" and that no stopped process holds a lock in {self.cache / '.locks'}"
        return SourceError(f"the download of {self.id} stalled; check the network{locks}, or try again")

    def _explain(self, error: BaseException) -> UserError:
        error = _cause(error)
        if isinstance(error, rate_limit.RateLimitedError):
            return SourceError(
                f"the Hub's rate limit is used up, so {self.id} cannot be fetched; try again in {error.seconds:.0f} s"
                + ("" if self.token else f", or {self.token_hint}")
            )
        status = _status(error)
        if isinstance(error, errors.GatedRepoError):
            return NotFoundError(f"{self.id} is gated; accept its terms on the Hub, then {self.token_hint}")
        if isinstance(error, errors.RevisionNotFoundError):
            return NotFoundError(f"{self.id} has no revision {self.revision!r:.200}; name a branch, a tag or a commit")
        if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
            return NotFoundError(
                f"{self.id} was not found on the Hub; check the spelling or, if it is private, {self.token_hint}"
            )
        if isinstance(error, errors.OfflineModeIsEnabled):
            return NotFoundError(f"{self.id} is not in the Hub cache, and HF_HUB_OFFLINE is set; unset it to download")
        if status is not None:
            return SourceError(f"the Hub answered {status} for {self.id}; try again later")
        if _is_cut_short(error):
            return SourceError(f"cannot fetch {self.id} from the Hub: a file came cut short; try again")
        return SourceError(
            f"cannot fetch {self.id} from the Hub ({type(error).__name__}); check the network, or try again"
        )


class _CutShortError(Exception):
    pass


class _Transfer:
    """One file's download."""

    def __init__(self, repo: Repo, commit: Commit, name: str, size: int) -> None:
        self._repo, self._commit, self._name, self.size = repo, commit, name, size
        self.done = 0
        self.abandoned = threading.Event()

    def run(self) -> None:
        fetch = self._into_disk_cache if self._repo.is_in_disk_cache else self._into_hub_cache
        _retried(fetch, self.abandoned, STALL_SECONDS)
        self.done = self.size or self.done

    def _into_disk_cache(self) -> None:
        """Not by `hf_hub_download`, which neither stops at the listed size nor, with Xet, when it is abandoned."""
        repo, path = self._repo, self._repo.snapshot(self._commit) / self._name
        url = hf.hf_hub_url(repo.id, self._name, revision=self._commit.sha)
        partial = path.with_name(f"{uuid.uuid4().hex}.partial")  # another launcher may be fetching the same file
        try:
            with hf.get_session().stream("GET", url, headers=build_hf_headers(token=repo.token)) as response:
                hf_raise_for_status(response)
                with partial.open("xb") as file:
                    for chunk in response.iter_bytes():
                        if self.abandoned.is_set():
                            raise InterruptedError
                        if file.tell() + len(chunk) > self.size:
                            raise SourceError(f"{self._name} of {repo.id} is longer than listed; check HF_ENDPOINT")
                        file.write(chunk)
                        self.done = file.tell()
                    if file.tell() < self.size:
                        raise _CutShortError
                    if self._commit.public:  # it is kept, and a power cut must not leave other bytes under its name
                        file.flush()
                        os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _into_hub_cache(self) -> None:
        """It is watched through the library's progress bar."""
        transfer, repo = self, self._repo
        damaged = (repo.snapshot(self._commit) / self._name).is_file()

        class Progress(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})
                self.received = 0

            def update(self, n: float | None = 1) -> None:
                if transfer.abandoned.is_set():
                    raise InterruptedError
                self.received += int(n or 0)
                transfer.done = max(transfer.done, self.received)  # Xet makes two bars for one file

        options: dict[str, Any] = {"revision": self._commit.sha, "cache_dir": repo.cache, "token": repo.token}
        options |= {"tqdm_class": Progress, "force_download": damaged}
        hf.hf_hub_download(repo.id, self._name, **options)


def prepare_library() -> None:
    """Sets up the one HTTP client that all callers' requests to the Hub share."""
    hub_logging.set_verbosity_error()  # its warnings quote signed download URLs
    hooks = hf.get_session().event_hooks
    hooks = {"request": [*hooks["request"], rate_limit.hold_back], "response": [*hooks["response"], rate_limit.record]}
    hf.set_client_factory(
        lambda: httpx.Client(
            event_hooks=hooks,
            follow_redirects=True,
            timeout=SIZE_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),  # else 100 stalls block the rest
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # one caller's session must not serve the next
        )
    )


def hub_cache(chosen: str) -> Path:
    return Path(chosen or constants.HF_HUB_CACHE).expanduser().absolute()


def is_offline() -> bool:
    return constants.HF_HUB_OFFLINE


def _cause(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _is_cut_short(error: BaseException) -> bool:
    by_library = isinstance(error, OSError) and str(error).startswith("Consistency check failed")
    return by_library or isinstance(error, _CutShortError)


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _within(seconds: float, call: Callable[[], Result]) -> Result:
    """A socket's timeout bounds neither DNS nor a trickle, so the call runs on another thread."""
    abandoned, deadline = threading.Event(), time.monotonic() + seconds
    answer = _in_background(lambda: _retried(call, abandoned, LONGEST_PAUSE_SECONDS))
    try:
        while not wait([answer], cancellation.POLL_SECONDS).done:
            cancellation.check()
            if time.monotonic() > deadline:
                raise SourceError(f"the Hub did not answer within {seconds:g} s; check the network, or try again")
        return answer.result()
    finally:
        abandoned.set()


def _retried(call: Callable[[], Result], abandoned: threading.Event, longest_pause: float) -> Result:
    for pause in RETRY_PAUSES:
        try:
            return call()
        except Exception as error:
            if (asked := _pause_asked_by(_cause(error))) is None or asked > longest_pause:
                raise
            if abandoned.wait(max(asked, pause * random.uniform(0.5, 1.5))):
                raise
    return call()


def _pause_asked_by(error: BaseException) -> float | None:
    """None for a fault that trying again would not mend."""
    if isinstance(error, rate_limit.RateLimitedError):
        return error.seconds
    if isinstance(error, errors.HfHubHTTPError) and _status(error) in PASSING_STATUSES:
        seconds = error.response.headers.get("Retry-After", "")
        return float(seconds) if seconds.isdecimal() else 0.0
    return 0.0 if isinstance(error, httpx.TransportError) or _is_cut_short(error) else None


def _in_background(call: Callable[[], Result]) -> Future[Result]:
    """On a thread of its own, which the caller can walk away from."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)
        finally:
            _threads.release()

    if not _threads.acquire(blocking=False):
        raise SourceError("too many requests to the Hub are unanswered; check the network, or try again")
    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # the system has no more threads
        _threads.release()
        raise
    return future
