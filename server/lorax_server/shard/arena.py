"""The host tier's memory, which holds staged adapters."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from lorax_server.errors import UserError
from lorax_server.sizes import size_text

OS_PAGE = 4096


def host_arena(pages: int, page_bytes: int, pinned: bool) -> Tensor:
    """`[pages, page_bytes]` of bytes. Pinned by hand, since torch would round the size up to a power of two."""
    size = pages * page_bytes
    memory = np.empty(size + OS_PAGE, np.uint8)  # numpy asks for huge pages, which pin much faster
    memory = memory[-memory.ctypes.data % OS_PAGE :][:size]
    if pinned and size:
        with ThreadPoolExecutor(8) as threads:  # the driver would fault the pages in one at a time
            list(threads.map(lambda piece: piece.fill(0), np.array_split(memory[::OS_PAGE], 8)))
        if int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, size, 0)):
            raise UserError(f"the driver cannot pin {size_text(size)} for the host cache; lower `--host-cache-size`")
    return torch.from_numpy(memory).view(pages, page_bytes)
