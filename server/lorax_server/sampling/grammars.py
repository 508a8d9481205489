"""The grammars that the router has had compiled, and each request's way through its own."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling import guidance
from lorax_server.sampling.budget import Budget
from lorax_server.sampling.guidance import GrammarError, Matcher, Tokenizer
from lorax_server.sampling.trial import try_grammars

# A `forget` overtakes only a call that the router has just cancelled, and few calls run at once.
EARLY_FORGETS = 1024
Made = TypeVar("Made")


class Vocabulary(NamedTuple):
    tokenizer: Tokenizer
    spellings: bytes
    offsets: NDArray[np.int64]  # of each spelling, and of the end

    def spelling(self, token: int) -> bytes:
        return self.spellings[self.offsets[token] : self.offsets[token + 1]]


class Grammar(NamedTuple):
    start: Matcher
    vocabulary: Vocabulary
    budget: pb.ThinkingBudget | None


class Grammars:
    """Adding runs on any thread beside the steps, and holds the GIL only for moments."""

    def __init__(self) -> None:
        self.vocabularies: dict[int, Vocabulary] = {}
        self.compiled: dict[int, Grammar] = {}
        self.forgotten: deque[int] = deque(maxlen=EARLY_FORGETS)
        self.lock = threading.Lock()

    def add_vocabulary(self, vocabulary: pb.Vocabulary) -> pb.Added:
        library = guidance.load(guidance.library_path())
        tokenizer = Tokenizer(library, vocabulary.spellings, vocabulary.lengths, list(vocabulary.end_tokens))
        offsets = np.concatenate([[0], np.frombuffer(vocabulary.lengths, "<u4").cumsum(dtype=np.int64)])
        self.keep(self.vocabularies, vocabulary.handle, Vocabulary(tokenizer, vocabulary.spellings, offsets))
        return pb.Added()

    def add_grammar(self, grammar: pb.Grammar, is_wanted: Callable[[], bool] = lambda: True) -> pb.Added:
        """Stops soon after `is_wanted` turns false."""
        vocabulary = self.vocabularies.get(grammar.vocabulary)
        if vocabulary is None:  # the router holds it until the call ends or is cancelled
            raise GrammarError("its vocabulary has been forgotten")
        grammars = grammar.grammars or f'{{"grammars": [{{"json_schema": {grammar.json_schema}}}]}}'
        prepared = try_grammars(grammars, guidance.library_path(), is_wanted)
        start = vocabulary.tokenizer.compile(prepared.grammars)
        budget = grammar.budget if grammar.HasField("budget") else None
        self.keep(self.compiled, grammar.handle, Grammar(start, vocabulary, budget))
        return pb.Added(needs_check=prepared.needs_check)

    def keep(self, table: dict[int, Made], handle: int, made: Made) -> None:
        with self.lock:
            if handle not in self.forgotten:
                table[handle] = made

    def forget(self, handle: int) -> None:
        with self.lock:
            self.forgotten.append(handle)
            self.vocabularies.pop(handle, None)
            self.compiled.pop(handle, None)

    def __getitem__(self, handle: int) -> Grammar:
        return self.compiled[handle]


class Guide:
    """Calls of `write` and `follow` alternate, on two threads. The work is all in `write`, beside a forward pass."""

    def __init__(self, grammar: Grammar, output: Sequence[int]) -> None:
        self.start = grammar.start
        self.budget = None if grammar.budget is None else Budget(grammar.budget, grammar.vocabulary.spelling)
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
            self.error = f"the JSON Schema or grammar could not be followed to its end: {error}; use a simpler one"
            return False
        mask[: len(words)], mask[len(words) :] = words, 0
        if self.budget and not self.budget.is_over:
            for token in tokens:
                self.budget.follow(token)
            # The grammar forbids the closer inside a character, so the thought may run a token or two over.
            if (forced := self.budget.forced_token()) is not None and mask[forced // 32] >> forced % 32 & 1:
                mask[:] = 0
                mask[forced // 32] = 1 << forced % 32
        return True
