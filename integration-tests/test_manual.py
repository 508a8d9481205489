"""The README and the manual: every link leads somewhere, and every request and Python example works as written."""

import json
import re
import shlex
import subprocess
from urllib.parse import unquote, urlsplit

import pytest

from .conftest import SMOL
from .harness import serve, wait_for
from .manual import ADDRESS, PAGES, ROOT, anchors, blocks, commands, links, spans

ADMIN_KEY = "an-admin-key"
REQUESTS = commands("request")
QUOTES_SOURCE = "CONTRIBUTING.md"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """As `make serve` starts it, with the updates that some pages turn on."""
    show = ["make", "--dry-run", "--no-print-directory", "--assume-old=install", "serve", "ARGS="]
    _exec, _launcher, *flags = shlex.split(subprocess.check_output(show, cwd=ROOT, text=True).replace("\\\n", ""))
    flags += ["--allow-adapter-updates", "--admin-key", ADMIN_KEY, "--state-dir", tmp_path_factory.mktemp("state")]
    flags += ["--json-output", "--pool-memory", "256MiB", "--host-cache-size", "64MiB"]
    with serve(SMOL, tmp_path_factory.mktemp("cache"), *flags, cwd=ROOT) as running:
        yield running


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in map(urlsplit, links(page)):
        if not link.scheme:
            target = ((ROOT / page).parent / unquote(link.path)).resolve() if link.path else ROOT / page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - set(links("README.md")) == {"README.md"}


def test_each_make_target_that_is_named_exists():
    code = [span.content for page in PAGES for span in spans(page) if span.type == "code_inline"]
    code += [block for page in PAGES for block in blocks(page, "sh")]
    named = set(re.findall(r"^make ([\w-]+)", "\n".join(code), re.MULTILINE))
    assert {"serve", "test"} <= named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


def test_no_command_escapes_the_tests():
    assert commands(None) == [], "give each a kind in manual.py"


def test_quoted_source_is_the_source():
    [quoted] = blocks(QUOTES_SOURCE, "python")
    assert quoted in (ROOT / "server/lorax_server/model/families/llama.py").read_text()


@pytest.mark.parametrize("page", sorted({request.page for request in REQUESTS}))
def test_the_requests_succeed_and_answer_as_shown(server, page):
    for request in (it for it in REQUESTS if it.page == page):
        answer = request.run(server.url, ADMIN_KEY=ADMIN_KEY)
        assert answer and '"error"' not in answer  # a stream can fail after its status
        assert request.shown is None or answer == request.shown.strip()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != QUOTES_SOURCE])
def test_the_python_examples_run_one_after_another(server, page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("ADMIN_KEY", ADMIN_KEY)
    exec(ADDRESS.sub(server.url, "\n".join(blocks(page, "python"))), {})
    assert capsys.readouterr().out.startswith("Arr")


def test_the_example_adapters_answer_as_their_table_says(server):
    page = (ROOT / "examples/README.md").read_text()
    [question] = re.findall(r'"(.*)" \|\n\|-', page)
    rows = dict(re.findall(r"^\| `(adapters/\w+)` .*\| `?(.*?)`? \|$", page, re.MULTILINE))
    asked = {"apply_chat_template": True, "max_new_tokens": 48}
    answers = {it: server.generate(question, adapter_id=f"./examples/{it}", **asked)["generated_text"] for it in rows}
    assert answers == rows and len(rows) == 2


def test_a_log_line_has_the_fields_that_are_shown(server):
    [shown] = map(json.loads, blocks("docs/metrics.md", "json"))
    body = {"inputs": "Hello", "parameters": {"adapter_id": "./examples/adapters/json", "max_new_tokens": 2}}
    server.http.post("/generate", json=body, headers={"x-request-id": shown["request_id"]})
    wait_for(lambda: shown["request_id"] in server.output, 30, server)
    [line] = [json.loads(line) for line in server.output.splitlines() if shown["request_id"] in line]
    assert line.keys() == shown.keys()
    assert all(line[name] == shown[name] for name in ("level", "message", "route", "outcome", "target"))
