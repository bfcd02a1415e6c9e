"""Harbor's command line, and a server whose Docker Hub has the image that the tasks name."""

import gzip
import json
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from space.linux import commands
from tests.harness import e2b, frameworks
from tests.harness.oci import layer, member
from tests.harness.programs import debian_program
from tests.harness.registry import registry
from tests.harness.server import hub_at, installed
from tools.integrations import INTEGRATIONS

TASKS = frameworks.EXAMPLES / "harbor"
IMAGE = "python:3.12-slim"
SPACE = "space.integrations.harbor:SpaceEnvironment"
OFFLINE = {"HARBOR_TELEMETRY": "off", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}

_PACKAGES = """
    asciinema bash coreutils curl dash findutils grep gzip libc-bin ncurses-base procps python3 sed tar tmux
    util-linux
"""


def _layers(server):
    """Debian's Python, with what Terminus would otherwise install."""
    tree = server.image_builder().debian.unpacked("the image of Harbor's tasks", _PACKAGES.split())
    left_out = ["./usr/share/doc", "./usr/share/man", "./usr/share/locale", "./dev", "gconv", "*perl*"]
    argv = ["tar", "--create", *(f"--exclude={each}" for each in left_out), "."]
    added = layer(
        "usr/local/bin/python -> /usr/bin/python3",
        member("tmp/", mode=0o1777),
        "root/",
        "srv/",
        ("etc/passwd", "root:x:0:0::/root:/bin/bash\nnobody:x:65534:65534::/nonexistent:/bin/false\n"),
        ("etc/profile", 'for each in /etc/profile.d/*.sh; do . "$each"; done\n'),
        ("etc/group", "root:x:0:\nnogroup:x:65534:\n"),
    )
    return [gzip.compress(commands.run(argv, cwd=tree, timeout_s=600), compresslevel=1), added]


@contextmanager
def server_with_image(data_dir, directory, lab=None, **settings):
    """In a lab, it has no package mirrors. Outside, it has the host's, to build the template `docker`."""
    with installed(data_dir, runtimes="gvisor", **settings) as server:
        if not lab:
            del server.env["SPACE_PACKAGE_MIRRORS"]
        # A lab has no route out, so all downloads come first.
        server.cli("setup")
        frameworks.installed(INTEGRATIONS["harbor"])
        debian_program("docker-registry", "usr/bin/docker-registry")
        layers = _layers(server)
        with lab.host.entered() if lab else nullcontext(), registry(directory) as hub:
            hub.push(f"library/{IMAGE}", layers, {"config": {"Cmd": ["python"]}})
            server.configure(trusted_registries=hub.host, registry_aliases=hub_at(hub.host))
            server.up()
            yield server


@dataclass
class Trial:
    directory: Path

    def __post_init__(self):
        result = json.loads((self.directory / "result.json").read_text())
        self.task = result["task_name"]
        self.error = result["exception_info"]
        self.reward = result["verifier_result"] and result["verifier_result"]["rewards"]["reward"]

    def read(self, name):
        return (self.directory / name).read_text()


class Harbor:
    """`environment` is `space` for the integration, or `e2b` for Harbor's own, pointed at the server."""

    def __init__(self, framework, server, environment, job="job"):
        self.framework = framework
        self.job = framework.home / "jobs" / job
        self._env = OFFLINE | {"PYTHONPATH": str(framework.integration.tests / "inside")}
        self._options = ["run", "--job-name", job, "--quiet", "--yes"]
        if environment == "e2b":
            self._env |= {
                name: url for name, url in e2b.environment(server).items() if name.startswith("E2B_")
            }
            self._options += ["--env", "e2b"]
        else:
            self._options += ["--env", SPACE]

    def spawn(self, *options, **more):
        return self.framework.spawn("harbor", *self._options, *options, env=self._env, **more)

    def run(self, *options, env=None):
        """Runs a job, and returns its trials."""
        self.framework.run("harbor", *self._options, *options, env=self._env | (env or {}))
        trials = [Trial(path.parent) for path in sorted(self.job.glob("*/result.json"))]
        for trial in trials:
            print(trial.directory, trial.reward, (trial.error or {}).get("exception_traceback", ""))
        return trials


def write_task(directory, files):
    """`files` maps names to texts. It needs only task.toml, and the solution and test that matter."""
    defaults = {"instruction.md": "Do it.", "solution/solve.sh": "", "tests/test.sh": ""}
    for name, text in (defaults | files).items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/bash\n{text}" if name.endswith(".sh") else text)
    (directory / "environment").mkdir(exist_ok=True)
    return directory
