"""The source distribution, which pip builds where it has no wheel, and the notices that every package carries."""

import re
import subprocess
import sys
import tarfile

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
