"""Ends a linear in a pass of its own, where the GEMM's kernels do not: adapters' vectors, or an ungated activation.

A row whose adapter has no vectors gets the bits that those kernels would have given it.
"""

import triton
import triton.language as tl
from torch import Tensor

from lorax_server.kernels.constants import constants
from lorax_server.kernels.extras import Extras, adjusted, record_of
from lorax_server.kernels.interface import Linear
from lorax_server.kernels.launch import Launcher, await_previous, release_next
from lorax_server.kernels.linear.slices import activated, column_tiles, gate, place_columns

COLUMNS = tl.constexpr(1024)


@triton.jit(do_not_specialize=["module"])
def epilogue_kernel(
    base: tl.tensor,
    extras: Extras,
    factor: tl.tensor,
    out: tl.tensor,
    module: tl.tensor,
    widths: tl.tuple,
    STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    slice_, offset, width, first_column = place_columns(tl.program_id(0), widths, COLUMNS)
    column = first_column + tl.arange(0, COLUMNS)
    live, source = column < width, base + row * STRIDE + offset + column
    await_previous(PDL)
    release_next(PDL)
    y = tl.load(source, live)
    if extras is not None:
        y = adjusted(extras, record_of(extras, row), module + slice_, y, column, live)
    if GATED:
        second = adjusted(extras, record_of(extras, row), module + 1, tl.load(source + widths[0], live), column, live)
        tl.store(out + row * widths[0] + column, gate(y, second, ACTIVATION), live)
    elif factor is not None:
        tl.store(source, gate(y, tl.load(factor + row * FACTOR_STRIDE + column, live), ACTIVATION), live)
    elif ACTIVATION is not None:
        tl.store(source, activated(y.to(tl.float32), ACTIVATION), live)
    else:
        tl.store(source, y, live)


def epilogue(launch: Launcher, base: Tensor, linear: Linear, extras: Extras | None, factor: Tensor | None) -> Tensor:
    """In place, unless the linear is gated."""
    out = base.new_empty(len(base), linear.widths[0]) if linear.gated else base
    launch(
        epilogue_kernel,
        (column_tiles(linear.output_widths, COLUMNS.value), len(base)),
        base=base,
        extras=extras,
        factor=factor,
        out=out,
        module=linear.module,
        widths=constants(*linear.output_widths),
        STRIDE=base.stride(0),
        FACTOR_STRIDE=0 if factor is None else factor.stride(0),
        GATED=linear.gated,
        ACTIVATION=linear.activation,
    )
    return out
