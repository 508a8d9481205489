"""The soak's short form: on the CPU, answers under load are those given alone, and a wrong page id is caught."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .forking import forking_python

SOAK = Path(__file__).parents[1] / "benchmarks" / "soak.py"
# Requests and weights are seeded. Their closest call is 0.002 apart, and rounding moves a logit by 1e-5.
SHORT = ["--shape", "tiny", "--requests", "20", "--thinkers", "3", "--longest-prompt", "300"]
FLAGS = ["--device", "cpu", "--max-num-batched-tokens", "96"]  # so that prompts are chunked

# In every tenth step, one request reads its first block from another's page. Every value there is finite, so nothing
# fails, and only comparing answers can notice.
FAULT = """
from lorax_server.shard.engine import Engine

real_step = Engine.step


def step(engine, step, *rest):
    slots, admitted = engine.slots, [admission.slot for admission in step.admissions]
    chunks = zip(step.chunk_slots, step.chunk_starts)
    block_tokens = engine.limits.pages.block_tokens
    past_first_block = [slot for slot, start in chunks if start >= block_tokens and slot not in admitted]
    if step.id % 10 or len(past_first_block) < 2:
        return real_step(engine, step, *rest)
    victim, other = past_first_block[:2]
    right, slots.pages[0][victim, 0] = slots.pages[0][victim, 0], slots.pages[0][other, 0]
    real_step(engine, step, *rest)
    slots.pages[0][victim, 0] = right


Engine.step = step
"""
# Stands in for Python, and runs the fault before the real shard.
FAULTY_PYTHON = """#!{python} -S
import os
import sys

if "lorax_server.shard" in sys.argv:
    code = sys.argv.index("-c") + 1
    sys.argv[code] = {fault!r} + sys.argv[code]
os.execv({forking!r}, sys.argv)
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("soak")


def soak(work, out, *options, **environment):
    command = [sys.executable, SOAK, *SHORT, *options, "--work", work, "--out", out, "--", *FLAGS]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"} | environment
    )
    assert (out / "soak.json").exists(), done.stdout + done.stderr
    return done, json.loads((out / "soak.json").read_text())


@pytest.fixture(scope="module")
def passing(work, tmp_path_factory):
    return soak(work, tmp_path_factory.mktemp("out"), "--record", work / "record.json", LORAX_PYTHON=forking_python())


def test_answers_under_load_are_those_given_alone(passing):
    done, report = passing
    assert done.returncode == 0, done.stdout
    assert report["differences"] == report["errors"] == []
    assert report["compared_tokens"] > 1000 and report["left_early"] > 0
    assert len(report["counters"]) == 3 and all(report["counters"].values())
    assert report["requests_in_a_step"]["in company"] >= 45


def test_a_wrong_page_id_is_caught_and_so_is_an_answer_unlike_the_record(passing, work, tmp_path):
    record = json.loads((work / "record.json").read_text())
    _, logprobs = record["answers"][7][2]
    logprobs[0] += 0.001
    (tmp_path / "record.json").write_text(json.dumps(record))
    python = tmp_path / "python"
    python.write_text(FAULTY_PYTHON.format(python=sys.executable, fault=FAULT, forking=forking_python()))
    python.chmod(0o755)
    done, report = soak(work, tmp_path, "--against", tmp_path / "record.json", LORAX_PYTHON=str(python))
    assert done.returncode == 1
    changed, *under_load = report["differences"]
    assert changed.startswith("request 7 ") and "against the record: logprob 0 of token 2" in changed
    assert under_load and all("under load" in text for text in under_load) and not report["errors"], done.stdout


def test_speculation_changes_no_answer(work, tmp_path):
    done, report = soak(
        work, tmp_path, "--speculation", "--requests", "9", "--rounds", "1", LORAX_PYTHON=forking_python()
    )
    assert done.returncode == 0, done.stdout
    assert report["differences"] == report["errors"] == []
    assert report["counters"]["drafts accepted"] > 100 and report["counters"]["drafts rejected"] > 10
