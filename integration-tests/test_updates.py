"""Live updates on two launchers that share a state directory, with every answer checked against PEFT."""

import json
import os
import random
import runpy
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import httpx
import psutil
import pytest
import torch
from safetensors.torch import load_file, save

from lorax import Client

from .harness import OFFLINE, logprobs, serve, token_ids, wait_for
from .processes import child, launcher_of

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Over two blocks long, so that KV which an old version left in the prefix cache would be found.
PROMPT = "the small boat left harbour before dawn and its crew counted nets while gulls circled over cold water"
ADAPTER_PAGES, SMALL_POOL_PAGES, PAGE_BYTES = 9, 44, 24_576
PATIENCE = 120


class Versions:
    """Any number of unlike adapters, and what PEFT makes of each."""

    def __init__(self, cases):
        import peft
        import transformers

        folder = Path(cases["llama-all-linear"].adapter)
        self.config, self._tensors = (folder / CONFIG).read_bytes(), load_file(folder / WEIGHTS)
        self._prompt = transformers.AutoTokenizer.from_pretrained(cases.base())(PROMPT).input_ids
        base = transformers.AutoModelForCausalLM.from_pretrained(cases.base(), dtype=torch.float32)
        self._model = peft.PeftModel.from_pretrained(base, folder).eval()
        self._load = lambda number: peft.set_peft_model_state_dict(self._model, self.tensors(number))

    def tensors(self, number):
        noise = torch.Generator().manual_seed(number)
        return {name: old.std() * torch.randn(old.shape, generator=noise) for name, old in self._tensors.items()}

    def files(self, number):
        return {"config": self.config, "weights": save(self.tensors(number))}

    def error(self, number, *answers):
        """How far these answers are, at worst, from greedy decoding with that version."""
        self._load(number)
        errors = []
        for tokens, served in {(tuple(token_ids(answer)), tuple(logprobs(answer))) for answer in answers}:
            with torch.no_grad():
                logits = self._model(torch.tensor([[*self._prompt, *tokens]])).logits[0, len(self._prompt) - 1 : -1]
            expected, served = logits.log_softmax(-1), torch.tensor(served)
            errors += [expected[range(len(tokens)), tokens] - served, expected.max(-1).values - served]
        return float(torch.cat(errors).abs().max())


@pytest.fixture(scope="module")
def versions(cases):
    return Versions(cases)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("updates é")


def replica(cases, home, name, *flags):
    shared = ["--allow-adapter-updates", "--state-dir", home / "state", "--adapter-root", home / "trainer"]
    return serve(cases.base(), home / name, *shared, *flags, env=OFFLINE, forked=False)


@pytest.fixture(scope="module")
def roomy(cases, home):
    with replica(cases, home, "roomy", "--pool-memory", "128MiB", "--host-cache-size", "128MiB") as server:
        yield server


@pytest.fixture(scope="module")
def small(cases, home):
    """Its pool holds two adapters and a little KV, its disk cache six adapters, and its host none.

    A new adapter stays in that cache for a second at least, so its size also bounds the pushes in a second.
    """
    sizes = ["--pool-memory", SMALL_POOL_PAGES * PAGE_BYTES, "--host-cache-size", 0, "--disk-cache-size", "1500KB"]
    # With drafts, a request could end before the one beside it has outgrown the pool.
    with replica(cases, home, "small", *sizes, "--speculative-tokens", 0) as server:
        assert server.http.get("/info").json()["page_bytes"] == PAGE_BYTES
        yield server


def url_of(name):
    return f"/adapters/{quote(name, safe='')}"


def push(server, name, files):
    response = server.http.put(url_of(name), files=files)
    assert response.status_code == 200, response.text
    return response.json()["version"]


def ask(server, name, tokens=4):
    """The version in the header, and the answer."""
    response = server.post(PROMPT, adapter_id=name, max_new_tokens=tokens, ignore_eos_token=True, details=True)
    assert response.status_code == 200, f"{response.text}\n{server}"
    return response.headers["x-adapter-version"], response.json()


def assert_answers_as(case, server, **choice):
    answer = server.generate(case.prompt, max_new_tokens=len(case.tokens), ignore_eos_token=True, **choice)
    assert token_ids(answer) == case.tokens and logprobs(answer) == pytest.approx(case.logprobs, abs=1e-3)


def listed(server):
    return {entry["id"]: entry for entry in server.http.get("/adapters").json()["adapters"]}


def stored_folders(home):
    return [path for path in (home / "state/folders").iterdir() if not path.suffix]


def delete_all(server):
    for name in listed(server):
        assert server.http.delete(url_of(name)).status_code == 200


def held(server, cache):
    pages = [server.metric("lorax_pool_pages", holds=what) for what in ("adapter", "kv", "cached_prefix")]
    return (*pages, server.metric("lorax_host_cache_pages"), len(list(cache.glob("images/*.image"))))


@contextmanager
def paused(server, role):
    process = child(server, role)
    process.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            process.resume()


def test_200_pushes_under_load_on_two_launchers(roomy, small, versions, home):
    pushed, answers, stop = [push(roomy, "policy", versions.files(0))], [], threading.Event()

    def load(server, seed):
        lengths = random.Random(seed)
        while not stop.is_set():
            newest = len(pushed) - 1
            answers.append((newest, *ask(server, "policy", lengths.choice([1, 3, 12]))))

    def footprint():
        launcher = launcher_of(roomy)
        family = [launcher, *launcher.children()]
        return sum(it.memory_info().rss for it in family), sum(it.num_fds() for it in family)

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load, server, seed) for seed, server in enumerate([roomy, roomy, roomy, small])]
        try:
            for number in range(1, 201):
                pushed.append(push(small if number % 4 == 0 else roomy, "policy", versions.files(number)))
                if number == 50:
                    early_memory, early_files = footprint()
        finally:
            stop.set()
        for client in clients:
            client.result()
    answers += [(200, *ask(server, "policy")) for server in (roomy, small)]

    by_number = {}
    for newest, version, answer in answers:
        assert pushed.index(version) >= newest, "a request that was sent after a push got an older version"
        by_number.setdefault(pushed.index(version), []).append(answer)
    assert len(set(pushed)) == 201 and len(by_number) >= 20
    assert max(versions.error(number, *its) for number, its in by_number.items()) < 1e-3
    assert versions.error(199, *by_number[200]) > 0.1

    def only_the_last_is_left():
        adapter_pages, kv, _, host_pages, packed_files = held(roomy, home / "roomy")
        return (
            adapter_pages == host_pages == ADAPTER_PAGES and kv == 0 and packed_files == len(stored_folders(home)) == 1
        )

    wait_for(only_the_last_is_left, PATIENCE, roomy)
    memory, files = footprint()
    assert memory - early_memory < 150 * ADAPTER_PAGES * PAGE_BYTES / 2 and files <= early_files + 8

    assert small.http.delete(url_of("policy")).status_code == 200
    for server, cache in [(roomy, home / "roomy"), (small, home / "small")]:
        assert server.post(PROMPT, adapter_id="policy").status_code == 424
        wait_for(lambda: not any(held(server, cache)), PATIENCE, server)  # noqa: B023
    assert not any((home / "state/folders").iterdir())


def test_a_request_preempted_while_its_adapter_is_overwritten_and_evicted_finishes_on_it(roomy, small, versions, home):
    def counters():
        evictions = small.metric("lorax_adapter_evictions_total", tier="device")
        return small.metric("lorax_preemptions_total"), evictions, small.metric("lorax_adapter_loads_total")

    push(small, "other", versions.files(1))
    old = push(small, "policy", versions.files(2))
    before = counters()
    with ThreadPoolExecutor(2) as pool:
        with paused(small, "shard"):
            # The older request comes to need 39 of the 44 pages, so the other must give up its KV and its adapter.
            pool.submit(ask, small, "other", 440)
            wait_for(lambda: small.metric("lorax_batch_current_size") == 1, PATIENCE)
            preempted = pool.submit(ask, small, "policy", 260)
            wait_for(lambda: small.metric("lorax_batch_current_size") == 2, PATIENCE)
            for number in range(3, 10):  # more than the disk cache holds
                new = push(small, "policy", versions.files(number))
            wait_for(lambda: len(stored_folders(home)) == 2, PATIENCE)
        version, answer = preempted.result()

    preemptions, evictions, loads = (now - then for now, then in zip(counters(), before, strict=True))
    assert preemptions >= 1 and evictions >= 1 and loads >= 3
    assert version == old and versions.error(2, answer) < 1e-3
    version, answer = ask(small, "policy")
    assert version == new and versions.error(9, answer) < 1e-3
    delete_all(roomy)


def test_a_name_that_looks_like_a_path_never_leaves_the_state_directory(roomy, small, versions, home):
    names = ["../x", "../../x", str(home / "x"), "Ünï/cödé 名", "n" * 4096]
    for number, name in enumerate(names):
        version = push(roomy, name, versions.files(number))
        answered, answer = ask(small, name)
        assert answered == version and versions.error(number, answer) < 1e-3
    assert set(listed(small)) == set(names)
    assert not list(home.parent.glob("x*")) and not list(home.rglob("x*"))
    for folder in stored_folders(home):
        assert sorted(file.name for file in folder.iterdir()) == [CONFIG, WEIGHTS]
    delete_all(roomy)


def test_a_push_that_cannot_be_served_is_refused_by_name_and_the_old_version_stays(roomy, versions, cases):
    old = push(roomy, "policy", versions.files(1))
    faulty = [(versions.files(2) | {"tokenizer_config.json": b"{"}, "tokenizer_config.json")]
    for name in ("truncated", "bad-number", "wrong-hidden-size", "not-lora"):
        folder = Path(cases[name].adapter)
        files = {"config": (folder / CONFIG).read_bytes(), "weights": (folder / WEIGHTS).read_bytes()}
        faulty.append((files, cases[name].refuse_word))
    for files, word in faulty:
        response = roomy.http.put(url_of("policy"), files=files)
        message = response.json()["error"]
        assert response.status_code == 424 and word.lower() in message.lower()
        assert "`policy`" in message and "folders" not in message
    assert ask(roomy, "policy")[0] == old
    delete_all(roomy)


