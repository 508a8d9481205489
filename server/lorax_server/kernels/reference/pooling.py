"""Embeddings and classifiers' outputs, from final hidden states."""

import numpy as np
import torch
from torch import Tensor

from lorax_server.kernels.reference.extras import rows_with_extras
from lorax_server.layout import extras
from lorax_server.layout.pages import Pool
from lorax_server.layout.pooling import MAX, WEIGHTED_SUM


def fold(hidden: Tensor, folds: Tensor, totals: Tensor, out: Tensor) -> None:
    """In numpy, whose `accumulate` goes row by row in float32."""
    for first_row, rows, position, slot, kind, resumes, at in folds.tolist():
        x = hidden[first_row : first_row + rows].float().cpu().numpy()
        if kind == WEIGHTED_SUM:
            x = x * np.arange(position + 1, position + rows + 1, dtype=np.float32)[:, None]
        if resumes:
            x = np.concatenate([totals[slot, None].cpu().numpy(), x])
        totals[slot] = torch.from_numpy(x.max(0) if kind == MAX else np.add.accumulate(x)[-1])
        if at >= 0:
            out[at : at + hidden.shape[1]] = totals[slot]


def label(hidden: Tensor, labelled: Tensor, pool: Pool, buffer: Tensor, out: Tensor) -> None:
    """Row by row, since a GEMM would round differently for each number of rows."""
    for listed, own in rows_with_extras(labelled[:, 0], pool, buffer):
        head = own.read(extras.HEAD + extras.ROWS, own.field(extras.HEAD + extras.ROW_COUNT), hidden.shape[1]).float()
        for row, at in labelled[listed].tolist():
            out[at : at + len(head)] = (head * hidden[row].float()).sum(1)
