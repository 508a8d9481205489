"""Without a GPU, tests marked `gpu` are skipped and Triton kernels run under its interpreter."""

import os
import socket

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported

# Workers take files in order, and a long file at the end would leave one of them idle. Compiling uses every core, so
# beside it go the files that mostly wait.
FIRST = ["compiling", "faults", "benchmark", "updates", "soak", "adapters"]
FIRST += ["other_chips", "hub", "s3", "schemathesis", "installing", "agents", "lm_eval", "manual_commands", "trainers"]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """What `-n auto` means. Each worker starts servers of several processes, and some GPU tests need the card alone."""
    return 0 if torch.cuda.is_available() else 2


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("interpreted") and torch.cuda.is_available():
        pytest.skip("the same test runs on the GPU")


@pytest.fixture(scope="session", autouse=True)
def no_cloud():
    """Fake keys and a dead loopback port for every storage client. One without keys would ask a metadata server."""
    with socket.socket() as unheard, pytest.MonkeyPatch.context() as patch:
        unheard.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{unheard.getsockname()[1]}"
        for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "S3_", "R2_", "PREDIBASE_"))]:
            patch.delenv(name)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_BEARER_TOKEN"):
            patch.setenv(name, "fake")
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT", "GOOGLE_BASE_URL"):
            patch.setenv(name, f"http://{host}")
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            patch.setenv(name, host)
        yield
