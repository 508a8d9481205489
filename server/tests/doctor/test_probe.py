"""What the doctor tells a shard that is about to start."""

import pynvml
import pytest
import torch

from lorax_server.errors import UserError
from lorax_server.shard.probe import probe

from .nvml_stand_in import H100, with_fields

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")


@pytest.mark.parametrize(
    ("card", "start_error", "words"),
    [
        (H100, 0, r"\); (check that `nvidia-smi`|install a CUDA build)"),
        (H100, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "NVML cannot start.*reboot the node"),
        (with_fields({230: 1}), 0, "GPU 0 .*: reset required.*--gpu-reset"),
    ],
)
def test_a_gpu_that_torch_cannot_use_stops_the_start_with_its_cause(install, card, start_error, words):
    install(card, start_error=start_error)
    with pytest.raises(UserError, match=f"torch cannot use the GPU.*{words}.*`--device cpu`"):
        probe("auto")
    assert probe("cpu").kind == "cpu"


def test_a_gpu_hidden_on_purpose_is_no_fault(install, monkeypatch):
    install(H100)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert probe("auto").kind == "cpu"
    with pytest.raises(UserError, match="CUDA_VISIBLE_DEVICES"):
        probe("cuda")
