"""What the sampling kernels mean, in plain PyTorch."""

import numpy as np
import torch
from torch import Tensor

from lorax_server.sampling.draws import DRAW, MAX_ALTERNATIVES, MAX_TOKEN_COUNT, PROCESSED_RANGE, Stages, Tables
from lorax_server.sampling.noise import gumbel


def sample(logits: Tensor, draws: Tensor, stages: Stages, tables: Tables) -> None:
    """Implements `Sample`. `stages` only saves launches, so it means nothing here.

    A draw that does not count is left out, so each that does finds the tables as its chunk's earlier draws left them.
    """
    is_accepted = False
    for index, draw in enumerate(draws.cpu().numpy().view(DRAW)[:, 0]):
        if not draw["vocab"] or (draw["depth"] and not is_accepted):
            continue
        raw, slot, target = logits[index, : draw["vocab"]].cpu(), int(draw["slot"]), int(draw["target"])
        if raw.isfinite().all():
            kept = apply_filters(process_logits(raw, draw, tables), draw)
            token = target - 1 if target else choose(kept, draw)
            reported, scale = (raw, 1.0) if draw["raw"] else (kept, float(draw["inverse_temperature"]) or 1.0)
        else:
            token, reported, scale = max(target - 1, 0), torch.full_like(raw, torch.nan), 1.0
        logprobs = ((reported - reported.max()) * scale).log_softmax(0)
        tables.drawn[index] = entries(torch.tensor([token]), logprobs)[0]
        is_accepted = draw["draft"] == token + 1
        if target:
            tables.ranks[index] = 1 + (raw[:token] >= raw[token]).sum() + (raw[token:] > raw[token]).sum()
        else:
            tables.last_tokens[slot] = token
        if draw["repetition"]:
            tables.token_counts[slot, token] = min(max(int(tables.token_counts[slot, token]), 1) + 1, MAX_TOKEN_COUNT)
        if count := int(draw["alternatives"]):
            others = likeliest(reported, count)
            tables.alternatives[index] = NO_ALTERNATIVES
            tables.alternatives[index, : len(others)] = entries(others, logprobs)


def entries(tokens: Tensor, logprobs: Tensor) -> Tensor:
    return torch.stack([tokens.int(), logprobs[tokens].view(torch.int32)], 1)


NO_ALTERNATIVES = entries(torch.zeros(MAX_ALTERNATIVES, dtype=torch.int64), torch.tensor([-torch.inf]))


def process_logits(logits: Tensor, draw: np.void, tables: Tables) -> Tensor:
    if not (draw["biased"] or draw["repetition"] or draw["mask"]):
        return logits
    slot, vocab = int(draw["slot"]), len(logits)
    if draw["biased"]:
        logits = logits + tables.biases[slot, :vocab].cpu()
    if repetition := float(draw["repetition"]):
        token_counts = tables.token_counts[slot, :vocab].cpu()
        logits = torch.where(
            token_counts > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits
        )
        penalty = (token_counts - 1) * float(draw["frequency"]) + float(draw["presence"])
        logits = torch.where(token_counts > 1, logits - penalty, logits)
    logits = logits.clamp(-PROCESSED_RANGE, PROCESSED_RANGE)
    if draw["mask"]:
        words = tables.masks[int(draw["mask"]) - 1].cpu().numpy()
        allowed = np.unpackbits(words.view(np.uint8), count=vocab, bitorder="little")
        logits = logits.masked_fill(torch.from_numpy(allowed == 0), -torch.inf)
    return logits


def apply_filters(logits: Tensor, draw: np.void) -> Tensor:
    """A filter keeps every token that ties with the last one it needs."""
    inverse_temperature = float(draw["inverse_temperature"])
    if top_k := int(draw["top_k"]):
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    if top_p := float(draw["top_p"]):
        logits = keep_mass(logits, logits, inverse_temperature, top_p)
    if gap := float(draw["min_p_gap"]):
        logits = logits.masked_fill(logits < logits.max() - gap, -torch.inf)
    if typical_p := float(draw["typical_p"]):
        depths = (logits - logits.max()).double()
        centre = ((depths * inverse_temperature).softmax(0) * depths).nansum()
        logits = keep_mass(logits, -(depths - centre).abs(), inverse_temperature, typical_p)
    return logits


def keep_mass(logits: Tensor, merits: Tensor, inverse_temperature: float, mass: float) -> Tensor:
    """Keeps tokens in order of merit until they have this share of the probability."""
    live = logits > -torch.inf
    ranked, order = merits[live].sort(descending=True)
    shares = (logits[live][order].double() * inverse_temperature).softmax(0)
    needed = min(int((shares.cumsum(0) < mass).sum()), len(ranked) - 1)
    return logits.masked_fill(merits < ranked[needed], -torch.inf)


def choose(logits: Tensor, draw: np.void) -> int:
    """Of equal scores the lower id wins."""
    if inverse_temperature := float(draw["inverse_temperature"]):
        logits = logits * inverse_temperature + torch.from_numpy(gumbel(draw["noise"], len(logits)))
    return int(logits.argmax())


def likeliest(logits: Tensor, count: int) -> Tensor:
    """Of equal logits the lower id comes first. Tokens that have no chance are left out."""
    threshold = logits.topk(min(count, len(logits))).values[-1]
    tokens = ((logits >= threshold) & (logits > -torch.inf)).nonzero()[:, 0]
    return tokens[logits[tokens].sort(descending=True, stable=True).indices[:count]]
