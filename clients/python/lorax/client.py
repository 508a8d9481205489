"""The two clients. They differ only in how they wait; `_calls.py` says what each method does."""

import asyncio
import functools
import inspect
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from pathlib import Path
from typing import Any, Concatenate, Final, Literal, ParamSpec, TypeVar, get_args, overload

import httpx

from lorax import _calls, _session
from lorax._batch import Batch, Conversation, Prompt, Prompts
from lorax._calls import Call
from lorax._events import E, Events
from lorax._retry import Retries
from lorax.errors import ConnectionFailedError, LoraxError, RequestTimeoutError, ValidationError
from lorax.types import ChatResponse, MergedAdapters, Response

__all__ = ["AsyncClient", "Client", "MergedAdapters"]

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

CONNECT_SECONDS: Final = 30


class _Settings:
    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str] | None,
        cookies: Mapping[str, str] | None,
        timeout: float | None,
        max_session_retries: int,
        api_key: str | None,
        max_retries: int,
    ) -> None:
        if not base_url.lower().startswith(("http://", "https://")):
            raise ValidationError(f"`base_url` must start with http:// or https://, but is {base_url!r}")
        self.base_url = base_url
        self.headers, self.cookies, self.api_key = headers, cookies, api_key
        self.timeout = timeout
        self.max_session_retries, self.max_retries = max_session_retries, max_retries

    def _retries(self, batch: Batch | None) -> Retries:
        return Retries(self.max_retries, self.max_session_retries, batch.answered if batch else lambda: 0)

    @contextmanager
    def _request(self, http: httpx.Client | httpx.AsyncClient, call: Call[Any]) -> Iterator[httpx.Request]:
        headers = httpx.Headers(self.headers)
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key.strip()}"
        headers.pop("content-type", None)  # one that the caller set for JSON would spoil an upload
        if call.body is not None:
            headers["content-type"] = "application/json"
        seconds = self.timeout and max(self.timeout, call.least_timeout)
        with ExitStack() as opened:
            files = {
                name: (name, opened.enter_context(part.open("rb")) if isinstance(part, Path) else part)
                for name, part in call.files.items()
            }
            yield http.build_request(
                call.method,
                self.base_url.rstrip("/") + call.path if call.path else self.base_url,
                content=call.body,
                files=files,
                headers=headers,
                cookies=dict(self.cookies or {}),
                timeout=httpx.Timeout(seconds, connect=min(seconds or CONNECT_SECONDS, CONNECT_SECONDS)),
            )

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            server = httpx.URL(self.base_url).copy_with(userinfo=b"", query=None)
            if isinstance(error, httpx.ReadTimeout | httpx.WriteTimeout):
                raise RequestTimeoutError(f"{server} did not answer in time; raise `timeout`, or stream") from error
            cause = str(error) or type(error).__name__
            raise ConnectionFailedError(f"the connection to {server} failed ({cause}); is it running?") from error


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Reading them takes tens of milliseconds, which is most of what a new httpx client costs."""
    return httpx.create_ssl_context()


def _connection_options() -> dict[str, Any]:
    return {"verify": _certificates(), "follow_redirects": True, "limits": httpx.Limits(max_connections=None)}


def _named_after(build: Callable[..., Call[Any]], wrapper: Any = None) -> Callable[[F], F]:
    """Gives a method the name, text and arguments of what it sends, for `help` and for editors."""

    def name(method: F) -> F:
        functools.update_wrapper(method, build, ("__name__", "__qualname__", "__doc__"))
        signature = inspect.signature(build)
        [answer] = get_args(signature.return_annotation)
        result = wrapper[answer] if wrapper else answer
        method.__signature__ = signature.replace(return_annotation=result)  # type: ignore[attr-defined]
        return method

    return name


def _blocking(build: Callable[Concatenate[Any, P], Call[T]]) -> Callable[Concatenate["Client", P], T]:
    @_named_after(build)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._fetch(self._http(), build(self, *args, **kwargs))

    return method


def _blocking_stream(
    build: Callable[Concatenate[Any, P], Call[E]],
) -> Callable[Concatenate["Client", P], Generator[E, None, None]]:
    @_named_after(build, Iterator)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Generator[E, None, None]:
        call = build(self, *args, **kwargs)
        with self._send(self._http(), call) as response:
            events = Events(call, response)
            for chunk in response.iter_bytes():
                yield from events.feed(chunk)
            events.end()

    return method


def _awaitable(
    build: Callable[Concatenate[Any, P], Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @_named_after(build)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = build(self, *args, **kwargs)
        async with self._http() as http:
            return await self._fetch(http, call)

    return method


def _awaitable_stream(
    build: Callable[Concatenate[Any, P], Call[E]],
) -> Callable[Concatenate["AsyncClient", P], AsyncGenerator[E, None]]:
    @_named_after(build, AsyncIterator)
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[E, None]:
        call = build(self, *args, **kwargs)
        async with self._http() as http, self._send(http, call) as response:
            events = Events(call, response)
            async for chunk in response.aiter_bytes():
                for event in events.feed(chunk):
                    yield event
            events.end()

    return method


class Client(_Settings):
    """Talks to the server at `base_url`. Threads may share one.

    timeout:              seconds that the server may stay silent, or None for no limit
    session:              an `httpx.Client` or a `requests.Session` to send through, which stays the caller's to close
    max_session_retries:  how often to try again after a connection fails
    api_key:              the server's `--api-key`, or its `--admin-key` to push and delete
    max_retries:          how often to try again after a 429 or 503
    """

    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str] | None = None,
        cookies: Mapping[str, str] | None = None,
        timeout: float | None = 60,
        session: httpx.Client | _session.RequestsSession | None = None,
        max_session_retries: int = 2,
        *,
        api_key: str | None = None,
        max_retries: int = 8,
    ) -> None:
        super().__init__(base_url, headers, cookies, timeout, max_session_retries, api_key, max_retries)
        self.session = session
        self._kept: httpx.Client | None = None

    generate = _blocking(_calls.generate)
    generate_stream = _blocking_stream(_calls.generate_stream)
    chat = _blocking(_calls.chat)
    chat_stream = _blocking_stream(_calls.chat_stream)
    list_adapters = _blocking(_calls.list_adapters)
    push_adapter = _blocking(_calls.push_adapter)
    delete_adapter = _blocking(_calls.delete_adapter)
    embed = _blocking(_calls.embed)
    embed_many = _blocking(_calls.embed_many)
    classify_texts = _blocking(_calls.classify_texts)
    classify = _blocking(_calls.classify)
    classify_batch = _blocking(_calls.classify_batch)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **arguments: Any,
    ) -> list[Response]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Conversation],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **arguments: Any,
    ) -> list[ChatResponse]: ...
    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **arguments: Any,
    ) -> list[Response | LoraxError]: ...
    @overload
    def generate_many(
        self,
        prompts: Prompts,
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool = ...,
        **arguments: Any,
    ) -> list[Response | ChatResponse | LoraxError]: ...
    def generate_many(
        self,
        prompts: Prompts,
        *,
        concurrency: int = 32,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **arguments: Any,
    ) -> list[Any]:
        """Call `generate` with `arguments` for each prompt, `concurrency` at a time. Answers keep the prompts' order.

        A list of messages goes to `chat` instead. A prompt may also be a dict of either method's arguments, which
        override the shared ones. `progress` shows a bar; None means on terminals and in notebooks. The first failure
        ends the batch with a `BatchError`, unless `return_exceptions` puts each error in its prompt's place.
        """

        def work(batch: Batch) -> None:
            with self._http_for_worker() as http:
                for index, call in batch:
                    try:
                        batch.record(index, self._fetch(http, call, batch))
                    except LoraxError as error:
                        batch.record(index, error)

        with Batch(prompts, arguments, concurrency, progress, return_exceptions) as batch:
            threads = ThreadPoolExecutor(max(batch.workers, 1), "lorax")
            try:
                for worker in as_completed([threads.submit(work, batch) for _ in range(batch.workers)]):
                    worker.result()
            finally:
                threads.shutdown(wait=False)  # so that Ctrl-C does not wait for answers
        return batch.results()

    def close(self) -> None:
        """Drop the connections that are kept between calls."""
        if self._kept is not None:
            self._kept.close()
            self._kept = None

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as one sent to a data loader's process, opens its own connections."""
        return self.__dict__ | {"_kept": None}

    def _http(self) -> httpx.Client:
        if self.session is not None:
            return self.session if isinstance(self.session, httpx.Client) else _session.through(self.session)
        if self._kept is None:
            self._kept = httpx.Client(**_connection_options())
        return self._kept

    def _http_for_worker(self) -> AbstractContextManager[httpx.Client]:
        """A pool's cost for each request grows with the square of its connections, so each worker has its own."""
        return httpx.Client(**_connection_options()) if self.session is None else nullcontext(self._http())

    def _fetch(self, http: httpx.Client, call: Call[T], batch: Batch | None = None) -> T:
        with self._send(http, call, batch) as response:
            return call.read(response, response.read())

    @contextmanager
    def _send(self, http: httpx.Client, call: Call[Any], batch: Batch | None = None) -> Iterator[httpx.Response]:
        """A successful answer, with its body still unread."""
        retries = self._retries(batch)
        with self._own_errors(), self._request(http, call) as request:
            while True:
                try:
                    response = http.send(request, stream=True)
                except httpx.RequestError as error:
                    if (pause := retries.after_failure(error)) is None:
                        raise
                else:
                    if response.is_success:
                        break
                    content = response.read()
                    if (pause := retries.after_answer(response)) is None:
                        raise _calls.failure(response, content)
                time.sleep(pause)
            try:
                yield response
            finally:
                response.close()


