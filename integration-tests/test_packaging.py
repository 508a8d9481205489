"""The source distribution, which pip builds where it has no wheel, and the notices that every package carries."""

import re
import runpy
import subprocess
import sys
import tarfile

import pytest

from .conftest import REPOSITORY

NOTICES = "THIRD-PARTY-NOTICES.txt"


def test_the_sdist_holds_all_that_the_image_builds_its_wheel_from(tmp_path):
    """heavy/test_installing.py sees that this is enough."""
    subprocess.run([sys.executable, "-m", "maturin", "sdist", "--out", tmp_path], cwd=REPOSITORY, check=True)
    [sdist] = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}

    kept = re.findall(r"^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.MULTILINE)
    paths = [path for name in kept for path in (REPOSITORY / name, *(REPOSITORY / name).rglob("*"))]
    needed = {str(it.relative_to(REPOSITORY)) for it in paths if it.is_file() and "__pycache__" not in it.parts}
    assert held - {"PKG-INFO"} == needed
    assert NOTICES in held


def crates(*arguments):
    """The name and version of each crate that is not ours."""
    command = ["cargo", "tree", "--locked", "--package", "lorax-launcher", "--prefix", "none", *arguments]
    found = re.findall(r"^(\S+) v(\S+)", subprocess.check_output(command, cwd=REPOSITORY, text=True), re.MULTILINE)
    return {(name, version) for name, version in found if not name.startswith("lorax-")}


def test_the_notices_quote_terms_and_no_code():
    assert re.findall(r"^(?:use \S+;|pub\b|#include|#!?\[).*", (REPOSITORY / NOTICES).read_text(), re.MULTILINE) == []


def test_the_notices_cover_the_crates_and_the_swagger_ui_that_are_built_in():
    notices = (REPOSITORY / NOTICES).read_text()
    named = set(re.findall(r"^crate (\S+) ([^\s,]+)$", notices, re.MULTILINE))
    locked = set(re.findall(r'name = "(.*)"\nversion = "(.*)"', (REPOSITORY / "Cargo.lock").read_text()))
    assert crates("--edges", "normal") <= named <= locked, "run `make notices`"
    [version] = [version for name, version in locked if name == "utoipa-swagger-ui-vendored"]
    assert f"from utoipa-swagger-ui-vendored {version}\n" in notices, "run `make notices`"


@pytest.mark.parametrize(
    ("package", "line", "terms"),
    [
        ("react", "Copyright (c) Facebook, Inc. and its affiliates.", "Permission is hereby granted"),
        ("normalize.css", "Nicolas Gallagher", "Permission is hereby granted"),
        ("highlight.js", "Copyright (c) 2006, Ivan Sagalaev.", "Neither the name of the copyright holder"),
        ("apg-lite", "Lowell D. Thomas", "Redistributions in binary form"),
        ("inherits", "Isaac Z. Schlueter", "Permission to use, copy, modify"),
        ("swagger-client", "SmartBear Software Inc.", "Apache License 2.0"),
    ],
)
def test_the_notices_give_the_copyright_and_the_terms_of_what_swagger_ui_bundles(package, line, terms):
    entry = rf"^{re.escape(package)} \S+\n(?:    .*\n)*    .*{re.escape(line)}"
    [section] = [it for it in (REPOSITORY / NOTICES).read_text().split("=" * 80) if re.search(entry, it, re.MULTILINE)]
    assert terms in section


@pytest.mark.parametrize("package", [("left-pad", "1.3.0", "MIT"), ("react", "99.0.0", "ISC")])
def test_no_notices_are_written_for_a_new_npm_package_or_licence_until_it_is_recorded(package):
    npm_notices = runpy.run_path(str(REPOSITORY / "notices/generate.py"))["npm_notices"]
    with pytest.raises(SystemExit, match=rf"notices/npm\.json.*\n  {' '.join(package)}$"):
        list(npm_notices({package, ("redux", "5.0.1", "MIT"), ("@types/new", "1.0.0", "MIT"), ("new", "1", "0BSD")}))
