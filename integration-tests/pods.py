"""Runs a pod's container as a plain process, with the image's variables, and probes it as a kubelet would.

What differs from a cluster: volumes are folders, the pod's address is one of loopback's, the device is the CPU with a
small pool, and the Hub is a stand-in that has the tiny Llama under whatever name the pod asks for.
"""

import importlib.util
import itertools
import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from .dockerfile import ROOT, image_environment, image_setting
from .harness import START_SECONDS, Server, wait_for

SMALL = {"DEVICE": "cpu", "POOL_MEMORY": "64MiB", "HOST_CACHE_SIZE": "16MiB"}
# Pods have the same port, so each needs its own address, also among the test workers.
ADDRESSES = (f"127.{1 + os.getpid() // 256 % 254}.{os.getpid() % 256}.{it}" for it in itertools.cycle(range(1, 255)))


@contextmanager
def hub_with(model_id: str, folder: Path, token: str | None = None):
    spec = importlib.util.spec_from_file_location("hub_stand_in", ROOT / "server/tests/loader/hub_stand_in.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    files = {file.name: file.read_bytes() for file in folder.iterdir()}
    config = json.loads(files["config.json"]) | {"max_position_embeddings": 2048}  # LoRAX's values ask for 1,024
    with module.Hub() as hub:
        hub.push(model_id, files | {"config.json": json.dumps(config).encode()}, token=token)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


class Pod(Server):
    def __init__(self, container: dict, root: Path, hub_url: str, secrets=None, overrides=SMALL):
        assert container.get("command", ["lorax-launcher"]) == image_setting("ENTRYPOINT") == ["lorax-launcher"]
        self.container = container
        self.address = next(ADDRESSES)
        mounts = {mount["mountPath"] for mount in container.get("volumeMounts", [])} | {"/data", "/tmp"}
        for mount in mounts:
            (root / mount[1:]).mkdir(parents=True, exist_ok=True)

        def moved(text):
            return f"{root}{text}" if re.match(f"({'|'.join(mounts)})(/|$)", text) else text

        env = {name: moved(value) for name, value in (image_environment("") | variables(container, secrets)).items()}
        env["PATH"] = os.environ["PATH"]
        this_machines = [name for name in os.environ if name.startswith(("HF_", "HUGGING", "XDG_"))]
        env = dict.fromkeys(this_machines, "") | env | overrides | {"HF_ENDPOINT": hub_url}
        assert env["LORAX_HOSTNAME"] == "0.0.0.0", "a kubelet could not reach the pod"
        env["LORAX_HOSTNAME"] = self.address
        arguments = container.get("args") or ([] if "command" in container else image_setting("CMD"))
        super().__init__([*map(moved, arguments)], env, moved(image_setting("WORKDIR")))

    def port(self, port: int | str) -> int:
        return {named["name"]: named["containerPort"] for named in self.container["ports"]}.get(port, port)

    def is_listening(self) -> bool:
        assert self.process.poll() is None, self
        sockets = psutil.Process(self.process.pid).net_connections("tcp")
        return any(socket.laddr == (self.address, self.port("http")) for socket in sockets)

    def probe(self, kind: str) -> int | None:
        """The status, or None after the probe's timeout."""
        probe = self.container[f"{kind}Probe"]
        url = f"http://{self.address}:{self.port(probe['httpGet']['port'])}{probe['httpGet']['path']}"
        try:
            return self.http.get(url, timeout=probe.get("timeoutSeconds", 1)).status_code
        except httpx.TimeoutException:
            return None

    def probe_until_ready(self) -> dict[str, list[int | None]]:
        """What each probe was told on the way."""
        wait_for(self.is_listening, START_SECONDS, self)
        told = {kind: [] for kind in ("startup", "readiness", "liveness") if f"{kind}Probe" in self.container}
        deadline = time.monotonic() + START_SECONDS
        while not all(statuses[-1:] == [200] for statuses in told.values()):
            assert time.monotonic() < deadline and self.process.poll() is None, self
            for kind, statuses in told.items():
                statuses.append(self.probe(kind))
            time.sleep(0.25)
        self.wait_until_ready()
        return told


def variables(container: dict, secrets) -> dict[str, str]:
    found = {}
    for variable in container["env"]:
        source = variable.get("valueFrom", {})
        if reference := source.get("secretKeyRef"):
            found[variable["name"]] = secrets[reference["name"]][reference["key"]]
        elif not source.get("configMapKeyRef", {}).get("optional"):
            found[variable["name"]] = variable["value"]
    return found


@contextmanager
def running(*arguments, **options) -> Iterator[Pod]:
    pod = Pod(*arguments, **options)
    try:
        yield pod
    finally:
        pod.stop()
