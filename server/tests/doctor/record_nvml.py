"""Prints what NVML answers about the first card to each of the doctor's questions, as in h100.json."""

import json

import pynvml

UUID = "GPU-11111111-2222-3333-4444-555555555555"  # in place of the card's own
PLAIN = [
    "Name",
    "Index",
    "MigMode",
    "RemappedRows",
    "RetiredPagesPendingStatus",
    "CurrentClocksEventReasons",
    "CurrentClocksThrottleReasons",
    "CurrPcieLinkWidth",
    "MaxPcieLinkWidth",
    "CurrPcieLinkGeneration",
    "MaxPcieLinkGeneration",
    "MemoryBusWidth",
]


def answer(function, *arguments):
    try:
        value = function(*arguments)
    except pynvml.NVMLError as error:
        return {"error": error.value}
    return [] if value is None else [value] if isinstance(value, int) else value


def field(handle, number):
    [value] = pynvml.nvmlDeviceGetFieldValues(handle, [number])
    return {"nvmlReturn": value.nvmlReturn, "valueType": value.valueType, "bits": value.value.ullVal}


def record():
    pynvml.nvmlInit()
    handle, events = pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlEventSetCreate()
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    clocks = (pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM)
    return {
        "DriverVersion": answer(pynvml.nvmlSystemGetDriverVersion),
        "CudaDriverVersion": answer(pynvml.nvmlSystemGetCudaDriverVersion),
        "UUID": UUID,
        **{name: answer(getattr(pynvml, f"nvmlDeviceGet{name}"), handle) for name in PLAIN},
        "TotalEccErrors": answer(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        "FieldValues": {number: field(handle, number) for number in (226, 227, 230)},
        "MaxClockInfo": {clock: answer(pynvml.nvmlDeviceGetMaxClockInfo, handle, clock) for clock in clocks},
        "ComputeRunningProcesses_v3": [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)],
        "HandleByUnknownUUID": answer(pynvml.nvmlDeviceGetHandleByUUID, "GPU-00000000-0000-0000-0000-000000000000"),
        "RegisterEvents": answer(pynvml.nvmlDeviceRegisterEvents, handle, pynvml.nvmlEventTypeXidCriticalError, events),
        "EventSetWait_v2": answer(lambda: pynvml.nvmlEventSetWait_v2(events, 1).eventData),
    }


if __name__ == "__main__":
    print(json.dumps(record(), indent=1))
