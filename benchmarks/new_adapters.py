"""The scenario in which many adapters that the server has never seen are asked for at once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median

from reference import EVERY_MIX, Adapter
from result import Result
from session import Session


def unseen_copies(run: Session) -> list[Adapter]:
    """The ranks of every mix's adapters, with other weights."""
    names = run.unseen(0, len(EVERY_MIX))
    return [replace(unseen, rank=adapter.rank) for unseen, adapter in zip(names, EVERY_MIX, strict=True)]


def new_adapters(run: Session) -> Iterator[Result]:
    server, adapters = run.server(), unseen_copies(run)
    requests = [run.request(adapter, 8, 1) for adapter in adapters]
    with ThreadPoolExecutor(len(requests)) as pool:
        events = list(pool.map(server.client.first_token, requests))
    began = min(event.sent for event in events)
    waits = sorted(event.arrived - began for event in events)
    size = sum(map(run.workspace.elements, adapters)) * server.element_bytes
    name = f"answer of {len(adapters)} new adapters at once"
    yield Result(f"First {name}", waits[0], " s", 0.3, detail=f"they hold {size / 1e9:.1f} GB")
    yield Result(f"Last {name}", waits[-1], " s", 3.5, detail=f"the median came at {median(waits):.2f} s")
