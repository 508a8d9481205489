"""Reads the Markdown pages as a user does: their links, their headings and their examples."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.token import Token

from .harness import launcher_path

ROOT = Path(__file__).parent.parent
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/*.md", "clients/python/*.md", "examples/*.md", "benchmarks/*.md")
    for path in sorted(ROOT.glob(pattern))
]
ADDRESS = re.compile(r"(http://)?localhost:3000")

# The first pattern that matches a command gives its kind.
KINDS = {
    "make": r"make \S+ +#",  # test_manual.py sees that the targets exist
    "request": r"curl ",  # test_manual.py
    "tool": r"lorax-launcher (doctor|inspect|bench|run-batch)\b|python examples/",  # heavy/test_manual_commands.py
    "kernels": r"python benchmarks/forward",  # it has no form for a CPU
    "gpu": r"lorax-launcher .*--num-shard|(\w+=\S+ )*python benchmarks/",  # test_benchmark.py and test_soak.py
    "server": r"lorax-launcher ",  # heavy/test_manual_commands.py
    "build": r"pip |cargo bench ",  # release builds, too slow to run; see heavy/test_installing.py
}
NEED_A_CLOUD = ("docs/deployment.md", "docs/replicas.md")


@dataclass(frozen=True)
class Command:
    page: str
    text: str
    shown: str | None  # what the page says that it prints

    @property
    def kind(self) -> str | None:
        return next((kind for kind, pattern in KINDS.items() if re.match(pattern, self.text)), None)

    def run(self, url: str, more: str = "", cwd: Path = ROOT, **variables: str) -> str:
        """What it prints, with the server at `url` and `more` arguments. It must succeed, as must its request."""
        command = ADDRESS.sub(url, self.text.split("  # ")[0])
        script = f'curl() {{ command curl --fail-with-body --no-progress-meter "$@"; }}; {command} {more}'
        path = os.pathsep.join([str(launcher_path().parent), str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1"} | variables
        done = subprocess.run(["bash", "-uc", script], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{self.page}: {self.text}\n{done.stdout}{done.stderr}"
        return done.stdout


def parse(page: str) -> list[Token]:
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def spans(page: str) -> list[Token]:
    return [span for token in parse(page) for span in token.children or ()]


def links(page: str) -> list[str]:
    return [str(it.attrGet("href") or it.attrGet("src")) for it in spans(page) if it.type in ("link_open", "image")]


def anchors(page: str) -> set[str]:
    """As GitHub makes them: a heading that comes again gets a number."""
    found = []
    for opening, heading in pairwise(parse(page)):
        if opening.type == "heading_open":
            found.append(re.sub(r"[^\w -]", "", heading.content.lower()).replace(" ", "-"))
    return {f"{name}-{n}" if (n := found[:at].count(name)) else name for at, name in enumerate(found)}


def blocks(page: str, language: str) -> list[str]:
    return [token.content for token in parse(page) if token.type == "fence" and token.info == language]


def commands(kind: str | None) -> list[Command]:
    """In the pages' order."""
    return [it for page in PAGES if page not in NEED_A_CLOUD for it in commands_of(page) if it.kind == kind]


def commands_of(page: str) -> Iterator[Command]:
    """A `console` block holds one command and its output. A `json` block right after a `sh` one is its output."""
    tokens = parse(page)
    for token, after in zip(tokens, [*tokens[1:], None], strict=True):
        if token.info == "console":
            yield Command(page, *token.content.removeprefix("$ ").split("\n", 1))
        elif token.info == "sh":
            shown = after.content if after and after.info == "json" else None
            yield from (Command(page, text, shown) for text in split_script(token.content))


def split_script(script: str) -> Iterator[str]:
    command = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # a quotation goes on
            continue
        if words:
            yield command.strip()
        command = ""
    assert not command, f"a quotation never ends: {command}"
