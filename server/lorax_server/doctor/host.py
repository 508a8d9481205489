"""The checks of what surrounds the GPU: driver, compiler, shared memory and disk."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

import pynvml

from lorax_server.doctor.findings import Finding
from lorax_server.doctor.nvml import FATAL_ERRORS
from lorax_server.sizes import size_text

SHARED_MEMORY = Path("/dev/shm")
ENOUGH_SHARED_MEMORY = 256 << 20
ENOUGH_DISK, LEAST_DISK = 2 << 30, 64 << 20
NO_GPU = Finding(
    "driver",
    "warn",
    "no NVIDIA GPU is in use, so the model runs on the CPU",
    "if there should be one, install the driver, start the container with `--gpus all` and check CUDA_VISIBLE_DEVICES",
)


def start_nvml() -> Finding:
    """NVML can be asked about cards only if this is `ok`."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return NO_GPU
    try:
        pynvml.nvmlInit()
        if not pynvml.nvmlDeviceGetCount():
            return NO_GPU
        version, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError as error:
        if error.value in FATAL_ERRORS:
            return Finding("reset", "fail", f'reset required: NVML answers "{error}"', "reboot or replace the node")
        # No library, or a library left on a machine with no card. Anything else is a driver in trouble.
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        if absent and not Path("/dev/nvidiactl").exists():
            return NO_GPU
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            remedy = "add `utility` to NVIDIA_DRIVER_CAPABILITIES, or libnvidia-ml.so.1's folder to LD_LIBRARY_PATH"
            return Finding("driver", "unknown", "there is a GPU, but no NVML library to ask about it", remedy)
        remedy = "see what `nvidia-smi` says. After an update of the driver, reboot the node"
        return Finding("driver", "fail", f"NVML cannot start: {error}", remedy)
    return Finding("driver", "ok", f"driver {version}, for CUDA up to {cuda // 1000}.{cuda % 1000 // 10}")


def compiler() -> Finding:
    """Triton builds a small Python extension for each kernel."""
    program = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if program is None or shutil.which(program) is None:
        missing = f"{program} is not" if program else "neither gcc nor clang is"
        remedy = "install one (`apt install gcc`) or point CC at it"
        return Finding("compiler", "fail", f"Triton needs a C compiler, and {missing} on the PATH", remedy)
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        command = [program, str(source), "-shared", "-fPIC", f"-I{sysconfig.get_path('include', scheme)}"]
        result = subprocess.run([*command, "-o", f"{source}.so"], capture_output=True, text=True)
    if result.returncode:
        return Finding(
            "compiler",
            "fail",
            f"Triton needs to build Python extensions, and {program} cannot ({result.stderr.strip()[-300:]})",
            "install the C and Python headers (`apt install gcc libc6-dev python3-dev`) or point CC elsewhere",
        )
    return Finding("compiler", "ok", "Triton has a C compiler and Python's headers")


def check_host(folders: Iterable[Path], gpus: int) -> list[Finding]:
    return [shared_memory(gpus), *map(disk, folders)]


def shared_memory(gpus: int) -> Finding:
    remedy = "run the container with `--shm-size 1g`, or mount an emptyDir with `medium: Memory` at /dev/shm"
    try:
        free = shutil.disk_usage(SHARED_MEMORY).free
    except OSError as error:
        return Finding("shared_memory", "unknown", f"{SHARED_MEMORY} cannot be read: {error.strerror}", remedy)
    detail = f"{SHARED_MEMORY} has {size_text(free)} free"
    if gpus > 1 and free < ENOUGH_SHARED_MEMORY:
        return Finding("shared_memory", "warn", f"{detail}, too little for GPUs that share a model", remedy)
    return Finding("shared_memory", "ok", detail)


def disk(folder: Path) -> Finding:
    """A folder that is missing will be made, so it is judged by its nearest parent."""
    folder = folder.absolute()
    try:
        present = next(path for path in [folder, *folder.parents] if path.exists())
        free = shutil.disk_usage(present).free
    except OSError as error:
        return Finding("disk", "fail", f"{folder} cannot be read: {error.strerror}", "mend the volume or use another")
    if not present.is_dir() or not os.access(present, os.W_OK | os.X_OK):
        remedy = f"let user {os.getuid()} write to {present}, or choose another folder"
        return Finding("disk", "fail", f"{folder} cannot be written", remedy)
    detail = f"{folder} has {size_text(free)} free"
    if free < ENOUGH_DISK:
        remedy = "free some space, or give the server a larger volume"
        return Finding("disk", "fail" if free < LEAST_DISK else "warn", detail, remedy)
    return Finding("disk", "ok", detail)


def kernel_cache() -> Path:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(home, ".triton", "cache"))
