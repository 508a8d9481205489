"""Norms: the residual sum with its norm, and the device functions that attention shares."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.arguments import constants, next_power_of_2
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.operands import Norm
from lorax_server.kernels.paged import FIRST, SECOND, Extras, load_vector, record_of


class NormArgument(NamedTuple):
    weight: Tensor
    bias: Tensor  # the weight again, if not CENTRED
    CENTRED: tl.constexpr
    EPS: tl.constexpr
    OFFSET: tl.constexpr


def norm_arguments(norm: Norm | None) -> tuple[NormArgument | None, int]:
    """And its site, which kernels must not be specialised on, since it differs from layer to layer."""
    if norm is None:
        return None, 0
    settings = constants(norm.bias is not None, norm.eps, norm.offset)
    return NormArgument(norm.weight, norm.weight if norm.bias is None else norm.bias, *settings), norm.site


@triton.jit
def load_own(
    base: tl.tensor,
    extras: Extras,
    row: tl.tensor,
    site: tl.tensor,
    WHICH: tl.constexpr,
    feature: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    """The base's vector, or that of the row's adapter."""
    values = tl.load(base + feature, live, 0.0).to(tl.float32)
    if extras is not None:
        has, own = load_vector(extras, record_of(extras, row), site, WHICH, feature, live)
        values = tl.where(has, own, values)
    return values


@triton.jit
def load_gain(
    norm: NormArgument, extras: Extras, row: tl.tensor, site: tl.tensor, feature: tl.tensor, live: tl.tensor
) -> tl.tensor:
    gain = load_own(norm.weight, extras, row, site, FIRST, feature, live)
    return gain if norm.OFFSET == 0 else gain + norm.OFFSET


@triton.jit
def standardised(x: tl.tensor, norm: NormArgument, live: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    if norm.CENTRED:
        wide = tl.where(live, wide - tl.sum(wide) / WIDTH, 0.0)
    return wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + norm.EPS)


@triton.jit(do_not_specialize=["update_site", "site"])
def add_norm_kernel(
    update: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    update_norm: NormArgument,
    update_site: tl.tensor,
    norm: NormArgument,
    site: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    HOPPER: tl.constexpr,
) -> None:
    release_next(HOPPER)
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    live, at = column < WIDTH, row * WIDTH + column
    gain = load_gain(norm, extras, row, site, column, live)
    if update_norm is not None:
        tl.static_assert(not update_norm.CENTRED)
        update_gain = load_gain(update_norm, extras, row, update_site, column, live)
    await_previous(HOPPER)
    x = tl.load(residual + at, mask=live, other=0.0)
    if update is not None:
        change = tl.load(update + at, mask=live, other=0.0)
        if update_norm is not None:
            change = (standardised(change, update_norm, live, WIDTH) * update_gain).to(x.dtype)
        x = (x.to(tl.float32) + change.to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, mask=live)
    y = standardised(x, norm, live, WIDTH) * gain
    if norm.CENTRED:
        y += load_own(norm.bias, extras, row, site, SECOND, column, live)
    tl.store(out + at, y, mask=live)


def add_norm(
    launch: Launcher,
    update: Tensor | None,
    update_norm: Norm | None,
    residual: Tensor,
    norm: Norm,
    out: Tensor,
    extras: Extras | None,
) -> None:
    rows, width = residual.shape
    block = next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)  # orders the sum, so it follows the width alone
    norms = (*norm_arguments(update_norm), *norm_arguments(norm))
    launch(add_norm_kernel, (rows,), update, residual, out, extras, *norms, width, block, num_warps=warps)