def test_a_pushed_folder_keeps_its_tokenizer_and_a_merge_follows_its_pushed_parts(roomy, cases):
    client, case = Client(roomy.url), cases["added-tokens"]
    version = client.push_adapter("policy", case.adapter).version
    assert_answers_as(case, roomy, adapter_id="policy")
    prompt_tokens = roomy.generate("<tool>", adapter_id="policy", max_new_tokens=1)["details"]["prompt_tokens"]
    assert (prompt_tokens, listed(roomy)["policy"]["version"]) == (2, version)

    halves = {"ids": ["policy", "policy"], "weights": [0.5, 0.5], "merge_strategy": "cat"}
    for case in (cases["rank-3"], cases["rank-16"]):
        client.push_adapter("policy", case.adapter)
        assert_answers_as(case, roomy, merged_adapters=halves)
    client.delete_adapter("policy")
    wait_for(lambda: not listed(roomy), PATIENCE)


def test_vllms_load_takes_a_folder_as_it_is_at_that_moment(roomy, small, cases, home):
    checkpoint, latest = home / "trainer/checkpoint-5", home / "trainer/latest"
    latest.parent.mkdir(exist_ok=True)
    latest.symlink_to(checkpoint.name)
    for name, path in [
        ("added-tokens", checkpoint),
        ("rank-3", latest),
        ("saved-bin", checkpoint / ".." / checkpoint.name),
    ]:
        case = cases[name]
        shutil.copytree(case.adapter, checkpoint)
        body = {"lora_name": "policy", "lora_path": str(path), "load_inplace": True}
        assert roomy.http.post("/v1/load_lora_adapter", json=body).text.startswith("Success")
        shutil.rmtree(checkpoint)
        assert_answers_as(case, small, adapter_id="policy")
    outside = {"lora_name": "other", "lora_path": case.adapter}
    assert roomy.http.post("/v1/load_lora_adapter", json=outside).status_code == 403
    assert [model["id"] for model in small.http.get("/v1/models").json()["data"]] == [str(cases.base()), "policy"]
    assert small.http.post("/v1/unload_lora_adapter", json={"lora_name": "policy"}).status_code == 200
    assert roomy.http.post("/v1/completions", json={"model": "policy", "prompt": "a"}).status_code == 404


def test_the_example_learns_from_samples_of_the_weights_that_it_has_just_pushed(roomy, cases):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/train_live.py"))
    steps = list(example["train"](Client(roomy.url), str(cases.base()), "shout", 8))
    assert len({step.version for step in steps}) == 8 and max(step.gap for step in steps) < 1e-3
    assert steps[-1].reward > 2 * steps[0].reward
    delete_all(roomy)


def test_a_kill_in_mid_write_leaves_the_old_version_whole(roomy, small, versions, cases, home):
    """It ends both launchers, so it comes last."""
    small.stop()
    old = push(roomy, "policy", versions.files(1))
    wait_for(lambda: len(stored_folders(home)) == 1, PATIENCE)
    upload = httpx.Request("PUT", roomy.url + url_of("policy"), files=versions.files(2))
    head = "".join(f"{name}: {value}\r\n" for name, value in upload.headers.items())
    message, size = (
        f"PUT {url_of('policy')} HTTP/1.1\r\n{head}\r\n".encode() + upload.read(),
        len(versions.files(2)["weights"]),
    )

    def sizes():
        return sorted(file.stat().st_size for file in (home / "state").rglob(WEIGHTS))

    # One push is half sent. The other is whole, and waits for the loader's check.
    address = (upload.url.host, upload.url.port)
    with socket.create_connection(address) as half, socket.create_connection(address) as whole, paused(roomy, "loader"):
        half.sendall(message[: len(message) // 2])
        whole.sendall(message)
        wait_for(lambda: sizes()[1:] == [size, size] and 0 < sizes()[0] < size, PATIENCE)
        os.kill(roomy.process.pid, signal.SIGKILL)
        roomy.process.wait()
    assert len(stored_folders(home)) == 3

    with replica(cases, home, "new cache", "--pool-memory", "16MiB", "--host-cache-size", "16MiB") as restarted:
        entry = {"id": "policy", "version": old, "rank": 8, "bytes": ADAPTER_PAGES * PAGE_BYTES, "tier": "disk"}
        entry["base_model_name"] = json.loads(versions.config)["base_model_name_or_path"]
        assert listed(restarted) == {"policy": entry}
        version, answer = ask(restarted, "policy")
        assert version == old and versions.error(1, answer) < 1e-3
        wait_for(lambda: len(list((home / "state/folders").iterdir())) == 2, PATIENCE)
    [folder] = stored_folders(home)
    assert (folder / WEIGHTS).read_bytes() == versions.files(1)["weights"]
    assert json.loads((folder / CONFIG).read_text())["peft_type"] == "LORA"
