"""Builds and installs the two distributions, with no checkout in sight."""

import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "-q")
UV = (sys.executable, "-m", "uv", "--no-python-downloads")
MAX_CLIENT_DISTRIBUTIONS = 15


def run(*argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(directory):
    """A git repository of the working tree as it stands."""
    for name in ("src", "sdk/python"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    run("git", "init", "-q", cwd=directory)
    run("git", "add", ".", cwd=directory)
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-qm", "Copy", cwd=directory)
    return directory


def wheel_of(source, directory):
    """The wheel that `pip install SOURCE` would build and install."""
    run(*PIP, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", directory, source)
    [wheel] = directory.glob("*.whl")
    return wheel


class Environment:
    """A new virtual environment, without even pip."""

    def __init__(self, directory):
        run(sys.executable, "-m", "venv", "--without-pip", directory)
        self.directory = directory
        self.python, self.space = directory / "bin/python", directory / "bin/space"

    def pip(self, *arguments):
        return run(*PIP, "--python", self.python, *arguments)

    def install(self, *arguments):
        self.pip("install", "--no-compile", *arguments)

    def versions(self):
        found = distributions(path=list(map(str, self.directory.glob("lib/*/site-packages"))))
        return {each.name: each.version for each in found}

    def modules(self):
        """Space's own that are installed."""
        [package] = self.directory.glob("lib/*/site-packages/space")
        return {path.relative_to(package).as_posix() for path in package.rglob("*.py")}
