"""Gives each shard of a tensor-parallel model its GPU, and has the shards find each other."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from lorax_server.errors import UserError
from lorax_server.pb import shard_pb2 as pb

# The launcher notices a shard that has died or hung, and stops them all. One that is only slow to load is waited for.
PATIENCE = timedelta(hours=6)


def take_gpu(place: pb.Placement) -> None:
    """Puts this shard's GPU first, so that it is the current one on every thread. NCCL must still see the others.

    It has an effect only before CUDA has been started.
    """
    if place.count <= 1 or not (found := torch.cuda.device_count()):
        return
    if found < place.count and not place.gloo:
        raise UserError(f"{place.count} shards need as many GPUs, and torch sees {found}; lower `--num-shard`")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus, own = listed.split(",")[:found] if listed else [str(gpu) for gpu in range(found)], place.index % found
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[own:] + gpus[:own])


def meet(place: pb.Placement, device: torch.device) -> None:
    """Through a file, and then over the loopback interface, so that no port is open to other hosts."""
    if place.count <= 1:
        return
    for prefix in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{prefix}_SOCKET_IFNAME", "lo")
    torch.set_num_threads(max(torch.get_num_threads() // place.count, 1))
    backend = "gloo" if place.gloo or device.type == "cpu" else "nccl"
    store = dist.FileStore(place.meeting_file, place.count)
    store.set_timeout(PATIENCE)
    dist.init_process_group(backend, store=store, rank=place.index, world_size=place.count, timeout=PATIENCE)
