"""Run in place of Python by the launcher, it has the real shards make Turing's choices on a newer card."""

import runpy
import sys


def prepare_shard():
    import torch

    from lorax_server.kernels.launch import Chip

    Chip.of = lambda _: Chip(capability=75, sms=72, shared_bytes=65_536)
    torch.cuda.is_bf16_supported = lambda including_emulation=True: including_emulation


if __name__ == "__main__":
    del sys.path[0]
    sys.argv = sys.argv[sys.argv.index("-c") + 2 :]
    if sys.argv[0] == "lorax_server.shard":
        prepare_shard()
    runpy.run_module(sys.argv[0], run_name="__main__")
