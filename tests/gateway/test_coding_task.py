"""The example of a coding task, on a real project that the lab serves by git."""

import shutil
import subprocess
import sys

import pytest

from tests.harness.cache import host_cache
from tools import ROOT

# The project's source, and what builds it.
_PINS = """
--no-binary idna
idna==3.10 --hash=sha256:12f65c9b470abda6dc35cf8e63cc574b1c52b11df2c86030af0ac09b01b13ea9
flit_core==3.12.0 --hash=sha256:e7a0304069ea895172e3c7bb703292e992c5d1555dd1233ab7b5621b5b69e62c
"""


def download(target):
    target.mkdir()
    (pins := target / "pins.txt").write_text(_PINS)
    pip = [sys.executable, "-m", "pip", "download", "-qq", "--require-hashes", "--no-deps"]
    subprocess.run([*pip, "--requirement", pins, "--dest", target], check=True)


@pytest.fixture(scope="module")
def urls(shared_lab):
    """Of the repository and of a package index. It downloads them first, outside the lab."""
    fetched = host_cache().get("download-idna-source", [_PINS], "Downloading idna's source", download)
    (repository := shared_lab.directory / "git/idna").mkdir(parents=True)
    script = """
        tar --extract --strip-components=1 --no-same-owner --file "$0"
        git init --quiet; git add .
        git -c user.name=t -c user.email=t@example.com commit --quiet --message 3.10; git tag v3.10
    """
    subprocess.run(["sh", "-ec", script, fetched / "idna-3.10.tar.gz"], cwd=repository, check=True)
    (index := shared_lab.directory / "files/backends/flit-core").mkdir(parents=True)
    shutil.copy(wheel := next(fetched.glob("*.whl")), index)
    (index / "index.html").write_text(f'<a href="{wheel.name}">flit_core</a>')
    return "https://allowed.test/git/idna/.git", "https://other.test/backends"


def test_a_real_project_is_cloned_installed_tested_edited_and_forked(urls, lab, server):
    printed = server.cli(program=(sys.executable, ROOT / "examples/coding_task.py", *urls)).stdout
    assert printed.splitlines() == [
        "installed: /home/user/project/idna/__init__.py",
        "as cloned: passes",
        "edited: idna/core.py",
        "with the edit: fails test_encode, test_valid_label_length",
        "in a fork without it: passes",
    ]
    assert lab.hosts_requested() == {"allowed.test", "other.test"}
    assert server.client.list() == []
