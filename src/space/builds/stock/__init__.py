"""The templates that come with Space. Each organization builds its own, on first use."""

from importlib.resources import files

from space.builds.requests import BuildRequest, FromDockerfile
from space.model.limits import MAX_READY_TIMEOUT_S

DESCRIPTIONS = {
    "browser": "Headless Chromium, with its DevTools protocol on port 9222",
    "node": "Node.js and npm",
    "python": "Python with pytest, uv, and a compiler for packages that need one",
    "python-data-science": "Python with numpy, pandas, scipy and matplotlib",
}

_RESOURCES = {"browser": {"vcpu": 2, "memory_mib": 2048}}
_PORTS = {"browser": 9222}
# Under emulation, installing packages takes many times as long.
_WITHIN_S = 6 * 3600


def request_for(name: str) -> BuildRequest:
    return BuildRequest(
        f"{name}:latest",
        FromDockerfile(files(__name__).joinpath(f"{name}.Dockerfile").read_text()),
        resources=_RESOURCES.get(name, {}),
        ready_port=_PORTS.get(name),
        ready_timeout_s=MAX_READY_TIMEOUT_S,
        timeout_s=_WITHIN_S,
    )
