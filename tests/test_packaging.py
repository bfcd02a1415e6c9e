"""Space works when it is installed, with no checkout in sight."""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[1]

pytestmark = pytest.mark.slow


def run(*argv, cwd=None):
    subprocess.run(argv, cwd=cwd, check=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, committed."""
    copy = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", copy / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    run("git", "init", "-q", cwd=copy)
    run("git", "add", ".", cwd=copy)
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "Copy", cwd=copy)
    return copy


def test_an_installed_space_runs_a_command(repository, own_server, tmp_path):
    """Installing from git builds this same wheel, so one test covers both ways."""
    pip = (sys.executable, "-m", "pip", "-q")
    run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{repository.as_uri()}")
    [package] = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    done = own_server.cli("run", "--", "python3", "-c", "print(6*7)", program=[tmp_path / "venv/bin/space"])
    assert done.stdout == "42\n"
    assert "admin" in own_server.cli("whoami", program=[tmp_path / "venv/bin/space-admin-cli"]).stdout
    for name in ("", "main.js", "css/theme.css", "xterm/xterm.js"):
        url = f"{own_server.installation.url_file.read_text()}/console/{name}"
        assert httpx.get(url, trust_env=False, timeout=None).status_code == 200
    own_server.down()
