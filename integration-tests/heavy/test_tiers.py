"""500 adapters through a pool that holds 8, a host cache that holds 32 and a disk cache that holds 100."""

import collections
import errno
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import peft
import pytest
from safetensors.torch import load_file, save_file

from ..harness import logprobs, serve
from ..processes import launcher_of
from ..reference import assert_greedy_answer_of, peft_model, randomise

ADAPTERS, ON_DEVICE, ON_HOST, ON_DISK = 500, 8, 32, 100
# Of the tiny Llama in float32, and of rank 16 on all its linear modules.
PAGE_BYTES, ADAPTER_PAGES, KV_PAGES = 24 << 10, 16, 12
PACKED_BYTES = ADAPTER_PAGES * PAGE_BYTES + 4096
WEIGHTS = "adapter_model.safetensors"
PROMPT = "the small boat"


@pytest.fixture(scope="module")
def model(cases):
    return peft_model(cases.base(), r=16, lora_alpha=16, target_modules="all-linear")


@pytest.fixture(scope="module")
def folders(model, tmp_path_factory):
    """The last few are for tests that need one that the server has not seen."""
    root = tmp_path_factory.mktemp("adapters")
    for seed in range(ADAPTERS + 3):
        randomise(model, seed)
        model.peft_config["default"].save_pretrained(root / str(seed))
        tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, root / str(seed) / WEIGHTS)
    return [root / str(seed) for seed in range(ADAPTERS + 3)]


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    """A real file system of 64 MiB, seen through the process in whose namespace it is mounted. None if not allowed."""
    folder = tmp_path_factory.mktemp("disk")
    command = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs "$0" && echo && exec cat', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield Path(f"/proc/{holder.pid}/root{folder}") if holder.stdout.readline() else None


@pytest.fixture(scope="module")
def cache(small_disk, tmp_path_factory):
    return (small_disk or tmp_path_factory.mktemp("disk")) / "cache"


@pytest.fixture(scope="module")
def server(cases, folders, cache):
    flags = ["--adapter-root", folders[0].parent, "--max-total-tokens", "32"]
    flags += ["--pool-memory", (ON_DEVICE * ADAPTER_PAGES + KV_PAGES) * PAGE_BYTES]
    flags += ["--host-cache-size", ON_HOST * ADAPTER_PAGES * PAGE_BYTES, "--disk-cache-size", ON_DISK * PACKED_BYTES]
    with serve(cases.base(), cache, *flags, env={"HF_HUB_OFFLINE": "1"}, forked=False) as server:
        yield server


@pytest.fixture(scope="module")
def assert_right(server, model):
    prompt_ids = [token["id"] for token in server.http.post("/tokenize", json={"inputs": PROMPT}).json()]

    def check(folder, *answers):
        peft.set_peft_model_state_dict(model, load_file(folder / WEIGHTS))
        assert_greedy_answer_of(model, prompt_ids, answers[0], folder.name)
        assert all(logprobs(answer) == pytest.approx(logprobs(answers[0]), abs=1e-4) for answer in answers), folder.name

    return check


def ask(server, folder):
    return server.generate(PROMPT, adapter_id=str(folder), max_new_tokens=2, ignore_eos_token=True)


def packed_of(server, cache, folder):
    version = server.post(PROMPT, adapter_id=str(folder), max_new_tokens=1).headers["x-adapter-version"]
    (packed,) = cache.glob(f"images/{version}-*")
    return packed


def packed_files(cache):
    sizes = []
    for file in list(cache.glob("images/*.image")):
        with suppress(FileNotFoundError):
            sizes.append(file.stat().st_size)
    return sizes


def footprint(server):
    """Memory and open files of the launcher, the shard and the loader."""
    launcher = launcher_of(server)
    servers = [process for process in launcher.children() if "--socket" in process.cmdline()]
    return [(process.memory_info().rss, process.num_fds()) for process in [launcher, *servers]]


