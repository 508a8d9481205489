"""The grammars that the router has had compiled, and each request's way through its own."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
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
MAX_BEGINNINGS = 24  # of one token, that are tokens too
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


class Parse:
    """How far into a grammar a text has come, and which tokens may follow."""

    def __init__(self, matcher: Matcher, budget: Budget | None) -> None:
        self.matcher, self.budget = matcher, budget
        self.allowed = np.frombuffer(memoryview(matcher.words), np.uint32)  # a bit for each token, after `advance`

    def copy(self) -> "Parse":
        """Tokens that may not come true go into a copy, since llguidance cannot take tokens back in every grammar."""
        return Parse(self.matcher.copy(), copy(self.budget))

    def allows(self, token: int) -> bool:
        return token // 32 < len(self.allowed) and bool(self.allowed[token // 32] >> token % 32 & 1)

    def advance(self, tokens: Sequence[int]) -> None:
        self.matcher.consume(tokens)
        self.matcher.mask()
        if self.budget and not self.budget.is_over:
            for token in tokens:
                self.budget.follow(token)
            # The grammar forbids the closer inside a character, so the thought may run a token or two over.
            if (forced := self.budget.forced_token()) is not None and self.allows(forced):
                self.allowed[:] = 0
                self.allowed[forced // 32] = 1 << forced % 32

    def forced_tokens(self, vocabulary: Vocabulary, most: int) -> list[int]:
        """The longest tokens that spell the text which must come next."""
        parse, forced, is_certain = self, list[int](), True
        with suppress(GrammarError):
            while len(forced) < most and (beginnings := parse.beginnings(vocabulary)):
                parse, is_certain = parse if forced else self.copy(), len(beginnings) == 1
                forced.append(beginnings[-1])
                parse.advance(forced[-1:])
        # The last may reach past that text, as `":"` does where a space could follow the colon.
        return forced if is_certain else forced[:-1]

    def beginnings(self, vocabulary: Vocabulary) -> list[int]:
        """The tokens that may come next, shortest first, if all spell a beginning of the longest. Otherwise none."""
        if np.count_nonzero(self.allowed) > MAX_BEGINNINGS:
            return []
        words = np.flatnonzero(self.allowed)
        bits = np.flatnonzero(np.unpackbits(self.allowed[words].view(np.uint8), bitorder="little"))
        tokens: list[int] = sorted((words[bits // 32] * 32 + bits % 32).tolist(), key=vocabulary.spelling)
        spellings = [vocabulary.spelling(token) for token in tokens]
        return tokens if all(spelling and spellings[-1].startswith(spelling) for spelling in spellings) else []


class Guide:
    """Calls of `write` and `follow` alternate, on two threads.

    The work is in `write`, beside a forward pass, unless `follow` has to look ahead.
    """

    def __init__(self, grammar: Grammar, output: Sequence[int]) -> None:
        self.grammar = grammar
        self.parse: Parse | None = None
        self.error: str | None = None
        self.news: SimpleQueue[Sequence[int] | None] = SimpleQueue()  # None: the parse has taken them already
        self.news.put(output)

    def follow(self, tokens: Sequence[int], look_ahead: int = 0) -> list[int]:
        """Returns up to `look_ahead` tokens that spell what the grammar forces next."""
        parse = self.advance(tokens) if look_ahead else None
        forced = parse.forced_tokens(self.grammar.vocabulary, look_ahead) if parse else []
        self.news.put(None if look_ahead else tokens)
        return forced

    def write(self, masks: NDArray[np.uint32], drafts: Sequence[int] = ()) -> tuple[int, str | None]:
        """Waits for the last tokens, and writes the masks for the next one and for the one after each draft.

        It stops at a draft that is not allowed, or where the grammar fails. Returns how many it wrote, and the failure.
        """
        if (tokens := self.news.get()) is not None:
            self.advance(tokens)
        if self.error or not (parse := self.parse):
            return 0, self.error
        for depth, mask in enumerate(masks):
            if depth:
                if not parse.allows(drafts[depth - 1]):
                    return depth, None
                parse = parse.copy() if depth == 1 else parse
                try:
                    parse.advance([drafts[depth - 1]])
                except GrammarError as error:
                    return depth, failure(error)
            words = parse.allowed[: len(mask)]
            mask[: len(words)], mask[len(words) :] = words, 0
        return len(masks), None

    def advance(self, tokens: Sequence[int]) -> Parse | None:
        """None once the grammar has failed."""
        if self.error:
            return None
        start, vocabulary, budget = self.grammar
        try:
            self.parse = self.parse or Parse(
                start.copy(), None if budget is None else Budget(budget, vocabulary.spelling)
            )
            self.parse.advance(tokens)
        except GrammarError as error:
            self.error = failure(error)
            return None
        return self.parse


def failure(error: GrammarError) -> str:
    return f"the JSON Schema or grammar could not be followed to its end: {error}; use a simpler one"
