"""Picks the device, and checks that it can run kernels before any time is spent on a model."""

import torch

from lorax_server.doctor.card import reset
from lorax_server.doctor.findings import Finding, to_json
from lorax_server.doctor.host import NO_GPU, compiler, start_nvml
from lorax_server.doctor.nvml import Gpu, visible_gpus
from lorax_server.doctor.timing import cannot_use_gpu, describe_torch, time_card, uuid_of
from lorax_server.errors import UserError
from lorax_server.pb import shard_pb2 as pb
from lorax_server.shard.setup import is_before_ampere
from lorax_server.sizes import host_memory_bytes

OR_USE_CPU = "or pass `--device cpu` to serve without the GPU"
OLDEST_CAPABILITY = (7, 5)


def probe(wanted: str) -> pb.Device:
    driver = NO_GPU if wanted == "cpu" else start_nvml()
    if wanted == "cpu" or (wanted == "auto" and driver == NO_GPU and not torch.cuda.is_available()):
        findings = to_json([describe_torch()])
        return pb.Device(kind="cpu", name="CPU", memory_bytes=host_memory_bytes(), findings_json=findings)
    try:
        torch.ones(1, device="cuda").sum().item()
    except (AssertionError, RuntimeError) as error:
        fault = cannot_use_gpu(error)
        if cause := known_cause(driver):
            fault = fault._replace(detail=f"{fault.detail}: {cause.detail}", remedy=cause.remedy)
        raise UserError(f"{fault.detail}; {fault.remedy}, {OR_USE_CPU}") from error
    found = torch.cuda.get_device_properties(0)
    if (found.major, found.minor) < OLDEST_CAPABILITY:
        raise UserError(
            f"the {found.name} has compute capability {found.major}.{found.minor}, and the kernels need 7.5; "
            f"use a newer GPU, {OR_USE_CPU}"
        )
    if (fault := compiler()).status == "fail":
        raise UserError(f"{fault.detail}; {fault.remedy}")
    gpu = Gpu(uuid_of(0))  # without NVML, the card is still timed, with no peaks to compare
    return pb.Device(
        kind="cuda",
        name=found.name,
        memory_bytes=found.total_memory,
        before_ampere=is_before_ampere(),
        gpu_uuids=[uuid_of(0)],
        peak_bytes_per_second=gpu.peak_memory_bytes_per_second() or 0,
        findings_json=to_json([describe_torch(), *time_card(0, gpu)]),
    )


def known_cause(driver: Finding) -> Finding | None:
    """What NVML says is wrong. A server that cannot start has no `/diagnostics` to say it in."""
    gpus = map(Gpu, visible_gpus()) if driver.status == "ok" else []
    findings = [driver, *(reset(gpu, set()).about(gpu.label) for gpu in gpus)]
    return next((finding for finding in findings if finding.status == "fail"), None)
