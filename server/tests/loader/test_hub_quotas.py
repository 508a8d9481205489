"""The Hub's rate limits: few calls to its API, and none while a quota is used up."""

import time

import pytest
from grpc import StatusCode

from lorax_server.loader import hub as hub_module
from lorax_server.loader import rate_limit

from .support import adapter_files, refusal

TOKEN = "hf_the_callers_secret"


@pytest.fixture(autouse=True)
def fresh_quotas(monkeypatch):
    monkeypatch.setattr(rate_limit, "_resets", {})
    monkeypatch.setattr(hub_module, "RETRY_PAUSES", (0, 0))


def test_a_public_adapter_that_is_pinned_to_a_commit_is_not_polled(loader, hub):
    sha = hub.push("org/a", adapter_files())
    first = loader.resolve(f"org/a@{sha}", "hub")
    hub.calls.clear()
    assert loader.resolve(f"org/a@{sha}", "hub") == first
    assert (hub.calls, first.HasField("reuse_seconds")) == ([], False)


@pytest.mark.parametrize("gated", [False, True])
def test_a_pinned_adapter_that_is_not_public_is_checked_for_every_caller(loader, hub, gated):
    sha = hub.push("org/a", adapter_files(), token=TOKEN, gated=gated)
    assert loader.resolve(f"org/a@{sha}", "hub", token=TOKEN).reuse_seconds == 60
    refusal(loader.resolve, f"org/a@{sha}", "hub", code=StatusCode.NOT_FOUND)
    hub.repos["org/a"].token = "hf_a_newer_one"
    refusal(loader.resolve, f"org/a@{sha}", "hub", token=TOKEN, code=StatusCode.NOT_FOUND)


@pytest.mark.parametrize("token", [None, TOKEN])
def test_a_branch_is_polled_by_one_resolve_call_and_listed_only_once_it_moves(loader, hub, token):
    hub.push("org/a", adapter_files(prefix="run/"), token=token)
    version = loader.resolve("org/a/run", "hub", token=token).version
    hub.calls.clear()
    assert [loader.resolve("org/a/run", "hub", token=token).version for _ in range(5)] == [version] * 5
    assert hub.calls == ["resolvers"] * 5
    hub.push("org/a", adapter_files(1, prefix="run/"))
    assert loader.resolve("org/a/run", "hub", token=token).version != version
    assert hub.calls.count("api") == 1
    hub.push("org/a", {"run/README.md": b""})
    assert "no adapter_config.json" in refusal(loader.resolve, "org/a/run", "hub", token=token)


def test_its_owners_polls_do_not_hide_that_a_repository_has_turned_private(loader, hub):
    hub.push("org/a", adapter_files())
    loader.resolve("org/a", "hub", token=TOKEN)
    hub.repos["org/a"].token = TOKEN
    assert loader.resolve("org/a", "hub", token=TOKEN).rank == 4
    hub.repos["org/a"].statuses = [503] * 3
    refusal(loader.resolve, "org/a", "hub", code=StatusCode.ABORTED)


@pytest.mark.parametrize("left", [0, 1], ids=["told by a 429", "told by the last answer"])
def test_a_quota_that_is_used_up_gets_no_more_calls_and_other_quotas_do(loader, hub, left):
    for name in "abc":
        hub.push(f"org/{name}", adapter_files())
    loader.resolve("org/a", "hub")
    hub.calls.clear()
    hub.quotas["api", None] = left
    if left:
        loader.resolve("org/b", "hub")
    for _ in range(3):
        message = refusal(loader.resolve, "org/c", "hub", code=StatusCode.ABORTED)
        assert all(words in message for words in ("rate limit", "try again in", "api_token"))
    assert hub.calls.count("api") == 1
    hub.calls.clear()
    assert loader.resolve("org/a", "hub").rank == loader.resolve("org/c", "hub", token=TOKEN).rank == 4
    assert hub.calls[:2] == ["resolvers", "api"]


def test_a_public_adapter_is_served_as_last_listed_while_its_polls_are_held_back(loader, hub):
    hub.push("org/a", adapter_files())
    version = loader.resolve("org/a", "hub").version
    hub.calls.clear()
    hub.quotas = {("api", None): 0, ("resolvers", None): 0}
    assert [loader.resolve("org/a", "hub").version for _ in range(3)] == [version] * 3
    assert len(hub.calls) == 1


@pytest.mark.parametrize("kind", ["api", "resolvers"])
def test_a_quota_that_resets_soon_is_waited_for(loader, hub, kind):
    class OneRefusal(dict):
        def get(self, quota):
            return 0 if quota[0] == kind and quota not in self else None

    hub.push("org/a", adapter_files())
    hub.quotas, hub.reset_seconds, start = OneRefusal(), 0, time.monotonic()
    assert loader.resolve("org/a", "hub").rank == 4
    assert time.monotonic() - start >= 1
