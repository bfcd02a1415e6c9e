"""The processes that make up a running installation, and how each is confined."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl

import space
from space.host import postgres
from space.host.accounts import API_USER, account
from space.installation import Installation
from space.linux import commands, files
from space.linux.jail import Jail, as_user
from space.linux.processes import ProcessId
from space.model.credentials import Credential, fingerprint
from space.model.errors import HostError
from space.settings import Settings

# In the order in which they stop. SIGINT is PostgreSQL's fast, clean shutdown.
STOP_SIGNALS = {"api": signal.SIGTERM, "worker": signal.SIGTERM, "postgres": signal.SIGINT}
_GRACE_S = 30


@dataclass
class Service:
    name: str
    argv: commands.Argv
    jail: Jail | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    pass_fds: tuple[int, ...] = ()

    def start(self, installation: Installation) -> subprocess.Popen[bytes]:
        report, reporter = os.pipe()
        # bubblewrap stays behind as a parent that passes on no signals, so it must say whom to send them to.
        argv = (
            ["bwrap", "--info-fd", str(reporter), *self.jail.command(self.argv)[1:]]
            if self.jail
            else self.argv
        )
        with os.fdopen(report, "rb") as reported, log_file(installation, self.name).open("ab") as log:
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={"PATH": commands.PATH, "LC_ALL": "C.UTF-8", **self.env},
                    cwd="/",
                    pass_fds=(*self.pass_fds, *([reporter] if self.jail else [])),
                    start_new_session=True,
                )
            finally:
                os.close(reporter)
            report_text = reported.read()
        remember(
            installation, self.name, json.loads(report_text)["child-pid"] if report_text else process.pid
        )
        return process


def log_file(installation: Installation, name: str) -> Path:
    installation.log_dir.mkdir(mode=0o700, exist_ok=True)
    return installation.log_dir / f"{name}.log"


def remember(installation: Installation, name: str, pid: int) -> None:
    try:
        process = ProcessId.of(pid)
    except (FileNotFoundError, ProcessLookupError):
        return
    files.write_record(installation.runtime_dir / f"{name}.pid", process, durable=False)


def running(installation: Installation, name: str) -> ProcessId | None:
    try:
        process = files.read_record(installation.runtime_dir / f"{name}.pid", ProcessId)
    except FileNotFoundError:
        return None
    return process if process.is_alive() else None


def stop_all(installation: Installation) -> None:
    """Sandboxes run on."""
    for name, politely in STOP_SIGNALS.items():
        if process := running(installation, name):
            process.stop(politely, _GRACE_S)


def python_environment() -> dict[str, str]:
    """So that a service imports what we import, however Space was installed."""
    return {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}


def database(settings: Settings) -> Service:
    jail, argv = postgres.server(settings.installation)
    return Service("postgres", argv, jail)


def worker(settings: Settings) -> Service:
    directory = settings.installation.worker_socket.parent
    directory.mkdir(mode=0o750, exist_ok=True)
    os.chown(directory, 0, account(API_USER).pw_gid)
    return Service(
        "worker",
        [sys.executable, "-P", "-m", "space.worker"],
        env=settings.as_environment() | python_environment(),
    )


def api(settings: Settings, listener: socket.socket) -> Service:
    """It sees the system, its own code, and two sockets: neither the data directory nor anyone's home."""
    installation = settings.installation
    user = account(API_USER)
    url = settings.database_url.get_secret_value() if settings.database_url else postgres.url(installation)
    search_path = [_copy_of_code(installation), *map(Path, filter(os.path.isabs, sys.path))]
    named_by_url = [Path(value) for _, value in parse_qsl(url.partition("?")[2]) if value.startswith("/")]
    visible = {
        Path(sys.prefix),
        Path(sys.base_prefix),
        Path(sys.executable).resolve(),
        *search_path,
        *named_by_url,
    }
    visible |= {Path("/etc"), Path("/etc/resolv.conf").resolve(), installation.worker_socket.parent}

    jail = Jail().host_programs().own_processes().scratch("/tmp").options("--proc", "/proc")
    for path in sorted(visible):
        if path.is_absolute() and path.exists() and {Path("/usr"), *visible}.isdisjoint(path.parents):
            jail.read(path)
    env = settings.as_environment() | {
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "SPACE_DATABASE_URL": url,
        "SPACE_LOCAL_KEY_FINGERPRINT": fingerprint(_api_key(installation)).hex(),
    }
    argv = as_user(
        user.pw_uid, user.pw_gid, [sys.executable, "-P", "-m", "space.api", str(listener.fileno())]
    )
    return Service("api", argv, jail, env, (listener.fileno(),))


def _copy_of_code(installation: Installation) -> Path:
    """A checkout may be readable by root alone."""
    copy = installation.runtime_dir / "code"
    files.remove(copy)
    shutil.copytree(Path(space.__file__).parent, copy / "space")
    commands.run(["chmod", "-R", "u=rwX,go=rX", copy])
    return copy


def _api_key(installation: Installation) -> str:
    key = installation.api_key_file.read_text(errors="replace").strip()
    if not Credential.API_KEY.matches(key):
        raise HostError(
            f"{installation.api_key_file} does not hold an API key", hint="Remove it to get a new one."
        )
    return key
