"""Asks NVML about a GPU. Any question may go unanswered, on an old card, an old driver or in a virtual machine."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pynvml

# By number, since older releases of pynvml have no names for these fields.
RECOVERY_ACTION, RESET_STATUS, DRAIN_AND_RESET_STATUS = 230, 226, 227
FATAL_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")  # by nvmlValueType_t
PCIE_LANE_BYTES_PER_SECOND = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.969e9, 5: 3.938e9, 6: 7.56e9}


class Gpu:
    """A card, by its UUID as torch or NVML spells it, or else by NVML's index."""

    def __init__(self, identity: str | int) -> None:
        self.fatal: str | None = None  # an error that says that the card is lost or needs a reset
        self.is_slice = False
        self.handle = self._find(identity)
        index, name = self.ask("Index"), self.ask("Name")
        self.label = f"GPU {identity if index is None else index}" + (f" ({name})" if name else "")

    def _find(self, identity: str | int) -> Any:
        if isinstance(identity, int):
            return self._call(pynvml.nvmlDeviceGetHandleByIndex, identity)
        uuid = identity.removeprefix("GPU-").removeprefix("MIG-")
        if (handle := self._call(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")) is not None:
            mig = self._call(pynvml.nvmlDeviceGetMigMode, handle)
            self.is_slice = bool(mig and mig[0])
            return handle
        if (instance := self._call(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")) is None:
            return None
        self.is_slice = True
        return self._call(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except pynvml.NVMLError as error:
            self._note(error.value)
        except pynvml.NVMLLibraryMismatchError:  # what pynvml makes of some functions that the driver lacks
            pass
        return None

    def _note(self, code: int) -> None:
        if code in FATAL_ERRORS:
            self.fatal = str(pynvml.NVMLError(code))

    def ask(self, what: str, *arguments: int | list[int]) -> Any:
        """The answer of `nvmlDeviceGet<what>`, or None."""
        function = getattr(pynvml, f"nvmlDeviceGet{what}", None)
        return None if function is None or self.handle is None else self._call(function, self.handle, *arguments)

    def field(self, number: int) -> int | None:
        if (values := self.ask("FieldValues", [number])) is None:
            return None
        field = values[0]
        self._note(field.nvmlReturn)  # the call succeeds even where the field fails
        if field.nvmlReturn != pynvml.NVML_SUCCESS or field.valueType >= len(VALUE_MEMBERS):
            return None
        return int(getattr(field.value, VALUE_MEMBERS[field.valueType]))

    def peak_memory_bytes_per_second(self) -> float | None:
        bits, megahertz = self.ask("MemoryBusWidth"), self.ask("MaxClockInfo", pynvml.NVML_CLOCK_MEM)
        return bits / 8 * megahertz * 2e6 if bits and megahertz and not self.is_slice else None

    def peak_link_bytes_per_second(self) -> float | None:
        lane, lanes = PCIE_LANE_BYTES_PER_SECOND.get(self.ask("MaxPcieLinkGeneration")), self.ask("MaxPcieLinkWidth")
        return lane * lanes if lane and lanes else None


def visible_gpus() -> list[str | int]:
    """For when torch cannot say. CUDA may number the cards otherwise than NVML, so only UUIDs narrow the list."""
    named = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if all(len(name) == len("GPU-") + 36 for name in named):
        return [*named]
    with suppress(pynvml.NVMLError):
        return [*range(pynvml.nvmlDeviceGetCount())]
    return []


class Xids:
    """The driver's error reports for one card. NVML keeps no history, so only those from now on."""

    def __init__(self, gpu: Gpu) -> None:
        self._seen: set[int] = set()
        self._events = None
        if gpu.handle is not None:
            with suppress(pynvml.NVMLError):
                events = pynvml.nvmlEventSetCreate()
                pynvml.nvmlDeviceRegisterEvents(gpu.handle, pynvml.nvmlEventTypeXidCriticalError, events)
                self._events = events

    def so_far(self) -> set[int] | None:
        if self._events is None:
            return None
        with suppress(pynvml.NVMLError):  # a timeout, once all have been read
            for _ in range(1000):
                self._seen.add(int(pynvml.nvmlEventSetWait_v2(self._events, 1).eventData))
        return self._seen
