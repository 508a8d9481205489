"""The doctor's two ways of working: once and in full, or lightly for as long as a server runs."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from lorax_server.doctor.card import RESET, check_card
from lorax_server.doctor.findings import Finding
from lorax_server.doctor.host import NO_GPU, check_host, kernel_cache, start_nvml
from lorax_server.doctor.nvml import Gpu, Xids, visible_gpus

TRIAL_SECONDS = 300  # most of which is for importing torch from a slow disk
WATCH_SECONDS = 10


def examine(folders: Sequence[Path]) -> list[Finding]:
    driver = start_nvml()
    uuids, tried = run_trial()
    gpus = [Gpu(identity) for identity in uuids or visible_gpus()] if driver.status == "ok" else []
    cards = [finding for gpu in gpus for finding in check_card(gpu, own_processes=0)]
    return [*cards, driver, *tried, *check_host([*folders, kernel_cache()] if gpus else folders, len(gpus))]


def run_trial() -> tuple[list[str], list[Finding]]:
    """The UUIDs of the GPUs that torch can use, and what timing them showed."""
    # From the root, so that no file in the working directory shadows a module.
    command = [sys.executable, "-m", "lorax_server.doctor.trial"]
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    trial = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd="/", env=os.environ | path, errors="replace"
    )
    try:
        output, errors = trial.communicate(timeout=TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        trial.kill()  # and not waited for, since a process that is stuck in the driver never ends
        return [], [Finding("torch", "fail", f"trying the GPU did not end in {TRIAL_SECONDS} s", RESET)]
    if trial.returncode:
        last_words = errors.strip().rpartition("\n")[2] or f"it ended with status {trial.returncode}"
        return [], [Finding("torch", "fail", f"trying torch failed: {last_words}", "install the server again")]
    result = json.loads(output.splitlines()[-1])
    return result["uuids"], [Finding(*fields) for fields in result["findings"]]


def watch(uuids: Sequence[str], folders: Sequence[Path]) -> Iterator[list[Finding]]:
    """Reads state and runs nothing on the GPUs. `uuids` has each shard's, so one that shards share comes again."""
    driver = NO_GPU
    xids: dict[str, Xids] = {}
    while True:
        if uuids and driver.status != "ok":
            driver = start_nvml()
            xids = {uuid: Xids(Gpu(uuid)) for uuid in dict.fromkeys(uuids) if driver.status == "ok"}
        cards = [it for uuid, seen in xids.items() for it in check_card(Gpu(uuid), uuids.count(uuid), seen.so_far())]
        yield [*cards, driver, *check_host(folders, len(uuids))]
        time.sleep(WATCH_SECONDS)
