"""What the host keeps of each slot's request, and how a pass's draws are made from that."""

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lorax_server.layout.plan import Chunks, Ints, ints, unroll
from lorax_server.pb import shard_pb2 as pb
from lorax_server.sampling.bad_words import BadWords
from lorax_server.sampling.draws import DRAW, MAX_ALTERNATIVES, MAX_TOKEN_COUNT, SHORTLIST, Draws, Stages, Tables
from lorax_server.sampling.grammars import Grammars, Guide
from lorax_server.sampling.masks import Masked, Masks, Rule
from lorax_server.sampling.noise import noise_keys

MIN_TEMPERATURE: Final = 1e-6  # below it, logits over temperature could overflow; the choice is greedy long before
TINY: Final = 1e-30  # not 0, which would mean off
NO_DRAWS: Final = np.zeros(0, DRAW)


class Asked(NamedTuple):
    """What is wanted of one pass's logits."""

    draws: Draws  # those that sample
    stages: Stages  # that they need
    masks: Masks | None
    scores: Draws  # those that have a target
    entries: Ints  # where each of the first, and then of the second, goes in the step's result if all count
    alternatives: NDArray[np.int32]  # how many each wants, in the same order


class Row(NamedTuple):
    """A slot's row of a table, less its zeros."""

    slot: int
    tokens: Ints
    values: NDArray[np.generic]


class NewRows(NamedTuple):
    token_counts: list[Row]
    biases: list[Row]

    def write(self, tables: Tables, to_device: Callable[[NDArray[np.generic]], Tensor]) -> None:
        """Only queues work on the device: nothing here may wait for it."""
        for table, rows in ((tables.token_counts, self.token_counts), (tables.biases, self.biases)):
            if rows:
                places = np.concatenate([row.slot * table.shape[1] + row.tokens for row in rows])
                values = np.concatenate([row.values for row in rows])
                table.index_fill_(0, to_device(np.array([row.slot for row in rows])), 0)
                table.view(-1).index_copy_(0, to_device(places), to_device(values))


