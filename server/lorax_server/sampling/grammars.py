"""The grammars that the router has had compiled, and each request's way through its own."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling import guidance
from lorax_server.sampling.guidance import GrammarError, Matcher, Tokenizer
from lorax_server.sampling.trial import try_schema

# A `forget` overtakes only a call that the router has just cancelled, and few calls run at once.
EARLY_FORGETS = 1024
Made = TypeVar("Made")


class Grammars:
    """Adding runs on any thread beside the steps, and holds the GIL only for moments."""

    def __init__(self) -> None:
        self.tokenizers: dict[int, Tokenizer] = {}
        self.matchers: dict[int, Matcher] = {}
        self.forgotten: deque[int] = deque(maxlen=EARLY_FORGETS)
        self.lock = threading.Lock()

    def add_vocabulary(self, vocabulary: pb.Vocabulary) -> None:
        library = guidance.load(guidance.library_path())
        tokenizer = Tokenizer(library, vocabulary.spellings, vocabulary.lengths, list(vocabulary.end_tokens))
        self.keep(self.tokenizers, vocabulary.handle, tokenizer)

    def add_grammar(self, grammar: pb.Grammar, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Stops soon after `is_wanted` turns false."""
        tokenizer = self.tokenizers.get(grammar.vocabulary)
        if tokenizer is None:  # the router holds it until the call ends or is cancelled
            raise GrammarError("its vocabulary has been forgotten")
        schema = try_schema(grammar.json_schema, guidance.library_path(), is_wanted)
        self.keep(self.matchers, grammar.handle, tokenizer.compile(schema))

    def keep(self, table: dict[int, Made], handle: int, made: Made) -> None:
        with self.lock:
            if handle not in self.forgotten:
                table[handle] = made

    def forget(self, handle: int) -> None:
        with self.lock:
            self.forgotten.append(handle)
            self.tokenizers.pop(handle, None)
            self.matchers.pop(handle, None)

    def __getitem__(self, handle: int) -> Matcher:
        return self.matchers[handle]


class Guide:
    """Calls of `write` and `follow` alternate, on two threads. The work is all in `write`, beside a forward pass."""

    def __init__(self, start: Matcher, output: Sequence[int]) -> None:
        self.start = start
        self.matcher: Matcher | None = None
        self.error: str | None = None
        self.news: SimpleQueue[Sequence[int]] = SimpleQueue()
        self.news.put(output)

    def follow(self, token: int) -> None:
        self.news.put((token,))

    def write(self, mask: NDArray[np.uint32]) -> bool:
        """Waits for the last token, and writes the mask for the next. Returns False once the grammar has failed."""
        tokens = self.news.get()
        if self.error:
            return False
        try:
            self.matcher = self.matcher or self.start.copy()
            self.matcher.consume(tokens)
            words = np.frombuffer(self.matcher.mask(), np.uint32)[: len(mask)]
        except GrammarError as error:
            self.error = f"the JSON Schema could not be followed to its end: {error}; use a simpler one"
            return False
        mask[: len(words)], mask[len(words) :] = words, 0
        return True
