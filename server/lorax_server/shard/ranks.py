"""Gives each shard of a tensor-parallel model its GPU, and has the shards find each other."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from lorax_server.errors import UserError
from lorax_server.pb import shard_pb2 as pb

# The launcher notices a shard that has died or hung, and stops them all. One that is only slow to load is waited for.
PATIENCE = timedelta(hours=6)


def take_gpu(rank: pb.Rank) -> None:
    """Puts this shard's GPU first, so that it is the current one on every thread. NCCL must still see the others.

    It has an effect only before CUDA has been started.
    """
    if rank.count <= 1 or not (found := torch.cuda.device_count()):
        return
    if found < rank.count and not rank.gloo:
        raise UserError(f"{rank.count} shards need as many GPUs, and torch sees {found}; lower `--num-shard`")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus, own = listed.split(",")[:found] if listed else [str(gpu) for gpu in range(found)], rank.index % found
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[own:] + gpus[:own])


def meet(rank: pb.Rank, device: torch.device) -> None:
    """Through a file, and then over the loopback interface, so that no port is open to other hosts."""
    if rank.count <= 1:
        return
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // rank.count, 1))
    backend = "gloo" if rank.gloo or device.type == "cpu" else "nccl"
    store = dist.FileStore(rank.meeting_file, rank.count)
    store.set_timeout(PATIENCE)
    dist.init_process_group(backend, store=store, rank=rank.index, world_size=rank.count, timeout=PATIENCE)
