"""The tokens that a draw may choose: those of its grammar, less bad words, and less end tokens until `min_tokens`."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lorax_server.sampling.bad_words import BadWords
from lorax_server.sampling.grammars import Guide

ALL_BITS = 0xFFFFFFFF
MASKS_PER_JOB = 8  # a mask takes some 50 µs, so fewer are not worth waking a thread for
workers = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "masks")  # starts no thread until it is used


class Rule(NamedTuple):
    guide: Guide | None
    end_tokens: list[int]
    may_end_at: int  # a position
    vocab: int
    bad_words: BadWords | None

    def write(self, mask: NDArray[np.uint32], position: int) -> None:
        """Waits, if there is a grammar or a bad word, for the token before."""
        if not (self.guide and self.guide.write(mask)):
            mask[:] = ALL_BITS
        if self.bad_words and not self.rule_out(mask, self.bad_words.banned()):
            self.bad_words.error = "`bad_words` rules out every token that could come next; ban fewer words"
        if position < self.may_end_at:
            # A grammar that is complete ends the text, however short it is.
            self.rule_out(mask, self.end_tokens)

    def rule_out(self, mask: NDArray[np.uint32], tokens: list[int]) -> bool:
        """Changes nothing, and returns False, if no token would be left."""
        left = mask.copy()
        for token in tokens:
            left[token // 32] &= ALL_BITS ^ 1 << token % 32
        whole, rest = divmod(self.vocab, 32)
        if any_left := bool(left[:whole].any() or (rest and left[whole] & (1 << rest) - 1)):
            mask[:] = left
        return any_left


class Masks(NamedTuple):
    """Those of one pass."""

    draws: list[int]
    rules: list[Rule]
    positions: list[int]

    def write(self, masks: NDArray[np.uint32]) -> None:
        def job(first: int, end: int) -> None:
            for index in range(first, min(end, len(self.rules))):
                self.rules[index].write(masks[index], self.positions[index])

        if sum(rule.guide is not None for rule in self.rules) <= MASKS_PER_JOB:
            return job(0, len(self.rules))
        firsts = range(0, len(self.rules), MASKS_PER_JOB)
        for queued in [workers.submit(job, first, first + MASKS_PER_JOB) for first in firsts]:
            queued.result()

    def record(self, tokens: NDArray[np.int32]) -> dict[int, str]:
        """Gives each rule the token that its draw chose. Returns, by draw, why any could not go on."""
        errors = {}
        for draw, rule in zip(self.draws, self.rules, strict=True):
            for follower in (rule.bad_words, rule.guide):
                if follower:
                    if follower.error:
                        errors[draw] = follower.error
                    follower.follow(int(tokens[draw]))
        return errors