class AsyncClient(_Settings):
    """`Client` for asyncio. `session` is an `httpx.AsyncClient`.

    Inside `async with`, it keeps connections between calls. Outside, each call has its own, so it needs no closing and
    works in any event loop.
    """

    def __init__(
        self,
        base_url: str,
        headers: Mapping[str, str] | None = None,
        cookies: Mapping[str, str] | None = None,
        timeout: float | None = 3600,
        session: httpx.AsyncClient | None = None,
        max_session_retries: int = 2,
        *,
        api_key: str | None = None,
        max_retries: int = 8,
    ) -> None:
        super().__init__(base_url, headers, cookies, timeout, max_session_retries, api_key, max_retries)
        self.session = session
        self._kept: httpx.AsyncClient | None = None

    generate = _awaitable(_calls.generate)
    generate_stream = _awaitable_stream(_calls.generate_stream)
    chat = _awaitable(_calls.chat)
    chat_stream = _awaitable_stream(_calls.chat_stream)
    list_adapters = _awaitable(_calls.list_adapters)
    push_adapter = _awaitable(_calls.push_adapter)
    delete_adapter = _awaitable(_calls.delete_adapter)
    embed = _awaitable(_calls.embed)
    embed_many = _awaitable(_calls.embed_many)
    classify_texts = _awaitable(_calls.classify_texts)
    classify = _awaitable(_calls.classify)
    classify_batch = _awaitable(_calls.classify_batch)

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **arguments: Any,
    ) -> list[Response]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Conversation],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: Literal[False] = False,
        **arguments: Any,
    ) -> list[ChatResponse]: ...
    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool,
        **arguments: Any,
    ) -> list[Response | LoraxError]: ...
    @overload
    async def generate_many(
        self,
        prompts: Prompts,
        *,
        concurrency: int = ...,
        progress: bool | None = ...,
        return_exceptions: bool = ...,
        **arguments: Any,
    ) -> list[Response | ChatResponse | LoraxError]: ...
    async def generate_many(
        self,
        prompts: Prompts,
        *,
        concurrency: int = 32,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **arguments: Any,
    ) -> list[Any]:
        """See `Client.generate_many`."""

        async def work(batch: Batch) -> None:
            async with self._http(shared=False) as http:
                for index, call in batch:
                    try:
                        batch.record(index, await self._fetch(http, call, batch))
                    except LoraxError as error:
                        batch.record(index, error)

        with Batch(prompts, arguments, concurrency, progress, return_exceptions) as batch:
            await asyncio.gather(*(work(batch) for _ in range(batch.workers)))
        return batch.results()

    async def __aenter__(self) -> "AsyncClient":
        self._kept = self._kept or httpx.AsyncClient(**_connection_options())
        return self

    async def __aexit__(self, *_: object) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            await kept.aclose()

    def _http(self, *, shared: bool = True) -> AbstractAsyncContextManager[httpx.AsyncClient]:
        kept = self.session or (self._kept if shared else None)
        return nullcontext(kept) if kept else httpx.AsyncClient(**_connection_options())

    async def _fetch(self, http: httpx.AsyncClient, call: Call[T], batch: Batch | None = None) -> T:
        async with self._send(http, call, batch) as response:
            return call.read(response, await response.aread())

    @asynccontextmanager
    async def _send(
        self, http: httpx.AsyncClient, call: Call[Any], batch: Batch | None = None
    ) -> AsyncIterator[httpx.Response]:
        retries = self._retries(batch)
        with self._own_errors(), self._request(http, call) as request:
            while True:
                try:
                    response = await http.send(request, stream=True)
                except httpx.RequestError as error:
                    if (pause := retries.after_failure(error)) is None:
                        raise
                else:
                    if response.is_success:
                        break
                    content = await response.aread()
                    if (pause := retries.after_answer(response)) is None:
                        raise _calls.failure(response, content)
                await asyncio.sleep(pause)
            try:
                yield response
            finally:
                await response.aclose()
