"""Single requests, for what a load generator cannot do: make one thing happen among streams, and read answers."""

import json
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from itertools import pairwise
from typing import Any, NamedTuple

ROUTE = "/v1/completions"
JSON = {"Content-Type": "application/json"}


class BenchmarkError(Exception):
    """A measurement could not be made."""


@dataclass(frozen=True)
class Completion:
    adapter: str | None
    prompt: list[int]
    new_tokens: int
    sampling: dict[str, Any] = field(default_factory=dict)  # greedy if empty
    logprobs: bool = False
    thinking_budget: int | None = None  # makes it a chat, whose template opens a thought

    @property
    def route(self) -> str:
        return ROUTE if self.thinking_budget is None else "/v1/chat/completions"

    def body(self) -> bytes:
        body: dict[str, object] = {"model": self.adapter or "", "prompt": self.prompt, "max_tokens": self.new_tokens}
        body |= {"ignore_eos": True, "stream": True, "temperature": 0, **self.sampling}
        if self.logprobs:
            body |= {"logprobs": body.get("logprobs", 0), "return_token_ids": True}
        if self.thinking_budget is not None:
            del body["prompt"]
            body["messages"] = [{"role": "user", "content": " ".join(f"w{token}" for token in self.prompt)}]
            body |= {"thinking_token_budget": self.thinking_budget, "logprobs": self.logprobs}
        return json.dumps(body).encode()


class Token(NamedTuple):
    id: int
    logprobs: list[float]  # its own, then those of an echoed prompt, then those of all their alternatives


@dataclass(frozen=True)
class Event:
    sent: float  # when its request was
    arrived: float
    data: dict[str, Any]

    @property
    def token(self) -> Token:
        """Only if the request asked for logprobs."""
        [choice] = self.data["choices"]
        if "delta" in choice:
            return Token(choice["token_ids"][0], [entry["logprob"] for entry in choice["logprobs"]["content"]])
        [token_id], (*prompt, logprob) = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        others = [value for top in choice["logprobs"]["top_logprobs"] if top for value in sorted(top.values())]
        return Token(token_id, [logprob, *prompt[1:], *others])


@dataclass(frozen=True)
class Client:
    host: str
    port: int
    timeout: float

    def connect(self) -> HTTPConnection:
        connection = HTTPConnection(self.host, self.port, timeout=self.timeout)
        connection.connect()
        return connection

    def get(self, path: str) -> str:
        with closing(self.connect()) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200:
            raise BenchmarkError(f"GET {path} answered {response.status}: {text}")
        return text

    def stream(self, completion: Completion) -> Generator[Event, None, None]:
        """An event for each token. Closing the generator drops the connection."""
        body, name, tokens = completion.body(), completion.adapter or "the base model", 0
        with closing(self.connect()) as connection:
            sent = time.perf_counter()
            connection.request("POST", completion.route, body, JSON)
            with connection.getresponse() as response:
                if response.status != 200:
                    raise BenchmarkError(f"{name} got {response.status}: {response.read().decode()}")
                for line in response:
                    arrived = time.perf_counter()
                    if line.startswith(b"data:") and not line.startswith(b"data: [DONE]"):
                        event = json.loads(line[5:])
                        if "error" in event:
                            raise BenchmarkError(f"{name} got an error in its stream: {event['error']}")
                        tokens += 1
                        yield Event(sent, arrived, event)
        if tokens != completion.new_tokens:
            raise BenchmarkError(f"{name} was asked for {completion.new_tokens} tokens and gave {tokens}")

    def first_token(self, completion: Completion) -> Event:
        """Waits for the whole answer, and returns its first event."""
        first, *_ = self.stream(completion)
        return first

    def abandon(self, completion: Completion, seconds: float) -> None:
        """Sends a request and leaves without reading anything."""
        with closing(self.connect()) as connection:
            connection.request("POST", completion.route, completion.body(), JSON)
            time.sleep(seconds)


class Streams:
    """Streams that run in the background, and when each of their tokens came."""

    def __init__(self, client: Client, completions: list[Completion]) -> None:
        self.arrivals: list[list[float]] = [[] for _ in completions]
        self._client = client
        self._stopping = False
        self._error: Exception | None = None
        self._threads = [
            threading.Thread(target=self._follow, args=pair, daemon=True)
            for pair in zip(completions, self.arrivals, strict=True)
        ]

    def _follow(self, completion: Completion, arrivals: list[float]) -> None:
        try:
            with closing(self._client.stream(completion)) as events:
                for event in events:
                    arrivals.append(event.arrived)
                    if self._stopping:
                        return
            raise BenchmarkError("it ran out of tokens before the measurement ended")
        except Exception as error:
            self._error = error

    @contextmanager
    def running(self) -> Iterator["Streams"]:
        """Every stream has begun on entry, and has been dropped on exit."""
        for thread in self._threads:
            thread.start()
        try:
            self.advance(4)
            yield self
        finally:
            self._stopping = True
            for thread in self._threads:
                thread.join()

    def advance(self, tokens: int) -> None:
        """Waits until every stream has this many more tokens."""
        self._wait_for([len(arrivals) + tokens for arrivals in self.arrivals])

    def reach(self, tokens: int) -> None:
        """Waits until every stream has this many tokens in all."""
        self._wait_for([tokens] * len(self.arrivals))

    def _wait_for(self, goals: list[int]) -> None:
        for arrivals, goal in zip(self.arrivals, goals, strict=True):
            while len(arrivals) < goal:
                if self._error:
                    raise BenchmarkError(f"a background stream failed: {self._error}")
                time.sleep(0.01)

    def gaps(self, start: float, end: float) -> list[tuple[float, float]]:
        """Those that overlap this span: how long each took and when it ended, in seconds."""
        pairs = (pair for arrivals in self.arrivals for pair in pairwise(arrivals[:]))
        return [(after - before, after) for before, after in pairs if after >= start and before <= end]
