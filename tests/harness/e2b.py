"""E2B's own Python SDKs, each in an environment of its own, pointed at a local server and nowhere else."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.harness.cache import host_cache

SUITE = Path(__file__).parents[1] / "e2b" / "python"
"""The lock files, and the tests that run inside those environments."""

_URLS = ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")


def python_of(sdk):
    """The interpreter that has the "old" or the "new" SDK."""
    lock = SUITE / f"{sdk}.txt"

    def install(target):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", target], check=True)
        pip = [sys.executable, "-m", "pip", "--python", target / "bin/python"]
        subprocess.run([*pip, "install", "-qq", "--require-hashes", "--no-deps", "-r", lock], check=True)

    inputs = [lock.read_text(), sys.version, os.path.realpath(sys.executable)]
    cache = host_cache()
    return cache.get(f"download-e2b-{sdk}", inputs, f"Installing the {sdk} E2B SDK", install) / "bin/python"


def environment(server):
    """The whole environment of a process that uses an SDK, which falls back on E2B's service for any gap."""
    printed = json.loads(server.cli("env", "--json").stdout)
    ours = {name: printed[name] for name in (*_URLS, "E2B_DOMAIN", "E2B_API_KEY")}
    for url in [*(ours[name] for name in _URLS), f"//{ours['E2B_DOMAIN']}"]:
        assert urlsplit(url).hostname in ("127.0.0.1", "localhost"), url
        assert urlsplit(url).port == urlsplit(server.url).port, url
    return ours | {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("E2B_", "PYTEST_", "PYTHON")) and not name.lower().endswith("_proxy")
    }


def run_tests(sdk, style, module, env):
    """Runs one module of `SUITE`, in the "sync" or the "async" style."""
    done = subprocess.run(
        [python_of(sdk), "-P", "-m", "pytest", f"test_{module}.py"],
        cwd=SUITE,
        env=env | {"SDK_STYLE": style},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    print(done.stdout)
    assert done.returncode == 0, done.stdout.splitlines()[-1:]
    assert re.search(r"\b[1-9]\d* passed", done.stdout), "every test was skipped"
