"""Runs before runc starts a container, a build step or an `exec`, and adapts it to the sandbox.

Its arguments are the real runc and that one's arguments. As a hook, they are `--take-back` and a bundle.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from space.guest.docker import CGROUP_PARENT, trust
from space.guest.trust import ANCHORS, BUNDLE, VARIABLES

Json = dict[str, Any]

_TAKE_BACK = "--take-back"
_LOAN = "space-loan.json"
_PYTHON = ["/.space/lib/loader", "--library-path", "/.space/lib", "/.space/bin/interpreter", "-I", "-S"]
_NO_EXEC = (
    "this sandbox's gVisor is too old to run a second command in a container, as `docker exec` and health "
    "checks do. Use a virtual machine, or have the server's operator install gVisor 20250707 or later"
)


def main(runc: str, *arguments: str) -> None:
    if "exec" in arguments and (process := option(arguments, "--process")):
        if os.environ.get("SPACE_LACKS_EXEC"):  # From the script that starts dockerd.
            _refuse(_NO_EXEC, option(arguments, "--log"))
        if Path(_LOAN).exists():  # containerd runs it in the container's bundle.
            with _editing(Path(process)) as settings:
                add_variables(settings)
    elif bundle := option(arguments, "--bundle"):
        _prepare(Path(bundle), is_detached="create" in arguments)
        if "run" in arguments:  # BuildKit takes the step's files before it has runc call any hook.
            status = os.waitpid(os.posix_spawn(runc, [runc, *arguments], os.environ), 0)[1]
            _take_back(Path(bundle))
            sys.exit(code if (code := os.waitstatus_to_exitcode(status)) >= 0 else 128 - code)
    os.execv(runc, [runc, *arguments])


def option(arguments: tuple[str, ...], name: str) -> str | None:
    return arguments[arguments.index(name) + 1] if name in arguments[:-1] else None


def add_variables(process: Json) -> None:
    given = process.get("env") or []
    names = {variable.partition("=")[0] for variable in given}
    process["env"] = [*given, *(f"{name}={value}" for name, value in VARIABLES.items() if name not in names)]


def within_workload(cgroup: str) -> str:
    """A container may name a parent of its own."""
    path = PurePosixPath(os.path.normpath(f"/{cgroup.lstrip('/')}"))
    return str(path) if path.is_relative_to(CGROUP_PARENT) else f"{CGROUP_PARENT}{path}"


def _prepare(bundle: Path, is_detached: bool) -> None:
    with _editing(bundle / "config.json") as config:
        config["linux"]["cgroupsPath"] = within_workload(config["linux"].get("cgroupsPath") or bundle.name)
        if os.environ.get("SPACE_USES_CRUN"):
            from space.guest.docker import crun  # Here, since ctypes is slow to load.

            crun.adapt(config)
        root = bundle / config["root"]["path"]
        try:
            certificate, authorities = Path(ANCHORS[0]).read_bytes(), Path(BUNDLE).read_bytes()
            with _inside(root):
                made = trust.lend(certificate, authorities)
        except OSError:  # Its files are read-only, as those of a Dockerfile's frontend are.
            return
        loan = {"root": str(root), "certificate": certificate.decode(), "made": made}
        (bundle / _LOAN).write_text(json.dumps(loan))
        add_variables(config["process"])
        if is_detached:
            argv = [*_PYTHON, "-m", "space.guest.docker.runc", _TAKE_BACK, str(bundle)]
            hooks = config["hooks"] = config.get("hooks") or {}
            hooks["poststop"] = [*(hooks.get("poststop") or []), {"path": argv[0], "args": argv}]


def _take_back(bundle: Path) -> None:
    with suppress(FileNotFoundError):
        loan = json.loads((bundle / _LOAN).read_bytes())
        with _inside(Path(loan["root"])):
            trust.take_back(loan["certificate"].encode(), loan["made"])


@contextmanager
def _editing(path: Path) -> Iterator[Json]:
    yield (document := json.loads(path.read_bytes()))
    path.write_text(json.dumps(document))


@contextmanager
def _inside(root: Path) -> Iterator[None]:
    """Makes `root` the root directory for a moment. No module can be imported meanwhile."""
    outer_root, directory = (os.open(path, os.O_RDONLY | os.O_DIRECTORY) for path in ("/", "."))
    os.chroot(root)
    try:
        os.chdir("/")
        yield
    finally:
        os.fchdir(outer_root)
        os.chroot(".")
        os.fchdir(directory)


def _refuse(message: str, log: str | None) -> NoReturn:
    if log:  # containerd reports the last error in it.
        with Path(log).open("a") as file:
            print(json.dumps({"level": "error", "msg": message}), file=file)
    sys.exit(1 if log else message)


if __name__ == "__main__":
    if sys.argv[1] == _TAKE_BACK:
        _take_back(Path(sys.argv[2]))
    else:
        main(*sys.argv[1:])
