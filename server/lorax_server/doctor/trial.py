"""Tries torch on every visible GPU, and prints the result. It is a program so that the doctor can outlive a hang."""

import json

import torch

from lorax_server.doctor.host import NO_GPU, compiler, start_nvml
from lorax_server.doctor.nvml import Gpu
from lorax_server.doctor.timing import cannot_use_gpu, describe_torch, time_card, uuid_of


def main() -> None:
    findings, uuids = [describe_torch()], []
    if start_nvml() != NO_GPU or torch.cuda.is_available():
        try:
            torch.cuda.init()
            uuids = [uuid_of(index) for index in range(torch.cuda.device_count())]
        except (AssertionError, RuntimeError) as error:
            findings = [cannot_use_gpu(error)]
        findings.append(compiler())
    for index, uuid in enumerate(uuids):
        findings += time_card(index, Gpu(uuid))
    print(json.dumps({"uuids": uuids, "findings": findings}))


if __name__ == "__main__":
    main()
