"""Stops work that nobody waits for. Long work calls `check` between its steps, and so does every wait."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Final, Generic, TypeVar

Result = TypeVar("Result")
IsWanted = Callable[[], bool]

POLL_SECONDS: Final = 0.1

_is_wanted: ContextVar[IsWanted] = ContextVar("is_wanted", default=lambda: True)


class Cancelled(BaseException):
    """Like asyncio's, it is no `Exception`, so that it is never reported as a fault of the adapter or its source."""


@contextmanager
def only_while(is_wanted: IsWanted) -> Iterator[None]:
    token = _is_wanted.set(is_wanted)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def check() -> None:
    if not _is_wanted.get()():
        raise Cancelled


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check()
        time.sleep(min(left, POLL_SECONDS))


def inherited(work: Callable[..., Result]) -> Callable[..., Result]:
    """Wraps `work` for another thread, so that it is cancelled together with this thread's work."""
    is_wanted = _is_wanted.get()

    def run(*arguments: object) -> Result:
        with only_while(is_wanted):
            check()
            return work(*arguments)

    return run


@dataclass
class _Job(Generic[Result]):
    callers: set[IsWanted] = field(default_factory=set)
    outcome: Future[Result] = field(default_factory=Future)


class SingleFlight(Generic[Result]):
    """Callers that want the same thing at once share one run and its error. It goes on while any of them waits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: dict[Hashable, _Job[Result]] = {}

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result:
        while True:
            check()
            with self._lock:
                is_first = key not in self._jobs
                job = self._jobs.setdefault(key, _Job())
                # A new set, since the job's threads read it without the lock.
                job.callers = {caller for caller in job.callers if caller()} | {_is_wanted.get()}
            try:
                if is_first:
                    self._lead(key, job, work)
                while not wait([job.outcome], POLL_SECONDS).done:
                    check()
                with suppress(Cancelled):  # this caller may have joined just as the last of the others left
                    return job.outcome.result()
            finally:
                job = _Job()  # an error's traceback holds this frame, and a cycle would keep the weights in memory

    def _lead(self, key: Hashable, job: _Job[Result], work: Callable[[], Result]) -> None:
        try:
            try:
                with only_while(lambda: any(caller() for caller in job.callers)):
                    result = work()
            finally:
                with self._lock:
                    del self._jobs[key]
        except BaseException as error:
            job.outcome.set_exception(error)
            job = _Job()  # as above
        else:
            job.outcome.set_result(result)
