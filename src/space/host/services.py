"""The processes that make up a running installation, and how each is confined."""

import compileall
import json
import os
import pwd
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import space
from space.host import database_access, postgres
from space.host.accounts import API_USER, GATEWAY_USER, RELAY_USER, account, write_for
from space.host.tls import TlsCopy
from space.installation import Installation
from space.linux import commands, files
from space.linux.jail import Jail, as_user
from space.linux.processes import ProcessId
from space.model.credentials import Credential, fingerprint
from space.model.errors import HostError
from space.settings import Settings
from space.telemetry.variables import Export

# In the order in which they stop. SIGINT is PostgreSQL's fast, clean shutdown.
STOP_SIGNALS = {
    "api": signal.SIGTERM,
    "relay": signal.SIGTERM,
    "gateway": signal.SIGTERM,
    "worker": signal.SIGTERM,
    "postgres": signal.SIGINT,
}
_GRACE_S = 30


@dataclass
class ServiceSpec:
    name: str
    argv: commands.Argv
    jail: Jail | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    listener: socket.socket | None = None
    """The supervisor holds it, so that clients wait through a restart."""

    def start(self, installation: Installation, *, shares_output: bool = False) -> subprocess.Popen[bytes]:
        report, reporter = os.pipe()
        # bubblewrap stays behind as a parent that passes on no signals, so it must say whom to send them to.
        argv = self.jail.command(self.argv, info_fd=reporter) if self.jail else self.argv
        fds = [self.listener.fileno()] if self.listener else []
        output = nullcontext() if shares_output else log_file(installation, self.name).open("ab")
        with os.fdopen(report, "rb") as reported, output as log:
            try:
                process = subprocess.Popen(
                    argv,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={"PATH": commands.PATH, "LC_ALL": "C.UTF-8", **self.env},
                    cwd="/",
                    pass_fds=[*fds, reporter] if self.jail else fds,
                    start_new_session=True,
                )
            finally:
                os.close(reporter)
            report_text = reported.read()
        write_pid_file(
            installation, self.name, json.loads(report_text)["child-pid"] if report_text else process.pid
        )
        return process


def log_file(installation: Installation, name: str) -> Path:
    installation.log_dir.mkdir(mode=0o700, exist_ok=True)
    return installation.log_dir / f"{name}.log"


def write_pid_file(installation: Installation, name: str, pid: int) -> None:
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
    """Stops the services. Sandboxes keep running."""
    for name, stop_signal in STOP_SIGNALS.items():
        if process := running(installation, name):
            process.stop(stop_signal, _GRACE_S)


def python_environment() -> dict[str, str]:
    """Returns variables that make a service import what we import, however Space was installed."""
    return {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}


