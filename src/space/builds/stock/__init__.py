"""The templates that come with Space. Each organization builds its own, on first use."""

from importlib.resources import files

from space.builds.requests import BuildRequest, FromDockerfile
from space.model.limits import MAX_READY_TIMEOUT_S
from space.model.shape import ResourceRequest
from space.model.template import INTERPRETER_PORT, INTERPRETER_TEMPLATE

DESCRIPTIONS = {
    "browser": "Headless Chromium, with its DevTools protocol on port 9222",
    INTERPRETER_TEMPLATE: "A code interpreter for Python, bash and JavaScript, with the usual data packages",
    "docker": "Docker with Buildx and Compose",
    "node": "Node.js and npm",
    "python": "Python with pytest, uv, and a compiler for packages that need one",
    "python-data-science": "Python with numpy, pandas, scipy and matplotlib",
}

_RESOURCES = {
    "browser": ResourceRequest(vcpu=2, memory_mib=2048),
    INTERPRETER_TEMPLATE: ResourceRequest(vcpu=2, memory_mib=1024),
    "docker": ResourceRequest(vcpu=2, memory_mib=2048, disk_mib=20_480),
}
_PORTS = {"browser": 9222, INTERPRETER_TEMPLATE: INTERPRETER_PORT}
# Under emulation, installing packages takes many times as long.
_WITHIN_S = 6 * 3600


def request_for(name: str) -> BuildRequest:
    return BuildRequest(
        f"{name}:latest",
        FromDockerfile(_dockerfile(name)),
        resources=_RESOURCES.get(name, ResourceRequest()),
        ready_port=_PORTS.get(name),
        ready_timeout_s=MAX_READY_TIMEOUT_S,
        timeout_s=_WITHIN_S,
    )


def _dockerfile(name: str) -> str:
    text = files(__name__).joinpath(f"{name}.Dockerfile").read_text()
    if "# {packages}\n" in text:
        text = text.replace("# {packages}\n", _installing_packages(name))
    return text.replace("# {interpreter}\n", _writing_interpreter()) if name == INTERPRETER_TEMPLATE else text


def _installing_packages(name: str) -> str:
    """Shell commands that install NAME.txt, which `bin/lock` makes from NAME.in."""
    lock = files(__name__).joinpath(f"{name}.txt").read_text()
    return (
        f"cat >/tmp/packages.txt <<'END_OF_LOCK'\n{lock}END_OF_LOCK\n"
        # pip cannot remove Debian's own copy of a package, so the pinned one goes in front of it.
        "pip install --no-cache-dir --no-compile --ignore-installed --require-hashes --no-deps"
        " -r /tmp/packages.txt\n"
        "rm /tmp/packages.txt\n"
        # pip would also compile the packages' own tests. Like pip, this skips a file that does not compile.
        "python3 -m compileall -qq -x /tests/ /usr/local/lib || true\n"
    )


def _writing_interpreter() -> str:
    """Shell commands that write its sources, since a stock build has no context to copy from."""
    sources = sorted(files(__name__).joinpath("interpreter").iterdir(), key=lambda source: source.name)
    return "".join(
        f"cat >{source.name} <<'END_OF_SOURCE'\n{source.read_text().rstrip()}\nEND_OF_SOURCE\n"
        for source in sources
        if source.name.endswith((".py", ".sh", ".js"))
    )
