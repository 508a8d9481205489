"""The source distribution, which pip builds where it has no wheel."""

import re
import subprocess
import sys
import tarfile

from .conftest import REPOSITORY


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
