"""Gathers the outcomes of a step's passes into its result."""

import numpy as np

from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling.choices import Asked
from lorax_server.sampling.draws import MAX_ALTERNATIVES
from lorax_server.shard.runner import Outcome


class Results:
    def __init__(self, rows: int) -> None:
        self.drawn = np.empty((rows, 2), np.int32)
        self.alternatives = np.empty((rows, MAX_ALTERNATIVES, 2), np.int32)
        self.wanted = np.zeros(rows, np.int32)  # how many alternatives
        self.ranks = np.zeros(rows, np.int32)
        self.pooled: dict[int, bytes] = {}
        self.result, self.count, self.scores = pb.StepResult(), 0, 0

    def add(self, asked: Asked, outcome: Outcome) -> None:
        # First, since the next step's masks wait for it.
        if asked.masks is not None:
            for draw, error in asked.masks.record(outcome.drawn[:, 0]).items():
                self.result.grammar_errors[int(asked.entries[draw])] = error
        self.drawn[asked.entries], self.wanted[asked.entries] = outcome.drawn, asked.alternatives
        if outcome.alternatives is not None:
            self.alternatives[asked.entries] = outcome.alternatives
        if outcome.ranks is not None:
            self.ranks[asked.entries[len(asked.draws) :]] = outcome.ranks
            self.scores += len(outcome.ranks)
        for entry, values in outcome.pooled:
            self.pooled[entry] = self.pooled.get(entry, b"") + values
        self.count += len(asked.entries)
        self.result.device_seconds += outcome.device_seconds
        self.result.idle_seconds += outcome.idle_seconds

    def take(self, step: int) -> pb.StepResult:
        result, drawn, wanted = self.result, self.drawn[: self.count], self.wanted[: self.count]
        result.id = step
        result.tokens.extend(drawn[:, 0].tolist())
        result.logprobs.extend(drawn[:, 1].view(np.float32).tolist())
        if wanted.any():
            alternatives = self.alternatives[: self.count]
            tokens, logprobs = alternatives[..., 0], alternatives[..., 1].view(np.float32)
            present = (np.arange(MAX_ALTERNATIVES) < wanted[:, None]) & np.isfinite(logprobs)
            result.alternative_counts.extend(present.sum(1).tolist())
            result.alternative_tokens.extend(tokens[present].tolist())
            result.alternative_logprobs.extend(logprobs[present].tolist())
        if self.scores:
            result.ranks.extend(self.ranks[self.count - self.scores : self.count].tolist())
        if self.pooled:
            result.pooled.extend(self.pooled.pop(entry) for entry in range(len(self.pooled)))
        self.result, self.count, self.scores = pb.StepResult(), 0, 0
        return result
