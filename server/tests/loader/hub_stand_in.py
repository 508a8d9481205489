"""Enough of the Hub's HTTP interface, on loopback, for the real huggingface_hub to download from."""

import hashlib
import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@dataclass
class Repository:
    commits: dict[str, dict[str, bytes]] = field(default_factory=dict)
    refs: dict[str, str] = field(default_factory=dict)
    token: str | None = None  # needed to see it or, if it is gated, to read its files
    gated: bool = False
    statuses: list[int] = field(default_factory=list)  # answers to its next requests
    weights_statuses: list[int] = field(default_factory=list)  # answers to the next downloads of its weights
    retry_after: int | None = None
    cdn: "Hub | None" = None  # another host, to which downloads of its weights are sent on
    stall: str | None = None  # "api" or "weights"
    trickle: bool = False  # its weights come a byte at a time, until the client hangs up
    truncations: int = 0  # how many downloads of its weights are cut short
    claimed_size: int | None = None  # 0: like a mirror that lists no sizes


class Hub(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[str, Repository] = {}
        self.downloads: list[str] = []
        self.calls: list[str] = []  # the quota that each request drew on
        self.quotas: dict[tuple[str, str | None], int] = {}  # requests left, by kind and authorisation; absent: any
        self.reset_seconds = 200
        self.hung_up = threading.Event()
        self.authorisations: list[str | None] = []
        self.cookies: list[str | None] = []
        self.stalled = threading.Semaphore(0)
        self.released = threading.Event()

    def push(self, name, files, branch="main", **settings) -> str:
        repo = self.repos.setdefault(name, Repository(**settings))
        sha = repo.refs[branch] = hashlib.sha1(repr(files).encode()).hexdigest()
        repo.commits[sha] = files
        return sha


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        api = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/(.+)", path)
        found = api or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)
        repo = hub.repos.get(found[1]) if found else None
        hub.authorisations.append(self.headers["Authorization"])
        hub.cookies.append(self.headers["Cookie"])
        hub.calls.append(kind := "api" if api else "resolvers")
        self.limit = {}
        if (left := hub.quotas.get(quota := (kind, self.headers["Authorization"]))) is not None:
            hub.quotas[quota] = max(left - 1, 0)
            self.limit = {"RateLimit": f'"{kind}";r={hub.quotas[quota]};t={hub.reset_seconds}'}
            if not left:
                return self.answer(429)
        if repo and repo.statuses:
            status = repo.statuses.pop(0)  # 0: the connection is dropped
            return status and self.answer(status, {"Retry-After": repo.retry_after} if repo.retry_after else {})
        allowed = repo and (repo.token is None or self.headers["Authorization"] == f"Bearer {repo.token}")
        if not repo or not (allowed or repo.gated):
            return self.answer(401, {"X-Error-Code": "RepoNotFound", "X-Error-Message": self.headers["Authorization"]})
        sha = repo.refs.get(unquote(found[2]), found[2])
        if sha not in repo.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if api:
            return self.describe(found[1], repo, sha)
        if not allowed:
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        return self.send_file(repo, sha, unquote(found[3]))

    do_HEAD = do_GET  # noqa: N815

    def describe(self, name, repo, sha):
        self.stall_if(repo.stall == "api")
        files = [
            {"rfilename": file, "size": len(content) if repo.claimed_size is None else repo.claimed_size or None}
            for file, content in repo.commits[sha].items()
        ]
        access = {"private": bool(repo.token) and not repo.gated, "gated": repo.gated and "manual"}
        info = {"id": name, "sha": sha, "siblings": files, "pipeline_tag": "text-generation", **access}
        self.answer(
            200, {"Content-Type": "application/json", "Set-Cookie": "session=1; Path=/"}, json.dumps(info).encode()
        )

    def send_file(self, repo, sha, name):
        if (content := repo.commits[sha].get(name)) is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        weights = self.command == "GET" and name.endswith(".safetensors")
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        if repo.cdn and name.endswith(".safetensors"):
            return self.answer(302, headers | {"Location": repo.cdn.url + self.path, "X-Linked-Size": len(content)})
        if weights and repo.weights_statuses:
            return self.answer(repo.weights_statuses.pop(0))
        if self.command == "GET":
            self.server.downloads.append(name)
        self.stall_if(weights and repo.stall == "weights")
        if weights and repo.truncations:
            repo.truncations -= 1
            content = content[:-100]
        if weights and repo.trickle:
            return self.trickle(headers, content)
        self.answer(200, headers, content)

    def trickle(self, headers, content):
        self.send_head(200, headers, len(content))
        self.server.stalled.release()
        try:
            for index in range(len(content)):
                self.wfile.write(content[index : index + 1])
                if not self.server.released.is_set():
                    time.sleep(0.05)
        except ConnectionError:
            self.server.hung_up.set()

    def stall_if(self, condition):
        if condition:
            self.server.stalled.release()
            self.server.released.wait()

    def answer(self, status, headers=None, body=b""):
        with suppress(ConnectionError):
            self.send_head(status, headers or {}, len(body))
            if self.command == "GET":
                self.wfile.write(body)

    def send_head(self, status, headers, length):
        self.send_response(status)
        for name, value in (headers | self.limit | {"Content-Length": length}).items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass
