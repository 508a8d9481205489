import json
import shutil
from types import SimpleNamespace

import pynvml
import pytest

from lorax_server.doctor import examine, host, timing
from lorax_server.doctor.card import check_card
from lorax_server.doctor.nvml import Gpu
from lorax_server.doctor.speeds import MATMUL, MEMORY, UPLOAD, judge, peak_flops

from . import record_nvml
from .nvml_stand_in import H100, RECORDED, T4, UNSUPPORTED, with_fields

LOST = {"error": pynvml.NVML_ERROR_GPU_IS_LOST}
NEEDS_RESET = {"error": pynvml.NVML_ERROR_RESET_REQUIRED}


def check(card, own=0):
    """By the UUID as torch spells it."""
    return check_card(Gpu(card["UUID"][len("GPU-") :]), own)


def amiss(findings):
    assert all(bool(finding.remedy) == (finding.status != "ok") for finding in findings)
    return {finding.check: finding.status for finding in findings if finding.status != "ok"}


def test_a_healthy_card_passes_every_check(install):
    install(H100)
    checks = ["reset", "remapped_rows", "ecc", "throttling", "pcie", "other_processes"]
    assert [(finding.check, finding.status) for finding in check(H100)] == [(name, "ok") for name in checks]


def test_the_stand_in_plays_back_exactly_what_was_recorded(install):
    install(RECORDED)
    assert json.loads(json.dumps(record_nvml.record())) == RECORDED


def test_an_idle_older_card_at_its_power_cap_has_no_fault(install):
    install(T4)
    assert amiss(check(T4)) == {"reset": "unknown"}


@pytest.mark.parametrize(
    ("card", "found", "words"),
    [
        (with_fields({230: 1}), {"reset": "fail"}, "reset required: the driver asks for a reset"),
        (with_fields({230: 2}), {"reset": "fail"}, "a reboot of the node"),
        (with_fields({230: 4}), {"reset": "fail"}, "a drain and a reset"),
        (with_fields({230: 99}), {"reset": "warn"}, "recovery action 99"),
        (with_fields({230: UNSUPPORTED, 226: 1}), {"reset": "fail"}, "reset required"),
        (with_fields({230: UNSUPPORTED, 227: 1}), {"reset": "fail"}, "a drain and a reset"),
        (with_fields({230: NEEDS_RESET}), {"reset": "fail"}, "GPU requires restart"),
        (H100 | {"TotalEccErrors": NEEDS_RESET}, {"reset": "fail", "ecc": "unknown"}, "reset required"),
        (H100 | {"handle error": LOST["error"]}, {"reset": "fail"}, "GPU is lost"),
        (H100 | {"RemappedRows": [0, 1, 1, 0]}, {"remapped_rows": "warn"}, "next reset"),
        (H100 | {"RemappedRows": [0, 9, 0, 1]}, {"remapped_rows": "fail"}, "could not be remapped"),
        (T4 | {"RetiredPagesPendingStatus": [1]}, {"reset": "unknown", "remapped_rows": "warn"}, "next reset"),
        (H100 | {"TotalEccErrors": [3]}, {"ecc": "fail"}, "3 uncorrected"),
        (H100 | {"CurrentClocksEventReasons": [0x64]}, {"throttling": "warn"}, "held down by heat"),
        (T4 | {"CurrentClocksThrottleReasons": [0x88]}, {"reset": "unknown", "throttling": "warn"}, "power brake"),
        (H100 | {"CurrPcieLinkWidth": [4]}, {"pcie": "warn"}, "4 of 16 lanes"),
        (RECORDED, {"other_processes": "warn"}, "it has 4 (4039, "),
    ],
)
def test_each_fault_is_named(install, card, found, words):
    install(card)
    findings = check(card)
    assert amiss(findings) == found
    assert any(words in finding.detail for finding in findings if finding.status in ("warn", "fail"))


@pytest.mark.parametrize("code", ["NOT_SUPPORTED", "FUNCTION_NOT_FOUND", "NO_PERMISSION", "UNKNOWN"])
def test_questions_that_go_unanswered_are_unknown(install, code):
    install(H100 | {"*": {"error": getattr(pynvml, f"NVML_ERROR_{code}")}})
    assert list(amiss(check(H100)).values()) == ["unknown"] * 6
    assert Gpu(0).peak_memory_bytes_per_second() is Gpu(0).peak_link_bytes_per_second() is None


def test_only_the_card_in_use_counts_and_its_own_shard_is_no_stranger(install):
    ours = H100 | {"ComputeRunningProcesses_v3": [4242]}
    install(T4 | {"*": LOST}, ours)
    findings = check(ours, own=1)
    assert amiss(findings) == {}
    assert findings[0].detail.startswith("GPU 1 (NVIDIA H100 80GB HBM3): ")


def test_a_slice_is_judged_by_its_card_but_not_held_to_its_speed(install):
    part = H100 | {"UUID": "MIG" + T4["UUID"][3:], "DeviceHandleFromMigDeviceHandle": [0]}
    install(H100 | {"TotalEccErrors": [1], "ComputeRunningProcesses_v3": [1, 2, 3]}, part)
    assert amiss(check(part)) == {"ecc": "fail", "other_processes": "unknown"}
    assert Gpu(part["UUID"]).peak_memory_bytes_per_second() is None


