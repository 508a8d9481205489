"""The gated delta rule over state in the pool: the recurrence for generated rows, and its chunked form for prompts."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.kernels.interface import UNIT_EPS, DeltaHeads
from lorax_server.kernels.reference.extras import normed, own_values
from lorax_server.layout.batch import Batch
from lorax_server.layout.pages import SCAN_ROWS, Pool

# Takes a state [heads, key, value], queries, keys and values [heads, rows, size], and beta and g [heads, rows].
# Returns the rows' results and the new state.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def recurrence(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    results = []
    for row in range(q.shape[1]):
        state, key = state * g[:, row, None, None].exp(), k[:, row, None]
        state = state.baddbmm_(key.mT, (v[:, row, None] - key @ state) * beta[:, row, None, None])
        results.append(q[:, row, None] @ state)
    return torch.cat(results, 1), state


def chunked(state: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The same for one tile of rows, by the formulas of `kernels/recurrent/scan.py`."""
    total = g.cumsum(1)[..., None]
    decay, last = (total - total.mT).tril().exp().tril(), total[:, -1:]
    overlaps, missing = beta[..., None] * decay * (k @ k.mT), beta[..., None] * (v - total.exp() * (k @ state))
    updates = torch.linalg.solve_triangular(overlaps, missing, upper=False, unitriangular=True)
    results = total.exp() * (q @ state) + (decay * (q @ k.mT)) @ updates
    return results, last.exp() * state + k.mT @ ((last - total).exp() * updates)


class StateView:
    """One layer's matrices and tails, in any request's pages."""

    def __init__(self, heads: DeltaHeads, pool: Pool, tables: Tensor) -> None:
        pages, self.tables = pool.layout.state_pages(pool.pages.dtype), tables
        units = heads.first_head + torch.arange(heads.value_heads, device=tables.device)
        tail = len(heads.convolution) - 1, 2 * heads.key_size + heads.value_size
        self.arrays: list[tuple[Tensor, Tensor, Tensor]] = []
        for memory, count, shape, first_page in (
            (pool.pages.view(torch.float32), pages.matrices_per_page, (heads.key_size, heads.value_size), 0),
            (pool.pages, pages.tails_per_page, tail, pages.first_tail_page),
        ):
            array = memory[:, : count * shape[0] * shape[1]].unflatten(1, (count, *shape))
            self.arrays.append((array, first_page + units // count, units % count))

    def read(self, page_list: int) -> list[Tensor]:
        return [array[self.tables[page_list + page], place] for array, page, place in self.arrays]

    def write(self, page_list: int, state: list[Tensor]) -> None:
        for (array, page, place), values in zip(self.arrays, state, strict=True):
            array[self.tables[page_list + page], place] = values


def delta_rule(qkvz: Tensor, ba: Tensor, heads: DeltaHeads, pool: Pool, batch: Batch) -> Tensor:
    count, keys, values = heads.value_heads, heads.key_heads * heads.key_size, heads.value_heads * heads.value_size
    inputs, weights = (by_value_head(it[:, : 2 * keys + values], heads) for it in (qkvz, heads.convolution))
    log_rate, bias = (own_values(*it, len(ba), pool, batch) for it in (heads.log_rate, heads.decay_bias))
    betas, gs = ba[:, :count].float().sigmoid().T, (-log_rate.exp() * F.softplus(ba[:, count:].float() + bias)).T
    view, out = StateView(heads, pool, batch.tables), qkvz.new_zeros(len(qkvz), count, heads.value_size)

    def advance(rule: Rule, state: list[Tensor], first: int, end: int) -> list[Tensor]:
        matrix, tail = state
        window = torch.cat([tail, inputs[:, first:end]], 1)
        convolved = F.silu((window.float().unfold(1, len(heads.convolution), 1) * weights.float().mT[:, None]).sum(-1))
        q, k, v = convolved.split([heads.key_size, heads.key_size, heads.value_size], -1)
        q, k = (it * (it.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt() for it in (q, k))
        results, matrix = rule(matrix, q * heads.key_size**-0.5, k, v, betas[:, first:end], gs[:, first:end])
        out[first:end] = results.transpose(0, 1)
        return [matrix, window[:, end - first :]]

    scan_tile = partial(advance, chunked)
    for scan in batch.host["scans"]:
        first, rows = int(scan["first_row"]), int(scan["rows"])
        state = [it if scan["position"] else torch.zeros_like(it) for it in view.read(scan["source"])]
        for offset in range(0, rows, SCAN_ROWS):
            state = scan_tile(state, first + offset, first + min(offset + SCAN_ROWS, rows))
            if offset + SCAN_ROWS == scan["snapshot_rows"]:
                view.write(scan["snapshot"], state)
        view.write(scan["state"], state)
    for first, rows, certain_rows, page_list in batch.host["runs"].tolist():
        state = view.read(page_list)
        if certain_rows:
            view.write(page_list, state := advance(recurrence, state, first, first + certain_rows))
        if certain_rows < rows:
            advance(recurrence, state, first + certain_rows, first + rows)
    gate = F.silu(qkvz[:, 2 * keys + values :][:, :values].float())
    return (normed(out.float(), heads.norm, pool, batch).flatten(1) * gate).to(qkvz.dtype)


def by_value_head(x: Tensor, heads: DeltaHeads) -> Tensor:
    """From rows of all the channels to `[value heads, rows, query + key + value]`."""
    keys = heads.key_heads * heads.key_size
    q, k, v = x[:, :keys], x[:, keys : 2 * keys], x[:, 2 * keys :]
    sharing = heads.value_heads // heads.key_heads
    shared = [it.unflatten(1, (heads.key_heads, -1)).repeat_interleave(sharing, 1) for it in (q, k)]
    return torch.cat([*shared, v.unflatten(1, (heads.value_heads, -1))], 2).transpose(0, 1)