def store_credentials(settings: Settings) -> dict[str, str]:
    """Returns the object store's credentials, for the worker alone. The usual AWS variables count too."""
    keys = {"ACCESS_KEY_ID": settings.s3_access_key_id, "SECRET_ACCESS_KEY": settings.s3_secret_access_key}
    ours = {f"SPACE_S3_{name}": key.get_secret_value() for name, key in keys.items() if key}
    return ours or {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def database(settings: Settings) -> ServiceSpec:
    jail, argv = postgres.server(settings.installation)
    return ServiceSpec("postgres", argv, jail)


def worker(settings: Settings) -> ServiceSpec:
    directory = settings.installation.worker_socket.parent
    directory.mkdir(mode=0o750, exist_ok=True)
    os.chown(directory, 0, _caller(settings).pw_gid)
    env = (
        settings.as_environment() | python_environment() | store_credentials(settings) | Export.of().variables
    )
    return ServiceSpec("worker", [sys.executable, "-P", "-m", "space.worker"], env=env)


def api(settings: Settings, listener: socket.socket) -> ServiceSpec:
    """The api sees its sockets and the keyring, and nothing else of the data directory."""
    installation = settings.installation
    url = settings.database_url.get_secret_value() if settings.database_url else postgres.url(installation)
    files.write_atomically(installation.database_url_file, url.encode(), mode=0o600, durable=False)
    url, named_by_url = database_access.for_jail(installation, account(API_USER), url)
    sockets = () if settings.controller else (installation.worker_socket, installation.gateway_socket)
    env = {
        "SPACE_DATABASE_URL": url,
        "SPACE_LOCAL_KEY_FINGERPRINT": fingerprint(read_api_key(installation.api_key_file)).hex(),
        **settings.proxy_environment(),
    }
    if settings.egress_ca_file:  # The gateway's copy, for registries.
        env["SPACE_EGRESS_CA_FILE"] = str(_roots_file(installation))
    needed = [
        *named_by_url,
        *(path.parent for path in (*sockets, installation.keyring_file)),
        _roots_file(installation),
    ]
    if settings.tls_files:
        env["SPACE_TLS_CERTIFICATE_FILE"] = env["SPACE_TLS_KEY_FILE"] = str(copy := TlsCopy(settings).path)
        needed.append(copy.parent)
    export = Export.of()  # The api's user may not be able to read its certificates and key.
    contents = {name: original.read_bytes() for name, original in export.files.items()}
    copies = write_for(account(API_USER), installation.runtime_dir / "otlp", contents)
    env |= export.variables | {name: str(path) for name, path in copies.items()}
    return _unprivileged("api", settings, API_USER, listener, [*needed, *copies.values()], env)


def relay(settings: Settings, listener: socket.socket) -> ServiceSpec:
    """The relay sees the worker's and the gateway's sockets, and its own certificate."""
    installation = settings.installation
    sockets = [installation.worker_socket.parent, installation.gateway_socket.parent]
    service = _unprivileged("relay", settings, RELAY_USER, listener, sockets, {})
    assert service.jail
    service.jail.write(installation.membership_file.parent)
    return service


def gateway(settings: Settings, ports: list[int]) -> ServiceSpec:
    """The gateway can reach neither the worker nor the database."""
    installation = settings.installation
    path, api_user = installation.gateway_socket, _caller(settings)
    path.parent.mkdir(mode=0o750, exist_ok=True)
    os.chown(path.parent, 0, api_user.pw_gid)
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(path))
    path.chmod(0o666)
    listener.listen(128)
    if settings.egress_ca_file:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(settings.egress_ca_file)
        except OSError as error:
            raise HostError(
                f"setting egress_ca_file: it holds no certificates in PEM ({error.strerror})"
            ) from None
    own_endpoints = [*(f":{port}" for port in ports), *database_access.endpoints(settings)]
    env = {
        "SPACE_API_UID": str(api_user.pw_uid),
        "SPACE_AUTHORITY": installation.authority_file.read_text(),
        "SPACE_OWN_ENDPOINTS": " ".join(own_endpoints),
        **settings.proxy_environment(),
    }
    if settings.egress_ca_file:  # A copy, since the gateway's user may not be able to read the file.
        env["SPACE_EGRESS_CA_FILE"] = str(copy := _roots_file(installation))
        copy.write_bytes(settings.egress_ca_file.read_bytes())
    return _unprivileged("gateway", settings, GATEWAY_USER, listener, [_roots_file(installation)], env)


def _roots_file(installation: Installation) -> Path:
    return installation.runtime_dir / "roots.pem"


def _caller(settings: Settings) -> pwd.struct_passwd:
    """Returns the user that may call the worker and the gateway."""
    return account(RELAY_USER if settings.controller else API_USER)


def _unprivileged(
    name: str,
    settings: Settings,
    user_name: str,
    listener: socket.socket,
    needed: list[Path],
    env: dict[str, str],
) -> ServiceSpec:
    """Jails a service. It sees the system, its code and `needed`, but no data directory and no home."""
    user = account(user_name)
    # PYTHONPATH may name a directory as wide as /.
    libraries = [path for path in map(Path, sys.path) if path.is_absolute()]
    libraries = [
        path for path in libraries if not settings.installation.data_dir.is_relative_to(path.resolve())
    ]
    search_path = [_copy_of_code(settings.installation), *libraries]
    visible = {Path(sys.prefix), Path(sys.base_prefix), Path(sys.executable).resolve(), *search_path, *needed}
    visible |= {Path("/etc"), Path("/etc/resolv.conf").resolve()}
    jail = Jail().host_programs().own_processes().scratch("/tmp").options("--proc", "/proc")
    for path in sorted(visible):
        if path.is_absolute() and path.exists() and {Path("/usr"), *visible}.isdisjoint(path.parents):
            jail.read(path)
    env = settings.as_environment() | {"PYTHONPATH": os.pathsep.join(map(str, search_path)), **env}
    argv = [sys.executable, "-P", "-m", f"space.{name}", str(listener.fileno())]
    return ServiceSpec(name, as_user(user.pw_uid, user.pw_gid, argv), jail, env, listener)


@cache
def _copy_of_code(installation: Installation) -> Path:
    """Copies Space's code for the jails, since a checkout may be readable by root alone."""
    copy = installation.runtime_dir / "code"
    files.remove(copy)
    source = Path(space.__file__).parent
    # The services cannot keep their own bytecode, and would compile a checkout at every start.
    if (source.parents[1] / "pyproject.toml").exists():
        compileall.compile_dir(source, quiet=2)
    shutil.copytree(source, copy / "space")
    if installation.xterm_dir.exists():
        shutil.copytree(installation.xterm_dir, copy / "space/console/xterm", dirs_exist_ok=True)
    commands.run(["chmod", "-R", "u=rwX,go=rX", copy])
    return copy


def read_api_key(path: Path) -> str:
    key = path.read_text(errors="replace").strip()
    if not Credential.API_KEY.matches(key):
        raise HostError(f"{path} does not hold an API key", hint="Remove it to get a new one.")
    return key
