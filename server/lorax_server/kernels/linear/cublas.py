"""cuBLASLt's GEMM, which serves large steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lorax_server.layout.fp8_weight import Fp8Rows, Fp8Weight


def prefer_cublaslt() -> None:
    if "Cublaslt" not in str(torch.backends.cuda.preferred_blas_library()):
        torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)  # no split-K
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)


def cublas_gemm(
    x: Tensor | Fp8Rows, weight: Tensor | Fp8Weight, bias: Tensor | None, dtype: torch.dtype, block: int | None = None
) -> Tensor:
    """With `block`, every call has that many rows."""
    if isinstance(x, Fp8Rows):
        assert isinstance(weight, Fp8Weight)
        operands = x.codes, weight.codes.T, x.scales.T, weight.scales, bias
        return torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=not weight.blocked)
    assert isinstance(weight, Tensor)
    if block is None:
        return F.linear(x, weight, bias)
    padded = F.pad(x, (0, 0, 0, -len(x) % block)) if len(x) % block else x
    out = x.new_empty(len(padded), len(weight))
    for rows, into in zip(padded.split(block), out.split(block), strict=True):
        torch.mm(rows, weight.T, out=into) if bias is None else torch.addmm(bias, rows, weight.T, out=into)
    return out[: len(x)]


def cublas_gives(wanted: Tensor, x: Tensor | Fp8Rows, weight: Tensor | Fp8Weight, bias: Tensor | None) -> bool:
    """The shapes, types and scales for which it has an FP8 kernel differ by GPU, and only trying one tells."""
    try:
        return torch.equal(cublas_gemm(x, weight, bias, wanted.dtype), wanted)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        if isinstance(x, Fp8Rows):
            return False
        raise