def test_a_watch_remembers_the_drivers_errors_and_ignores_those_of_programs(install):
    xids = []
    install(H100 | {"xids": xids})
    rounds = examine.watch([H100["UUID"]], [])
    for xid, found in [(31, {}), (63, {"xid": "warn"}), (119, {"reset": "fail", "xid": "warn"})]:
        xids.append(xid)
        assert amiss(next(rounds)) == amiss(next(rounds)) == found


def test_a_watch_does_without_the_drivers_errors_where_it_cannot_have_them(install):
    install(H100 | {"RegisterEvents": UNSUPPORTED})
    findings = next(examine.watch([H100["UUID"]], []))
    assert amiss(findings) == {} and "xid" not in [finding.check for finding in findings]


def test_shards_that_share_a_card_are_no_strangers_to_each_other(install):
    install(H100 | {"ComputeRunningProcesses_v3": [1, 2]})
    assert amiss(next(examine.watch([H100["UUID"]] * 2, []))).keys() <= {"shared_memory"}
    assert amiss(next(examine.watch([H100["UUID"]], []))) == {"other_processes": "warn"}


def test_the_cards_are_still_read_when_torch_cannot_use_them(install, monkeypatch, tmp_path):
    install(with_fields({230: 1}))
    monkeypatch.setattr(examine, "TRIAL_SECONDS", 0.01)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    found = amiss(examine.examine([]))
    assert (found["reset"], found["torch"]) == ("fail", "fail")


@pytest.mark.parametrize(
    ("code", "found"), [("LIB_RM_VERSION_MISMATCH", {"driver": "fail"}), ("GPU_IS_LOST", {"reset": "fail"})]
)
def test_a_driver_that_cannot_start_fails(install, code, found):
    install(H100, start_error=getattr(pynvml, f"NVML_ERROR_{code}"))
    assert amiss([host.start_nvml()]) == found


def test_peaks_are_those_of_the_data_sheets(install):
    install(H100, T4)
    assert [Gpu(index).peak_memory_bytes_per_second() for index in (0, 1)] == pytest.approx([3.35e12, 320e9], rel=0.01)
    assert [Gpu(index).peak_link_bytes_per_second() for index in (0, 1)] == pytest.approx([64e9, 16e9], rel=0.02)
    assert peak_flops(Gpu(0), (9, 0), 132) == pytest.approx(989e12, rel=0.1)
    assert peak_flops(Gpu(0), (99, 0), 132) is None


@pytest.mark.parametrize("measure", [MEMORY, MATMUL, UPLOAD])
def test_a_speed_is_judged_against_the_peak(measure):
    findings = [judge(measure, share * 1e12, 1e12) for share in (0.6, 0.2, 0.01)] + [judge(measure, 1e12, None)]
    assert [finding.status for finding in findings] == ["ok", "warn", "fail", "unknown"]


def test_the_timing_code_runs_and_a_full_card_is_no_fault(install, monkeypatch):
    """On the CPU, at small sizes."""

    def no_room(device):
        raise timing.torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 32.00 MiB")

    install(H100)
    card, cpu = SimpleNamespace(major=9, minor=0, multi_processor_count=132), timing.torch.device("cpu")
    cuda = SimpleNamespace(get_device_properties=lambda _: card, synchronize=lambda _: None, empty_cache=lambda: None)
    torch = SimpleNamespace(**vars(timing.torch) | {"cuda": cuda, "device": lambda *_: cpu})
    for name, value in {"torch": torch, "COPY_BYTES": 1024, "MATRIX_SIDE": 8, "upload_speed": no_room}.items():
        monkeypatch.setattr(timing, name, value)
    found = amiss(timing.time_card(0, Gpu(0)))
    assert found == {"memory_bandwidth": "fail", "matmul": "fail", "host_to_device": "unknown"}


def test_disks_and_shared_memory_are_judged_by_their_room(monkeypatch, tmp_path):
    def with_free(size, gpus=1):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
        return amiss(host.check_host([tmp_path / "not" / "yet"], gpus))

    assert with_free(10 << 30, gpus=2) == {}
    assert with_free(100 << 20) == {"disk": "warn"}
    assert with_free(1 << 20, gpus=2) == {"disk": "fail", "shared_memory": "warn"}
    (tmp_path / "file").touch()
    assert "cannot be written" in host.disk(tmp_path / "file" / "cache").detail


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "/nowhere", "CC": ""}, "neither gcc nor clang is on the PATH; install one"),
        ({"CC": "no-such-cc"}, "no-such-cc is not on the PATH"),
        ({"CC": "false"}, "python3-dev"),
    ],
)
def test_a_missing_or_broken_compiler_is_named_with_its_remedy(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finding = host.compiler()
    assert finding.status == "fail" and words in f"{finding.detail}; {finding.remedy}"
