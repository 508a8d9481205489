"""The delta rule for generated rows. One program holds a head's whole state, and does all from convolution to norm."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.extras import Extras
from lorax_server.kernels.interface import DeltaHeads
from lorax_server.kernels.launch import Launcher, await_previous, release_next, stay_for_previous
from lorax_server.kernels.norms import NormArgument, load_gain, norm_argument
from lorax_server.kernels.records import COUNTS, RUN
from lorax_server.kernels.recurrent.state import (
    Net,
    Window,
    convolved,
    find_matrix,
    find_tail,
    gated_norm,
    head_columns,
    load_decay,
    load_gates,
    store_tail,
    unit_length,
)
from lorax_server.layout.batch import Batch

MAX_PROGRAMS = 64  # for each head. They loop when a step has more requests


class StepTiling(NamedTuple):
    warps: int  # it orders the sums, so it must not follow the batch
    registers: int | None = None


@triton.jit(do_not_specialize=["first_head", "rate_site", "bias_site", "norm_site"])
def delta_step_kernel(
    net: Net,
    counts: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    norm: NormArgument,
    first_head: tl.tensor,
    rate_site: tl.tensor,
    bias_site: tl.tensor,
    norm_site: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    head, k, v = tl.program_id(0), tl.arange(0, net.PADDED_KEY), tl.arange(0, net.PADDED_VALUE)
    query_at, key_at, value_at, gate_at = head_columns(net, head)
    cell, in_matrix = k[:, None] * net.VALUE + v[None, :], (k < net.KEY)[:, None] & (v < net.VALUE)[None, :]
    for index in range(tl.program_id(1), tl.load(counts + COUNTS.runs), tl.num_programs(1)):
        run = runs + index * RUN.ints
        first_row, rows, pages = (
            tl.load(run + RUN.first_row),
            tl.load(run + RUN.rows),
            tables + tl.load(run + RUN.state),
        )
        matrix, tail = find_matrix(net, pages, first_head + head), find_tail(net, pages, first_head + head)
        rate, bias = load_decay(net, extras, first_row, head, rate_site, bias_site)
        gain = load_gain(norm, extras, first_row, norm_site, v, v < net.VALUE)
        live, certain_rows = rows > 0, tl.load(run + RUN.certain_rows)
        window = Window(first_row, tail, live)
        await_previous(PDL)
        state = tl.load(matrix + cell, in_matrix, 0.0)
        for row in range(first_row, first_row + rows):
            offset = row - first_row
            query = unit_length(convolved(net, window, offset, query_at, 0, k, net.KEY, live)) * net.KEY**-0.5
            key = unit_length(convolved(net, window, offset, key_at, net.KEY, k, net.KEY, live))
            value = convolved(net, window, offset, value_at, 2 * net.KEY, v, net.VALUE, live)
            z = tl.load(net.qkvz + row * net.QKVZ_STRIDE + gate_at + v, v < net.VALUE, 0.0)
            beta, g = load_gates(net, row, head, rate, bias, live)
            state *= tl.exp(g)
            delta = (value - tl.sum(state * key[:, None], 0)) * beta
            state = tl.fma(key[:, None], delta[None, :], state)
            result = gated_norm(tl.sum(state * query[:, None], 0), z, gain, norm, net.VALUE)
            tl.store(out + (row * net.HEADS + head) * net.VALUE + v, result, v < net.VALUE)
            if offset == certain_rows - 1:
                tl.store(matrix + cell, state, in_matrix)
        store_tail(net, window, head, certain_rows, tail)
    stay_for_previous(PDL)


def step(
    launch: Launcher, net: Net, heads: DeltaHeads, batch: Batch, extras: Extras, out: Tensor, tiling: StepTiling
) -> None:
    launch(
        delta_step_kernel,
        (heads.value_heads, min(len(batch.runs), MAX_PROGRAMS)),
        net=net,
        counts=batch.counts,
        runs=batch.runs,
        tables=batch.tables,
        out=out,
        extras=extras,
        norm=norm_argument(heads.norm),
        first_head=heads.first_head,
        rate_site=heads.log_rate.site,
        bias_site=heads.decay_bias.site,
        norm_site=heads.norm.site,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
    )
