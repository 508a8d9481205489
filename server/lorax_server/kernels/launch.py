"""Launches Triton kernels, or only compiles them, with programmatic dependent launch (PDL) where the GPU has it.

With PDL, from Hopper on, a kernel starts as soon as the one before calls `release_next`, and must itself call
`await_previous` before it reads what an earlier kernel wrote or writes anything. Every kernel waits at some point,
so a finished kernel implies that all earlier ones have finished.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

PREFERRED_CARVEOUT = 9  # the driver's attribute for the percentage of an SM's cache that is shared memory


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for sm_90
    sms: int
    shared_bytes: int  # that one program may use

    @classmethod
    def of(cls, device: torch.device) -> "Chip":
        found: Any = torch.cuda.get_device_properties(device)
        return cls(found.major * 10 + found.minor, found.multi_processor_count, found.shared_memory_per_block_optin)

    @property
    def hopper(self) -> bool:
        """Whether it has PDL and TMA."""
        return self.capability >= 90

    @property
    def fp8(self) -> bool:
        """Whether its tensor cores take FP8."""
        return self.capability >= 89

    @property
    def tensor_cores(self) -> bool:
        """Whether Triton's dots use them. On Turing they are plain multiplies and adds."""
        return self.capability >= 80


class Launcher:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._pending: dict[int, Any] | None = None
        self._carved: set[Any] = set()

    @property
    def compiling(self) -> bool:
        return self._pending is not None

    def __call__(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        """The kernel's arguments and Triton's options are all given by name."""
        # Left alone, the compiler fuses multiplies and adds differently in each variant, and the bits differ.
        arguments |= {"PDL": self.chip.hopper, "launch_pdl": self.chip.hopper, "enable_fp_fusion": False}
        compiled = kernel.run(grid=grid, warmup=self.compiling, **arguments)
        if self._pending is not None:
            self._pending[id(compiled)] = compiled
        elif self.chip.hopper and compiled not in self._carved:
            carve(compiled)
            self._carved.add(compiled)

    def compile(self, work: Callable[[], None], progress: Callable[[int, int], None]) -> list[Any]:
        """Compiles, on every core, the kernels that `work` would launch. None of them runs."""
        pending = self._pending = {}
        try:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool, triton.AsyncCompileMode(pool):
                work()
                compiled = []
                for kernel in pending.values():
                    compiled.append(kernel.result() if isinstance(kernel, triton.FutureKernel) else kernel)
                    progress(len(compiled), len(pending))
        finally:
            self._pending = None
        return compiled


def build_stubs(compiled: list[Any]) -> None:
    """Fills Triton's cache with the C stub of each kernel in parallel, which first launches would do in turn.

    The stubs themselves are thrown away. They all import under one name, so a thread may be handed another's.
    """
    stub = triton.runtime.driver.active.launcher_cls
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda kernel: stub(kernel.src, kernel.metadata), set(compiled)))


def carve(kernel: Any) -> None:
    """Has a loaded kernel ask for all of an SM's shared memory, as Triton's larger ones do already.

    Kernels that divide an SM's cache differently do not overlap on it.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    if error := driver.cuFuncSetAttribute(ctypes.c_void_p(kernel.function), PREFERRED_CARVEOUT, 100):
        raise RuntimeError(f"the driver gave error {error} when asked for {kernel.name}'s shared memory")


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def stay_for_previous(PDL: tl.constexpr) -> None:
    """For a kernel whose idle programs exit without waiting: one program waits, so the kernel cannot end first."""
    if tl.program_id(0) + tl.program_id(1) == 0:
        await_previous(PDL)


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()
