"""The tokens that a draw may choose: those of its grammar, less bad words, and less end tokens until `min_tokens`."""

import os
from collections.abc import Sequence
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

    def write(self, masks: NDArray[np.uint32], position: int, drafts: Sequence[int]) -> dict[int, str]:
        """Writes those of one chunk's draws, and returns why any cannot be made, by depth.

        Waits, if there is a grammar or a bad word, for the tokens before.
        """
        guided, failure = self.guide.write(masks, drafts) if self.guide else (0, None)
        masks[guided:], errors = ALL_BITS, {}
        for depth, banned in enumerate(self.bad_words.banned(drafts) if self.bad_words else ()):
            if not self.rule_out(masks[depth], banned):
                errors[depth] = "`bad_words` rules out every token that could come next; ban fewer words"
        # A grammar that is complete ends the text, however short it is.
        for mask in masks[: max(self.may_end_at - position, 0)]:
            self.rule_out(mask, self.end_tokens)
        return errors | ({guided: failure} if failure else {})

    def follow(self, tokens: Sequence[int], look_ahead: int) -> list[int]:
        """As `Guide.follow`."""
        if self.bad_words:
            self.bad_words.follow(tokens)
        return self.guide.follow(tokens, look_ahead) if self.guide else []

    def rule_out(self, mask: NDArray[np.uint32], tokens: list[int]) -> bool:
        """Changes nothing, and returns False, if no token would be left."""
        left = mask.copy()
        for token in tokens:
            left[token // 32] &= ALL_BITS ^ 1 << token % 32
        whole, rest = divmod(self.vocab, 32)
        if any_left := bool(left[:whole].any() or (rest and left[whole] & (1 << rest) - 1)):
            mask[:] = left
        return any_left


class Masked(NamedTuple):
    """A chunk whose draws have masks."""

    rule: Rule
    first_draw: int
    first_mask: int
    position: int  # of its first draw's token
    drafts: list[int]


class Masks:
    """Those of one pass."""

    def __init__(self, chunks: list[Masked], look_ahead: int) -> None:
        self.chunks, self.look_ahead = chunks, look_ahead
        self.count = chunks[-1].first_mask + 1 + len(chunks[-1].drafts)
        self.errors: dict[int, str] = {}  # by draw: why it could not be made

    def write(self, masks: NDArray[np.uint32]) -> None:
        def job(chunks: list[Masked]) -> None:
            for rule, first_draw, first_mask, position, drafts in chunks:
                errors = rule.write(masks[first_mask : first_mask + 1 + len(drafts)], position, drafts)
                self.errors.update({first_draw + depth: error for depth, error in errors.items()})

        guided = sum(1 + len(chunk.drafts) for chunk in self.chunks if chunk.rule.guide)
        if guided <= MASKS_PER_JOB or len(self.chunks) == 1:
            return job(self.chunks)
        size = max(MASKS_PER_JOB * len(self.chunks) // self.count, 1)
        firsts = range(0, len(self.chunks), size)
        for queued in [workers.submit(job, self.chunks[first : first + size]) for first in firsts]:
            queued.result()

    def record(self, tokens: NDArray[np.int32], counts: NDArray[np.bool_]) -> dict[int, list[int]]:
        """Gives each rule the tokens of its draws that count. Returns, by the last of those, what is forced next."""
        found, chosen, counting = {}, tokens.tolist(), counts.tolist()
        for rule, first, _, _, drafts in self.chunks:
            end = first + sum(counting[first : first + 1 + len(drafts)])
            if forced := rule.follow(chosen[first:end], self.look_ahead):
                found[end - 1] = forced
        return found
