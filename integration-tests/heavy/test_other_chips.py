"""Every kernel compiles for the chips other than Hopper, which `test_compiling.py` has."""

import runpy

import pytest

from ..manual import ROOT

COMPILING = runpy.run_path(str(ROOT / "server/tests/kernels/test_compiling.py"))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
def test_every_kernel_compiles_within_the_chips_shared_and_tensor_memory(capability):
    launched = COMPILING["assert_every_kernel_compiles_and_fits"](capability)
    assert all("prefill_kernel" in names for names in launched.values())
