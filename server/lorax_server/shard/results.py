"""Gathers the outcomes of a step's passes into its result."""

import numpy as np

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling.choices import Asked
from lorax_server.sampling.draws import MAX_ALTERNATIVES, counting
from lorax_server.shard.runner import Outcome

ABSENT = -1


class Results:
    """Each draw has a place here, and those that do not count are left out of the result."""

    def __init__(self, rows: int) -> None:
        self.drawn = np.empty((rows, 2), np.int32)
        self.alternatives = np.empty((rows, MAX_ALTERNATIVES, 2), np.int32)
        self.wanted = np.zeros(rows, np.int32)  # how many alternatives
        self.ranks = np.zeros(rows, np.int32)
        self.pooled: dict[int, bytes] = {}
        self.depths = np.full(rows, ABSENT, np.int32)  # of the draws that count
        self.errors: dict[int, str] = {}
        self.forced: dict[int, list[int]] = {}
        self.result, self.scores = pb.StepResult(), 0

    def add(self, asked: Asked, outcome: Outcome) -> None:
        tokens = outcome.drawn[: len(asked.draws), 0]
        counts = counting(asked.draws, tokens)
        # First, since the next step's masks wait for it.
        if asked.masks is not None:
            forced, entries = asked.masks.record(tokens, counts), asked.entries.tolist()
            self.forced |= {entries[draw]: ahead for draw, ahead in forced.items()}
            self.errors |= {entries[draw]: error for draw, error in asked.masks.errors.items() if counts[draw]}
        self.depths[asked.entries] = 0
        self.depths[asked.entries[: len(tokens)]] = np.where(counts, asked.draws["depth"], ABSENT)
        self.drawn[asked.entries], self.wanted[asked.entries] = outcome.drawn, asked.alternatives
        if outcome.alternatives is not None:
            self.alternatives[asked.entries] = outcome.alternatives
        if outcome.ranks is not None:
            self.ranks[asked.entries[len(asked.draws) :]] = outcome.ranks
            self.scores += len(outcome.ranks)
        for entry, values in outcome.pooled:
            self.pooled[entry] = self.pooled.get(entry, b"") + values
        self.result.device_seconds += outcome.device_seconds
        self.result.idle_seconds += outcome.idle_seconds

    def take(self, step: int) -> pb.StepResult:
        kept = np.flatnonzero(self.depths != ABSENT)
        result, drawn, wanted, sampled = self.result, self.drawn[kept], self.wanted[kept], len(kept) - self.scores
        result.id = step
        result.tokens.extend(drawn[:, 0].tolist())
        result.logprobs.extend(drawn[:, 1].view(np.float32).tolist())
        if wanted.any():
            alternatives = self.alternatives[kept]
            tokens, logprobs = alternatives[..., 0], alternatives[..., 1].view(np.float32)
            present = (np.arange(MAX_ALTERNATIVES) < wanted[:, None]) & np.isfinite(logprobs)
            result.alternative_counts.extend(present.sum(1).tolist())
            result.alternative_tokens.extend(tokens[present].tolist())
            result.alternative_logprobs.extend(logprobs[present].tolist())
        if self.scores:
            result.ranks.extend(self.ranks[kept[sampled:]].tolist())
        if self.pooled:
            result.pooled.extend(self.pooled.pop(entry) for entry in range(len(self.pooled)))
        if (depths := self.depths[kept[:sampled]]).any():
            result.accepted.extend(depths[np.append(depths[1:] == 0, True)].tolist())
        for entry, error in self.errors.items():
            result.grammar_errors[int(kept.searchsorted(entry))] = error
        for entry, forced in self.forced.items():
            result.forced[int(kept.searchsorted(entry))].tokens.extend(forced)
        self.depths[kept], self.errors, self.forced = ABSENT, {}, {}
        self.result, self.scores = pb.StepResult(), 0
        return result
