"""The state of one `generate_many`, which its workers share. They may be threads or tasks."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, cast

import pydantic
from tqdm.auto import tqdm

from lorax import _calls
from lorax.errors import BatchError, LoraxError, ValidationError
from lorax.types import ChatMessage, ChatResponse, Response

Prompt: TypeAlias = str | Mapping[str, Any]
Conversation: TypeAlias = Sequence[Mapping[str, Any] | ChatMessage]
Prompts: TypeAlias = Iterable[Prompt | Conversation]
Answer: TypeAlias = Response | ChatResponse


class Batch:
    def __init__(
        self, prompts: Prompts, shared: Mapping[str, Any], concurrency: int, progress: bool | None, go_on: bool
    ) -> None:
        if isinstance(prompts, str | Mapping):
            raise ValidationError("`prompts` must be a list; for one prompt, call `generate`")
        if concurrency < 1:
            raise ValidationError(f"`concurrency` must be 1 or more, but is {concurrency}")
        # All are checked before any is sent, so that a slip in the last does not show up an hour later.
        calls = [_call(index, prompt, shared) for index, prompt in enumerate(prompts)]
        self.workers = min(concurrency, len(calls))
        self._waiting = enumerate(calls)
        self._results: list[Answer | LoraxError | None] = [None] * len(calls)
        self._go_on, self._stopped = go_on, False
        self._answered = 0
        self._lock = threading.Lock()
        self._bar = tqdm(total=len(calls), unit="prompt", disable=None if progress is None else not progress)

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._bar.close()

    def __iter__(self) -> Iterator[tuple[int, _calls.Call[Any]]]:
        """Calls that no other worker has taken."""
        while True:
            with self._lock:
                taken = None if self._stopped else next(self._waiting, None)
            if taken is None:
                return
            yield taken

    def answered(self) -> int:
        return self._answered

    def record(self, index: int, result: Answer | LoraxError) -> None:
        with self._lock:
            self._results[index] = result
            self._answered += not isinstance(result, LoraxError)
            self._stopped |= isinstance(result, LoraxError) and not self._go_on
            self._bar.update()

    def results(self) -> list[Answer | LoraxError]:
        for index, result in enumerate(self._results):
            if isinstance(result, LoraxError) and not self._go_on:
                raise BatchError(index, self._results) from result
        return cast(list[Answer | LoraxError], self._results)


def _call(index: int, prompt: Prompt | Conversation, shared: Mapping[str, Any]) -> _calls.Call[Any]:
    own = (
        prompt
        if isinstance(prompt, Mapping)
        else {"messages" if isinstance(prompt, list | tuple) else "prompt": prompt}
    )
    try:
        if "role" in own or isinstance(prompt, ChatMessage):
            raise ValidationError("it is a message; give a list of conversations, or call `chat` for one")
        if "messages" not in own:
            return _calls.generate(None, **{**shared, **own})
        if not own["messages"]:
            raise ValidationError("the conversation has no messages")
        return _calls.chat(None, **{**shared, **own})
    except (ValidationError, pydantic.ValidationError, TypeError) as error:
        raise ValidationError(f"prompt {index}: {error}") from error
