"""Reads a folder of an S3 or GCS bucket as the server, with a deadline on everything and errors that say what to do.

Calls go through obstore's asynchronous interface, because only those can be cancelled.
"""

import asyncio
import hashlib
import re
import time
from collections.abc import Coroutine, Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Final, TypeVar

from lorax_server.adapters import cancellation
from lorax_server.adapters.space import try_lock
from lorax_server.errors import UserError
from lorax_server.loader.address import Address
from lorax_server.loader.errors import NotFoundError, SourceError
from lorax_server.loader.remote import PROGRESS_SECONDS, Commit, Remote
from lorax_server.loader.stores import store_for

Result = TypeVar("Result")

LOCK_STALL_SECONDS: Final = 180.0  # for another launcher's download to show progress
PIECE_BYTES: Final = 16 << 20
PARALLEL_PIECES: Final = 8  # one connection to either service carries far less than a server's line does
SERVED_SUFFIXES: Final = (".json", ".safetensors", ".jinja")  # a change to a model's other files changes nothing
TEMPLATES: Final = "additional_chat_templates"
CREDENTIALS: Final = {
    "s3://": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or its role",
    "gs://": "GOOGLE_APPLICATION_CREDENTIALS, or its service account",
}


@dataclass(frozen=True, kw_only=True)
class BucketFolder(Remote):
    address: Address
    environment: Mapping[str, str] = field(repr=False)

    @classmethod
    def at(cls, address: Address, environment: Mapping[str, str], cache: Path) -> "BucketFolder":
        return cls(id=str(address), address=address, environment=environment, cache=cache)

    def look_up(self, seconds: float, gated_file: str = "") -> Commit:
        """Subfolders are listed only as `name/`, but for the one that holds templates."""

        async def ask() -> list[Any]:
            store, templates = store_for(self.address, self.environment), self.address.key(TEMPLATES)
            top = await store.list_with_delimiter_async(self.address.key() or None)
            return (
                [top, await store.list_with_delimiter_async(templates)]
                if templates in top["common_prefixes"]
                else [top]
            )

        def name_of(key: str) -> str:
            return "/".join(key.split("/")[len(self.address.folders) :])

        with self._explained():
            listings = asyncio.run(_unless_cancelled(asyncio.wait_for(ask(), seconds)))
        files = {name_of(file["path"]): file for listing in listings for file in listing["objects"]}
        files.pop("", None)  # consoles mark a folder with an empty object of its own name
        sizes = {name: file["size"] for name, file in files.items()}
        sizes |= {f"{name_of(folder)}/": 0 for folder in listings[0]["common_prefixes"]}
        if not sizes:
            raise NotFoundError(f"there are no files under {self.id}/; check the spelling, and name a folder")
        etags = {name: file["e_tag"] or "" for name, file in files.items()}
        served = [(name, sizes[name], etags[name]) for name in sorted(files) if name.endswith(SERVED_SUFFIXES)]
        if not all(etags.values()):
            raise UserError(f"{self.id} is listed without ETags, so a change could not be seen; use a local copy")
        return Commit(_digest(served), sizes, etags=etags)

    def download(self, commit: Commit, names: Sequence[str]) -> Generator[tuple[int, int], None, None]:
        if not self.missing(commit, names):
            return
        with self._explained(), self._lock_file(commit) as lock, closing(asyncio.new_event_loop()) as loop:
            yield from self._wait_for(lock)
            missing = self.missing(commit, names)  # another launcher may have fetched them meanwhile
            total = sum(commit.sizes[name] for name in missing)
            self._check_space(total)
            transfer = _Transfer(self, commit)
            task = loop.create_task(transfer.run(missing))
            try:
                yield 0, total
                while not task.done():
                    loop.run_until_complete(asyncio.wait([task], timeout=PROGRESS_SECONDS))
                    yield transfer.done, total
                task.result()
            finally:
                task.cancel()
                with suppress(Exception, asyncio.CancelledError):
                    loop.run_until_complete(task)

    @property
    def _folder(self) -> Path:
        return self.cache / "buckets" / f"{self.address.bucket[:200]}--{_digest(self.id)[:16]}"

    def _lock_file(self, commit: Commit) -> BinaryIO:
        self.snapshot(commit).mkdir(parents=True, exist_ok=True)
        return (self._folder / "lock").open("ab")

    def _wait_for(self, lock: BinaryIO) -> Iterator[tuple[int, int]]:
        """Another launcher may be downloading this folder. That takes any time, so only a standstill is an error."""
        seen, seen_at = None, time.monotonic()
        while not try_lock(lock):
            with suppress(FileNotFoundError):  # a file has just been finished
                written = max((file.stat().st_mtime_ns for file in self._folder.rglob("*.partial")), default=None)
                if written != seen:
                    seen, seen_at = written, time.monotonic()
            if time.monotonic() - seen_at > LOCK_STALL_SECONDS:
                raise SourceError(
                    f"another launcher holds {lock.name}, and has downloaded nothing of {self.id} for "
                    f"{LOCK_STALL_SECONDS:g} s; resume or end that process"
                )
            yield 0, 0
            time.sleep(PROGRESS_SECONDS)

    def _explain(self, error: BaseException) -> UserError:
        # For a listing, obstore has one type of error, and gives the status only in its text.
        text, scheme = str(error), self.address.scheme
        found = re.search(r"status code: (\d{3})", text)
        status = int(found[1]) if found else None
        reason = f"{status} {code[1]}" if (code := re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)) else status
        if status == 404 and not isinstance(error, FileNotFoundError):
            return NotFoundError(f"there is no bucket {scheme}{self.address.bucket}; check the spelling")
        if status in (404, 412, 416):
            return SourceError(f"{self.id} changed while it was being read; try again once it is fully written")
        if re.search("redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|PermanentRedirect)<", text):
            return UserError(f"the bucket of {self.id} is in another region; set the server's AWS_REGION to it")
        if status in (400, 401, 403):
            return UserError(
                f"the server may not list and read {self.id} (the answer was {reason}); "
                f"check the server's credentials: {CREDENTIALS[scheme]}"
            )
        if status:
            return SourceError(f"the storage service answered {reason} for {self.id}; try again later")
        if isinstance(error, asyncio.TimeoutError) or re.search("timed out|TimedOut|kind: Timeout", text):
            return SourceError(f"the request for {self.id} stalled; check the network, or try again")
        return SourceError(
            f"cannot fetch {self.id}: the connection failed or was cut short; try again, or check the network, "
            f"the endpoint and the server's credentials: {CREDENTIALS[scheme]}"
        )


