"""Norms: the residual sum with its norm, and the device functions that the mixers share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants, next_power_of_2
from lorax_server.kernels.extras import FIRST, SECOND, Extras, load_vector, record_of
from lorax_server.kernels.interface import Norm, Update
from lorax_server.kernels.launch import Launcher, await_previous, release_next


class NormArgument(NamedTuple):
    weight: Tensor
    bias: Tensor  # the weight again, if not CENTRED
    CENTRED: tl.constexpr
    EPS: tl.constexpr
    OFFSET: tl.constexpr


def norm_argument(norm: Norm | None) -> NormArgument | None:
    if norm is None:
        return None
    settings = constants(norm.bias is not None, norm.eps, norm.offset)
    return NormArgument(norm.weight, norm.weight if norm.bias is None else norm.bias, *settings)


def site_of(norm: Norm | None) -> int:
    """An argument of its own, since Triton would compile a kernel for each number in a tuple that is 1 or 16n."""
    return norm.site if norm else 0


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
    output_scale: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row, column = tl.program_id(0), tl.arange(0, BLOCK)
    live, at = column < WIDTH, row * WIDTH + column
    if norm is not None:
        gain = load_gain(norm, extras, row, site, column, live)
    if output_scale is not None:
        factor = tl.load(output_scale).to(tl.float32)
    if update_norm is not None:
        tl.static_assert(not update_norm.CENTRED)
        update_gain = load_gain(update_norm, extras, row, update_site, column, live)
    await_previous(PDL)
    x = tl.load(residual + at, mask=live, other=0.0)
    if update is not None:
        change = tl.load(update + at, mask=live, other=0.0)
        if update_norm is not None:
            change = (standardised(change, update_norm, live, WIDTH) * update_gain).to(x.dtype)
        total = x.to(tl.float32) + change.to(tl.float32) * SCALE
        x = (total if output_scale is None else total * factor).to(x.dtype)
        tl.store(residual + at, x, mask=live)
    if norm is None:
        tl.store(out + at, x, mask=live)
    else:
        y = standardised(x, norm, live, WIDTH) * gain
        if norm.CENTRED:
            y += load_own(norm.bias, extras, row, site, SECOND, column, live)
        tl.store(out + at, y, mask=live)


def add_norm(
    launch: Launcher, update: Update | None, residual: Tensor, norm: Norm | None, out: Tensor, extras: Extras | None
) -> None:
    rows, width = residual.shape
    block = next_power_of_2(width)
    change, update_norm, scale, output_scale = update or (None, None, 1.0, None)
    launch(
        add_norm_kernel,
        (rows,),
        update=change,
        residual=residual,
        out=out,
        extras=extras,
        update_norm=norm_argument(update_norm),
        update_site=site_of(update_norm),
        norm=norm_argument(norm),
        site=site_of(norm),
        output_scale=output_scale,
        SCALE=scale,
        WIDTH=width,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),  # it orders the sum, so it follows the width alone
    )
