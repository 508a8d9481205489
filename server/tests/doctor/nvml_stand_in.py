"""Stands in for libnvidia-ml.so, so that the real pynvml runs on recorded answers.

A card maps a C function's name, less `nvmlDeviceGet`, to what it writes through its pointers, or to `{"error": code}`.
A question that was not recorded is a KeyError: add it to record_nvml.py. Faults are changes to a healthy card's
answers, made from nvml.h.
"""

# ruff: noqa: N802

import ctypes
import json
from pathlib import Path

import pynvml

UNSUPPORTED = {"error": pynvml.NVML_ERROR_NOT_SUPPORTED}
RECORDED = json.loads(Path(__file__).with_name("h100.json").read_text())  # while four processes were using the card
H100 = RECORDED | {"ComputeRunningProcesses_v3": []}


def with_fields(values):
    """The H100 with other values, or errors, in these fields. A value is 32 bits of a union, and the rest is junk."""
    fields = dict(H100["FieldValues"])
    for number, value in values.items():
        change = (
            {"nvmlReturn": value["error"], "bits": 1} if isinstance(value, dict) else {"bits": 0xDEAD << 32 | value}
        )
        fields[str(number)] = fields[str(number)] | change
    return H100 | {"FieldValues": fields}


# From its data sheet: idle, under a driver that has neither the recovery action nor the newer name for throttling.
T4 = with_fields(dict.fromkeys([226, 227, 230], UNSUPPORTED)) | {
    "UUID": "GPU-aaaaaaaa-bbbb-cccc-dddd-eeeeeeeeeeee",
    "Name": "Tesla T4",
    "MigMode": UNSUPPORTED,
    "RemappedRows": UNSUPPORTED,
    "RetiredPagesPendingStatus": [0],
    "CurrentClocksEventReasons": {"error": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND},
    "CurrentClocksThrottleReasons": [0x4],
    "CurrPcieLinkGeneration": [1],
    "MaxPcieLinkGeneration": [3],
    "MemoryBusWidth": [256],
    "MaxClockInfo": {"1": [1590], "2": [5001]},
}


class Library:
    """`cards` is asked at each call, so the answers can change. Handles are a card's index plus one."""

    def __init__(self, cards, start_error=0):
        self.cards, self.start_error = cards, start_error
        self.watched = None

    def __getattr__(self, name):
        if not name.startswith("nvmlDeviceGet"):
            raise AttributeError(name)
        return lambda handle, *arguments: self.answer(name.removeprefix("nvmlDeviceGet"), handle, arguments)

    def answer(self, name, handle, arguments):
        index = ctypes.cast(handle, ctypes.c_void_p).value - 1
        card = self.cards()[index] | {"Index": [index]}
        answer = card.get("*", card[name])
        if isinstance(answer, dict) and "error" in answer:
            return answer["error"]
        if name == "FieldValues":
            for field in arguments[1]._obj:
                value = answer[str(field.fieldId)]
                field.nvmlReturn, field.valueType = value["nvmlReturn"], value["valueType"]
                field.value.ullVal = value["bits"]
        elif name == "ComputeRunningProcesses_v3":
            arguments[0]._obj.value = len(answer)
            if answer and arguments[1] is None:
                return pynvml.NVML_ERROR_INSUFFICIENT_SIZE
            for place, pid in enumerate(answer):
                arguments[1][place].pid = pid
        elif name == "MaxClockInfo":
            [arguments[1]._obj.value] = answer[str(arguments[0].value)]
        elif name == "DeviceHandleFromMigDeviceHandle":
            return point(arguments[0], answer[0] + 1)
        elif isinstance(answer, str):
            arguments[0].value = answer.encode()
        else:
            for pointer, value in zip(arguments[-len(answer) :], answer, strict=True):
                pointer._obj.value = value
        return 0

    def nvmlInitWithFlags(self, flags):
        return self.start_error

    def nvmlSystemGetDriverVersion(self, text, size):
        text.value = RECORDED["DriverVersion"].encode()
        return 0

    def nvmlSystemGetCudaDriverVersion(self, version):
        [version._obj.value] = RECORDED["CudaDriverVersion"]
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count._obj.value = len(self.cards())
        return 0

    def nvmlDeviceGetHandleByIndex_v2(self, index, handle):
        return point(handle, index.value + 1)

    def nvmlDeviceGetHandleByUUID(self, uuid, handle):
        for index, card in enumerate(self.cards()):
            if card["UUID"] == uuid.value.decode():
                return card.get("handle error") or point(handle, index + 1)
        return RECORDED["HandleByUnknownUUID"]["error"]

    def nvmlEventSetCreate(self, events):
        return point(events, 1)

    def nvmlDeviceRegisterEvents(self, handle, kinds, events):
        self.watched = ctypes.cast(handle, ctypes.c_void_p).value - 1
        answer = self.cards()[self.watched]["RegisterEvents"]
        return answer["error"] if answer else 0

    def nvmlEventSetWait_v2(self, events, event, milliseconds):
        if not (xids := self.cards()[self.watched].get("xids")):
            return RECORDED["EventSetWait_v2"]["error"]
        event._obj.eventData = xids.pop(0)
        return 0


def point(reference, address):
    ctypes.c_void_p.from_buffer(reference._obj).value = address
    return 0