class _Transfer:
    """Fetches files in pieces, each of which must come from the object that was listed."""

    def __init__(self, folder: BucketFolder, commit: Commit) -> None:
        self._address, self._commit, self._into = folder.address, commit, folder.snapshot(commit)
        self._store = store_for(folder.address, folder.environment)
        self.done = 0

    async def run(self, names: Sequence[str]) -> None:
        pieces = ((name, start) for name in names for start in range(0, self._commit.sizes[name], PIECE_BYTES))

        async def work() -> None:
            for name, start in pieces:
                await self._fetch(name, start)

        workers: list[asyncio.Task[None]] = []
        try:
            for name in names:
                self._partial(name).parent.mkdir(exist_ok=True)
                self._partial(name).write_bytes(b"")
            workers = [asyncio.create_task(work()) for _ in range(PARALLEL_PIECES)]
            await asyncio.gather(*workers)
            for name in names:
                self._partial(name).rename(self._into / name)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            for name in names:
                self._partial(name).unlink(missing_ok=True)

    async def _fetch(self, name: str, start: int) -> None:
        end = min(start + PIECE_BYTES, self._commit.sizes[name])
        answer = await self._store.get_async(
            self._address.key(name), options={"range": (start, end), "if_match": self._commit.etags[name]}
        )
        with self._partial(name).open("r+b") as file:
            file.seek(start)
            async for chunk in answer.stream(1 << 20):
                self.done += file.write(chunk)
            if (file.tell(), answer.meta["size"]) != (end, self._commit.sizes[name]):
                raise SourceError(f"{self._address}/{name} came cut short, or not as it was listed; try again")

    def _partial(self, name: str) -> Path:
        return self._into / f"{name}.partial"


async def _unless_cancelled(call: Coroutine[Any, Any, Result]) -> Result:
    task = asyncio.create_task(call)
    while not (await asyncio.wait([task], timeout=cancellation.POLL_SECONDS))[0]:
        cancellation.check()
    return task.result()


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:40]
