"""Chooses which variants of the kernels to compile. A chip has about 900, and each takes half a second.

Most differ from another only in a width, or in having smaller tiles or fewer operands. These are chosen:

- for memory, each variant of a tiled kernel that no other covers. One covers another if it has the same settings,
  and at least its tiles and its operands;
- for faults in the compiler, enough others that each argument takes each of its values.

An argument that is not named here counts as a setting, so a new one is never overlooked.
"""

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from lorax_server.kernels.launch import Launcher

# Buffers grow with these.
TILES = {"BM", "BN", "BK", "STAGES", "STRIPS", "BANDS", "BUFFERS", "EARLY", "BLOCK", "PADDED"}
# These only count steps or place data. The compiler sees how they are aligned.
WIDTHS = {"K", "widths", "WIDTH", "STRIDE", "COLUMNS", "OUTPUTS", "DEPTH", "CHUNK", "SPLITS", "SLICES", "PADDED_SLICES"}
WIDTHS |= {"CELLS", "PAGE", "PAGE_TILES", "PAGE_LINES", "LINES", "TOKEN_LINES", "SITE", "TILES", "SPANS", "GROUP"}
WIDTHS |= {"QUERIES", "KV", "QUERY_STRIDE", "KEYS", "ALL"}
LARGEST_SETTING = 1024  # a larger number is a width, such as the vocabulary's


def leaves(path, value, constant):
    """What the compiler is told of an argument, for each field in it."""
    if hasattr(value, "_fields"):
        for field, part in value._asdict().items():
            yield from leaves((*path, field), part, False)
    elif isinstance(value, tuple):
        for number, part in enumerate(value):
            yield from leaves((number, *path), part, constant)
    elif isinstance(value, tl.constexpr):
        yield from leaves(path, value.value, True)
    elif isinstance(value, TensorDescriptor):
        yield path, value.base.dtype
    elif isinstance(value, torch.Tensor):
        yield path, value.dtype
    elif constant or value is None:
        yield path, value


class Variant:
    def __init__(self, kernel, grid, arguments, values):
        self.kernel, self.grid, self.arguments, self.values = kernel, grid, arguments, values

    def covers(self, other):
        return all(is_covered(path[-1], value, self.values.get(path)) for path, value in other.values.items())

    def settings(self):
        return {(path, setting(path[-1], value)) for path, value in self.values.items()}


def is_covered(name, value, by):
    if value is None or name in WIDTHS:
        return True
    if by is None:
        return False
    if isinstance(value, torch.dtype):
        return value.itemsize <= by.itemsize
    return value <= by if name in TILES else name == "ACTIVATION" or isinstance(value, float) or value == by


def setting(name, value):
    is_width = name in WIDTHS or (name not in TILES and isinstance(value, int) and value > LARGEST_SETTING)
    if is_width and value not in (None, 0, 1):
        return "aligned" if value % 16 == 0 else "odd"
    return bool(value) if isinstance(value, float) else value


class Recorder(Launcher):
    """Notes each variant that is launched, and compiles none."""

    compiling = True

    def __init__(self, chip):
        super().__init__(chip)
        self.variants = {}

    def __call__(self, kernel, grid, /, **arguments):
        at_run_time = {parameter.name for parameter in kernel.params if not parameter.is_constexpr}
        values = [leaf for name, it in arguments.items() for leaf in leaves((name,), it, name not in at_run_time)]
        self.variants.setdefault((kernel, *values), Variant(kernel, grid, arguments, dict(values)))


def largest(variants):
    kept = []
    # Of variants that cover each other, the first is kept: a short loop may fill fewer buffers.
    for variant in sorted(variants, key=lambda variant: -variant.arguments.get("K", 0)):
        if not any(other.covers(variant) for other in kept):
            kept = [other for other in kept if not variant.covers(other)] + [variant]
    return kept


def chosen(variants):
    kept = []
    for kernel in dict.fromkeys(variant.kernel for variant in variants):
        own = {variant: variant.settings() for variant in variants if variant.kernel is kernel}
        taken = largest(own) if {"BM", "BN"} & set(kernel.arg_names) else []
        while unseen := set().union(*own.values()).difference(*map(own.get, taken)):
            taken.append(max(own, key=lambda variant: len(own[variant] & unseen)))
        kept += taken
    return kept
