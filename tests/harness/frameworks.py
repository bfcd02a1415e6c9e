"""Each agent framework in an environment of its own, which reaches a local server and nothing else."""

import os
import socketserver
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from space.linux import files
from tests.harness import conda
from tests.harness.cache import host_cache
from tools import ROOT

EXAMPLES = ROOT / "examples/integrations"
_ENVIRONMENTS = ROOT / "build/integrations"
_INHERITED = ("PATH", "TMPDIR")


def installed(integration):
    """Returns a virtual environment with the integration's lock file and this checkout installed.

    It belongs to the checkout. Only uv's cache, from which the packages are hard links, is shared.
    """
    target, python = _ENVIRONMENTS / integration.name, _interpreter(integration)
    stamp, inputs = target / "inputs", "\n".join([str(ROOT), str(python), integration.lock.read_text()])
    install = ["pip", "install", "--python", target, "--no-deps"]
    _ENVIRONMENTS.mkdir(parents=True, exist_ok=True)
    with files.locked(target.with_suffix(".lock")):
        if not (stamp.exists() and stamp.read_text() == inputs and (target / "bin/python").exists()):
            files.remove(target)
            _uv("venv", "--no-project", "--python", python, target)
            _uv(*install, "--require-hashes", "--requirements", integration.lock)
            stamp.write_text(inputs)
        # uv does nothing here unless pyproject.toml, and so perhaps an entry point, has changed.
        _uv(*install, "--no-build-isolation", "--editable", ROOT)
    return target


def _interpreter(integration):
    if integration.python == "3.11":  # The oldest that Space supports, so the project's own will do.
        return Path(sys.executable).resolve()
    return conda.installed(host_cache(), f"python-{integration.python}") / "bin/python"


def _uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", "--no-python-downloads", *arguments], check=True)


@dataclass
class Outcomes:
    """The names of a pytest run's tests, with their parameters and without their file or class."""

    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Also those that were expected to fail."""

    def assert_all_passed(self, count=None):
        assert (self.failed, self.skipped) == ([], [])
        assert self.passed
        assert count in (None, len(self.passed))


class Framework:
    def __init__(self, integration, server, home, proxy_url):
        self.integration = integration
        self.prefix = installed(integration)
        self.home = home
        """The home directory of its programs, and where they run unless `cwd` is given."""
        self.env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        """Their whole environment: none of the developer's keys for model services is in it."""
        self.env |= {"HOME": str(home), "LANG": "C.UTF-8", "PATH": f"{self.prefix}/bin:{self.env['PATH']}"}
        self.env |= {"SPACE_API_URL": server.url, "SPACE_API_KEY": server.api_key}
        proxies = {"http_proxy": proxy_url, "https_proxy": proxy_url, "no_proxy": "127.0.0.1,localhost"}
        self.env |= proxies | {name.upper(): value for name, value in proxies.items()}

    def spawn(self, program, *arguments, env=None, **options):
        """Starts one of the environment's programs, such as `python`. `env` adds to `self.env`."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.home, "text": True, "errors": "replace"} | pipes | options
        argv = [self.prefix / "bin" / program, *arguments]
        return subprocess.Popen(argv, env=self.env | (env or {}), **options)

    def run(self, program, *arguments, check=True, **options):
        with self.spawn(program, *arguments, **options) as process:
            try:
                stdout, stderr = process.communicate()
            finally:
                process.kill()  # Or a test's timeout would wait for it.
        print(stdout, stderr, sep="\n")
        assert not check or process.returncode == 0, f"{program} exited with {process.returncode}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def example(self, name, *arguments, **options):
        """Runs a file of examples/integrations/, and returns what it printed."""
        return self.run("python", EXAMPLES / name, *arguments, **options).stdout

    def pytest(self, *arguments, env=None):
        """Runs pytest in the integration's folder `inside`, whose own conftest.py and pytest.ini apply."""
        inside = self.integration.tests / "inside"
        options = ["-q", "-ra", "--tb=short", "--timeout=480", "-p", "no:cacheprovider"]
        options += ["--rootdir", inside, "--confcutdir", inside]
        options += ["--config-file", next(inside.glob("pytest.ini"), os.devnull)]
        with tempfile.TemporaryDirectory() as scratch:
            options += [f"--junit-xml={scratch}/report.xml", f"--basetemp={scratch}/tests"]
            done = self.run("pytest", *options, *arguments, cwd=inside, env=env, check=False)
            assert done.returncode in (0, 1), "pytest could not run the tests"
            return _outcomes_in(Path(scratch, "report.xml"))


def _outcomes_in(report):
    outcomes = Outcomes()
    for case in ElementTree.parse(report).iter("testcase"):
        details = {child.tag for child in case}
        if details & {"failure", "error"}:
            outcomes.failed.append(case.get("name"))
        else:
            (outcomes.skipped if "skipped" in details else outcomes.passed).append(case.get("name"))
    return outcomes


@contextmanager
def refusing_proxy():
    """Yields the URL of a proxy that forwards nothing, and a list of the request lines that it gets."""
    requests = []

    class Refusal(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline(1000).decode(errors="replace").strip())
            self.wfile.write(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusal) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", requests
        finally:
            proxy.shutdown()