class Choices:
    def __init__(self, slots: int, grammars: Grammars) -> None:
        self.grammars = grammars
        self.draws = np.zeros(slots, DRAW)  # but for what changes with each step
        self.seeds = np.zeros(slots, np.uint64)
        self.stages = np.zeros(slots, np.int8)
        self.masked_until = np.zeros(slots, np.int64)  # a position
        self.rules: dict[int, Rule] = {}

    def admit(self, admission: pb.Admission, vocab: int, new_rows: NewRows) -> None:
        slot, sampling, prompt_tokens = admission.slot, admission.sampling, admission.prompt_tokens
        self.draws[slot] = draw = draw_of(sampling, slot, vocab)
        self.seeds[slot], self.stages[slot] = sampling.seed, stages_of(draw)
        if draw["repetition"]:
            history = ints(admission.history)
            tokens, indices = np.unique(history, return_inverse=True)
            token_counts = np.minimum(1 + np.bincount(indices[prompt_tokens:], minlength=len(tokens)), MAX_TOKEN_COUNT)
            new_rows.token_counts.append(Row(slot, tokens, token_counts.astype(np.int16)))
        if draw["biased"]:
            tokens, biases = ints(sampling.bias_tokens), np.fromiter(sampling.bias_values, np.float32)
            new_rows.biases.append(Row(slot, tokens[tokens < vocab], biases[tokens < vocab]))

        guide = None
        if admission.HasField("grammar"):
            guide = Guide(self.grammars[admission.grammar], admission.history[prompt_tokens:])
        end_tokens = [token for token in admission.end_tokens if token < vocab]
        may_end_at = prompt_tokens + sampling.min_tokens if end_tokens else 0
        words = [word.tokens for word in sampling.bad_words if max(word.tokens) < vocab]
        bad_words = BadWords(words, admission.history[prompt_tokens:]) if words else None
        self.rules[slot] = Rule(guide, end_tokens, may_end_at, vocab, bad_words)
        self.masked_until[slot] = np.iinfo(np.int64).max if guide or bad_words else may_end_at

    def ask(self, chunks: Chunks, scorings: Sequence[pb.Scoring], samples: int, look_ahead: int = 0) -> Asked:
        """`samples` is how many draws of the whole step sample: the entries of its scorings follow theirs."""
        chunk, depth = unroll(chunks.draws)
        # How many rows of its chunk follow each draw's, all of which are drafts.
        slots, ahead = chunks.slots[chunk], chunks.draws[chunk] - 1 - depth
        positions, entries = (chunks.starts + chunks.lengths)[chunk] - ahead, chunks.entries[chunk] + depth
        draws, stages = self.draws[slots], Stages(self.stages[slots].max(initial=0))
        draws["row"], draws["noise"] = (
            chunks.lengths.cumsum()[chunk] - 1 - ahead,
            noise_keys(self.seeds[slots], positions),
        )
        if chunks.drafts is not None:
            next_token = ((chunks.token_starts + chunks.lengths)[chunk] - ahead)[ahead > 0]
            draws["depth"], draws["draft"][ahead > 0] = depth, chunks.tokens[next_token] + 1

        masks, masked = None, np.flatnonzero(positions - depth < self.masked_until[slots])
        if len(masked):
            draws["mask"][masked], stages = 1 + np.arange(len(masked)), max(stages, Stages.SHORTLIST)
            drafts, firsts = (draws["draft"] - 1).tolist(), masked[depth[masked] == 0]
            fields = np.stack([slots, np.arange(len(slots)), draws["mask"] - 1, positions, ahead], 1)[firsts].tolist()
            of_chunks = [
                Masked(self.rules[slot], draw, mask, position, drafts[draw : draw + count])
                for slot, draw, mask, position, count in fields
            ]
            masks = Masks(of_chunks, look_ahead)
        if not scorings:
            return Asked(draws, stages, masks, NO_DRAWS, entries, draws["alternatives"])
        scores, score_entries = self.scores(chunks, scorings, samples)
        alternatives = np.concatenate([draws["alternatives"], scores["alternatives"]])
        return Asked(draws, stages, masks, scores, np.concatenate([entries, score_entries]), alternatives)

    def scores(self, chunks: Chunks, scorings: Sequence[pb.Scoring], first_entry: int) -> tuple[Draws, Ints]:
        """Those of the step's scored rows that lie in this pass."""
        pieces, entries = [NO_DRAWS], [ints(())]
        first_rows = chunks.lengths.cumsum() - chunks.lengths
        for scoring in scorings:
            for chunk in np.flatnonzero(chunks.slots == scoring.slot):
                offset = chunks.starts[chunk] - scoring.start
                indices = np.arange(max(offset, 0), min(offset + chunks.lengths[chunk], len(scoring.targets)))
                piece = np.zeros(len(indices), DRAW)
                piece["row"], piece["target"] = first_rows[chunk] + indices - offset, ints(scoring.targets)[indices] + 1
                piece["vocab"], piece["raw"] = self.draws["vocab"][scoring.slot], True
                piece["alternatives"] = min(scoring.alternatives, MAX_ALTERNATIVES)
                pieces.append(piece)
                entries.append(first_entry + indices)
            first_entry += len(scoring.targets)
        return np.concatenate(pieces), np.concatenate(entries)


def draw_of(sampling: pb.Sampling, slot: int, vocab: int) -> np.void:
    draw: np.void = np.zeros(1, DRAW)[0]
    draw["slot"], draw["vocab"], draw["raw"] = slot, vocab, sampling.raw_logprobs
    draw["biased"], draw["alternatives"] = bool(sampling.bias_tokens), min(sampling.alternatives, MAX_ALTERNATIVES)
    if sampling.repetition_penalty not in (0, 1) or sampling.frequency_penalty or sampling.presence_penalty:
        draw["repetition"] = max(sampling.repetition_penalty or 1, TINY)
        draw["frequency"], draw["presence"] = sampling.frequency_penalty, sampling.presence_penalty
    if sampling.temperature > 0:
        inverse_temperature = draw["inverse_temperature"] = max(1 / max(sampling.temperature, MIN_TEMPERATURE), TINY)
        draw["top_k"] = sampling.top_k if sampling.top_k < vocab else 0
        draw["top_p"] = max(sampling.top_p, TINY) if 0 < sampling.top_p < 1 else 0
        draw["typical_p"] = max(sampling.typical_p, TINY) if 0 < sampling.typical_p < 1 else 0
        draw["min_p_gap"] = max(-math.log(sampling.min_p) / inverse_temperature, TINY) if sampling.min_p > 0 else 0
    return draw


def stages_of(draw: np.void) -> Stages:
    if draw["top_k"] > SHORTLIST or draw["typical_p"]:
        return Stages.ALL
    if draw["top_p"] and not draw["top_k"]:
        return Stages.NUCLEUS
    if draw["top_k"] or draw["min_p_gap"] or draw["biased"] or draw["repetition"]:
        return Stages.SHORTLIST
    return Stages.PLAIN