def test_every_answer_is_right_each_cap_holds_and_nothing_leaks(server, folders, cache, assert_right):
    answers, peaks, done = collections.defaultdict(list), collections.Counter(), threading.Event()

    def watch():
        while not done.wait(0.2):
            tiers = collections.Counter(it["tier"] for it in server.http.get("/adapters").json()["adapters"])
            pages = server.metric("lorax_pool_pages", holds="adapter")
            now = {"device": tiers["device"], "host": tiers["host"], "pages": pages, "bytes": sum(packed_files(cache))}
            peaks.update(collections.Counter(now) - peaks)

    def run(indices):
        # Every tenth comes back from the pool, the host, the disk and its folder.
        order = [i - back for i in indices for back in ((0, 1, 20, 70, 140) if i % 10 == 0 else (0,)) if i >= back]
        with ThreadPoolExecutor(4) as pool:
            for index, answer in zip(order, pool.map(lambda index: ask(server, folders[index]), order), strict=True):
                answers[index].append(answer)
        return footprint(server)

    with ThreadPoolExecutor(1) as watcher:
        watching = watcher.submit(watch)
        try:
            when_full, at_the_end = run(range(150)), run(range(150, ADAPTERS))
        finally:
            done.set()
        watching.result()
    print(f"peaks: {dict(peaks)}; memory and open files when full: {when_full}; at the end: {at_the_end}")

    assert len({tuple(logprobs(answers[index][0])) for index in range(ADAPTERS)}) == ADAPTERS
    for index, given in answers.items():
        assert_right(folders[index], *given)
    assert (peaks["device"], peaks["pages"]) == (ON_DEVICE, ON_DEVICE * ADAPTER_PAGES)
    assert ON_HOST - ON_DEVICE <= peaks["host"] <= ON_HOST
    assert peaks["bytes"] <= ON_DISK * PACKED_BYTES
    assert packed_files(cache) == [PACKED_BYTES] * ON_DISK
    assert server.metric("lorax_adapter_loads_total", **{"from": "disk"}) > ADAPTERS
    assert len(when_full) == 3
    for (memory, files), (last_memory, last_files) in zip(when_full, at_the_end, strict=True):
        assert last_memory - memory < 350 * PACKED_BYTES / 10, "a tenth of each adapter stayed in memory"
        assert last_files - files <= 8  # connections come and go


@pytest.mark.parametrize("damage", ["a bit", "its end", "its header", "all of it"])
def test_a_damaged_packed_adapter_is_rebuilt(server, folders, cache, assert_right, damage):
    packed = packed_of(server, cache, folders[ADAPTERS])
    whole = packed.read_bytes()
    for folder in folders[: ON_HOST + ON_DEVICE]:  # until only the disk has it
        ask(server, folder)
    if damage == "all of it":
        packed.unlink()
    else:
        flipped = whole[:-999] + bytes([whole[-999] ^ 64]) + whole[-998:]
        packed.write_bytes({"a bit": flipped, "its end": whole[:-999], "its header": bytes(64) + whole[64:]}[damage])
    assert_right(folders[ADAPTERS], ask(server, folders[ADAPTERS]))
    assert packed.read_bytes() == whole


def test_a_full_disk_fails_the_one_request_with_that_cause(server, folders, cache, small_disk, assert_right):
    if small_disk is None:
        pytest.skip("a small file system cannot be mounted here")
    cached, new = folders[ADAPTERS + 1 :]
    kept = packed_of(server, cache, cached)
    for packed in set(cache.glob("images/*.image")) - {kept}:  # else an eviction would make room
        packed.unlink()
    with pytest.raises(OSError) as full:
        (small_disk / "filler").write_bytes(bytes(64 << 20))
    assert full.value.errno == errno.ENOSPC

    response = server.post(PROMPT, adapter_id=str(new), max_new_tokens=1)
    assert (response.status_code, "is full" in response.json()["error"]) == (424, True)
    assert_right(cached, ask(server, cached))
    assert not list(cache.glob("images/*.partial"))
    (small_disk / "filler").unlink()
    assert_right(new, ask(server, new))
