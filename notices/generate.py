"""Writes THIRD-PARTY-NOTICES.txt, for the code of others that is built into the binary. `make notices` runs it."""

import json
import re
import subprocess
import sys
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).parent.parent
MANIFEST = ["--manifest-path", str(ROOT / "launcher/Cargo.toml"), "--locked"]
SWAGGER_CRATE = "utoipa-swagger-ui-vendored"
# cargo-about finds the texts for a crate's declared licence. These files cover what the crate has copied.
FURTHER_NOTICE = re.compile(r"(.*/LICEN[CS]E|NOTICE|COPYRIGHT|LICEN[CS]E-THIRD-PARTY|LICENSE\.md)[^/]*")
SOURCE_SUFFIXES = (".rs", ".c", ".h")
COMMENT = re.compile(r"/\*.*?\*/|(?:^//[^\n]*\n?)+", re.DOTALL | re.MULTILINE)
NPM_NOTICES = "notices/npm.json"
ASK_NO_NOTICE = ("0BSD", "CC0-1.0", "Unlicense")
STYLE_BANNER = re.compile(r"/\*! (\S+) v(\S+) \| (\S+) License")
PREFACE = """\
Third-party notices

The lorax-launcher binary holds the software below, under the terms that follow each list of names. `make notices`
writes this file. Python packages are installed separately, and each brings its own notices.

The binary also holds Rust's standard library, which is copyright The Rust Project Contributors, and is used under the
Apache License 2.0, whose text is below.
"""

Notice = tuple[str, str]  # what it covers, and its text
Package = tuple[str, str, str]  # its name, its version, and the licence that it declares, if any


def terms_in(source: str) -> str:
    """cargo-about gives all of a source file whose comments hold a licence."""
    return "\n".join(it for it in COMMENT.findall(source) if re.search("Copyright|Permission", it))


def crate_notices(cargo_about: str) -> Iterator[Notice]:
    settings = ["--config", str(ROOT / "notices/about.toml"), "--format", "json", "--offline", "--fail"]
    found = json.loads(subprocess.check_output([cargo_about, "generate", *MANIFEST, *settings]))
    folders = {}
    for licence in found["licenses"]:
        in_source = (licence["source_path"] or "").endswith(SOURCE_SUFFIXES)
        text = terms_in(licence["text"]) if in_source else licence["text"]
        for crate in (user["crate"] for user in licence["used_by"]):
            name = f"crate {crate['name']} {crate['version']}"
            folders[name] = Path(crate["manifest_path"]).parent
            yield name, text
    for name, folder in folders.items():
        for file in sorted(folder.rglob("*")):
            if file.is_file() and FURTHER_NOTICE.fullmatch(path := file.relative_to(folder).as_posix()):
                yield f"{name}, {path}", file.read_text()


def npm_notices(packages: set[Package]) -> Iterator[Notice]:
    """For each licence: its packages, their copyright lines or NOTICE, and then its text."""
    recorded = json.loads((ROOT / NPM_NOTICES).read_text())
    needed = {
        (name, version, declared)
        for name, version, declared in packages
        if declared not in ASK_NO_NOTICE and not any(fnmatchcase(name, it) for it in recorded["not bundled"])
    }
    missing = set(needed)
    for licence, terms in recorded["licences"].items():
        entries = []
        for pattern, lines in terms["packages"].items():
            found = sorted(it for it in needed if fnmatchcase(it[0], pattern) and (licence in it[2] or not it[2]))
            missing.difference_update(found)
            if found:
                entries += [f"{name} {version}" for name, version, _ in found] + [f"    {line}" for line in lines]
        if entries:
            yield licence, "\n".join([*entries, "", *terms["text"]])
    if missing:
        names = "".join(f"\n  {' '.join(it)}" for it in sorted(missing))
        sys.exit(f"Add the copyright lines or the NOTICE of these packages to {NPM_NOTICES}, by licence:{names}")


def swagger_notices() -> Iterator[Notice]:
    """router/build.rs takes the page at /docs from this crate's archive, so cargo-about does not see it."""
    packages = json.loads(subprocess.check_output(["cargo", "metadata", "--format-version=1", *MANIFEST]))["packages"]
    [crate] = [it for it in packages if it["name"] == SWAGGER_CRATE]
    [archive] = Path(crate["manifest_path"]).parent.glob("res/*.zip")
    [source] = zipfile.Path(archive).iterdir()
    name = f"{source.name}, from {SWAGGER_CRATE} {crate['version']}"
    yield name, (source / "NOTICE").read_text() + (source / "LICENSE").read_text()

    locked = json.loads((source / "package-lock.json").read_text())["packages"]
    bundled = {
        (path.rpartition("node_modules/")[2], it["version"], it.get("license", ""))
        for path, it in locked.items()
        if path and not it.get("dev")
    }
    bundled.update(STYLE_BANNER.findall((source / "dist/swagger-ui.css").read_text()))
    for licence, text in npm_notices(bundled):
        yield f"npm packages that {source.name} may have bundled, under {licence}", text


def main() -> None:
    covered = defaultdict(set)
    for name, text in (*crate_notices(sys.argv[1]), *swagger_notices()):
        covered["\n".join(line.rstrip() for line in text.splitlines()).strip("\n")].add(name)
    sections = sorted("\n".join([*sorted(names), "-" * 80, text, ""]) for text, names in covered.items())
    (ROOT / "THIRD-PARTY-NOTICES.txt").write_text(f"\n{'=' * 80}\n".join([PREFACE, *sections]))


if __name__ == "__main__":
    main()
