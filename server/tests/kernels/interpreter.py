"""Changes to Triton's interpreter: it sums and rounds as a GPU does, and it does not repeat its own work."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


def values_of(handle):
    """The interpreter holds FP8 as bytes."""
    is_fp8 = handle.dtype.scalar == tl.float8e4nv
    return torch.tensor(handle.data).view(torch.float8_e4m3fn).float().numpy() if is_fp8 else handle.data


def convert_fp8(source, to, _rounding):
    """The interpreter's own conversion loses a carry into the exponent, and does not saturate."""
    if to.scalar == tl.float8e4nv:
        rounded = torch.tensor(source.data).clamp(-448, 448).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(rounded.view(torch.uint8).numpy(), to.scalar)
    return interpreter.TensorHandle(values_of(source).astype(interpreter._get_np_dtype(to.scalar)), to.scalar)


def dot_in_steps(a, b, start, *_):
    """Sums as tensor cores do, 16 deep at a time. NumPy's order would vary with the tile and the processor."""
    left, right, total = values_of(a).astype(np.float64), values_of(b).astype(np.float64), start.data
    for k in range(0, left.shape[-1], 16):
        total = (total + left[..., k : k + 16] @ right[..., k : k + 16, :]).astype(total.dtype)
    return interpreter.TensorHandle(total, start.dtype.scalar)


def patch_the_language_once():
    """The interpreter would search and patch `triton.language` at every call of a device function."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter._patch_lang = lambda _: interpreter._LangPatchScope()


def remember_types():
    """Each operation would build and check the types and shapes of its operands afresh."""
    build_block, build_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    blocks, tensors = {}, {}

    def block(self, element_ty, shape):
        key = (element_ty.name, *[getattr(size, "value", size) for size in shape])
        if key not in blocks:
            build_block(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        self.__dict__ = blocks[key].copy()

    def tensor(self, handle, type):
        if type.name not in tensors:
            build_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = tensors[type.name] | {"handle": handle}

    by_name = {}

    def remembered_numpy_type(type):
        if type.name not in by_name:
            by_name[type.name] = numpy_type(type)
        return by_name[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block, tensor, remembered_numpy_type


def prepare():
    builder = interpreter.interpreter_builder
    builder.create_dot, builder.create_fp_to_fp = dot_in_steps, convert_fp8
    # It would spend a fifth of its time on overflow checks, whose results it reads only in debug mode.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    patch_the_language_once()
    remember_types()
