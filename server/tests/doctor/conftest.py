import pynvml
import pytest

from lorax_server.doctor import examine

from .nvml_stand_in import Library


@pytest.fixture
def install(monkeypatch):
    def install(*cards, start_error=0):
        monkeypatch.setattr(pynvml, "nvmlLib", Library(lambda: cards, start_error))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(examine, "WATCH_SECONDS", 0)
    return install
