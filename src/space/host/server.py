"""Brings an installation up and down."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from space.host import backup, drain, joining, keys, listeners, mirrors, private, services, systemd, xterm
from space.host.accounts import require_root
from space.host.setup import set_up
from space.host.supervisor import tear_down
from space.host.terminal import Terminal
from space.images.catalog import Catalog, read_catalog
from space.installation import Installation
from space.linux import files
from space.linux.commands import Argv
from space.model.errors import HostError, Unauthorized
from space.rpc.cluster.identity import ClusterCredentials
from space.rpc.worker import calls
from space.rpc.worker.client import WorkerClient
from space.rpc.worker.messages import WorkerInfo
from space.settings import Settings
from space.telemetry.logs import last_line
from space.telemetry.variables import Export
from space.tls import ServerCertificate
from space.worker.node import reservations

OUTDATED = "the server still has its earlier runtimes; run `space down` and `space up`"

_STOP_TIMEOUT_S = 600
_LEASE_TIMEOUT_S = 15


def prepare(settings: Settings, terminal: Terminal, *, refresh: bool = False) -> Catalog:
    require_root("set-up")
    if settings.installation.is_private:
        private.check(settings)
    with _installation_lock(settings.installation, terminal):
        catalog = set_up(settings, terminal, refresh=refresh)
        if not settings.installation.is_joined:
            xterm.provide(settings, terminal, again=True)
        return catalog


def up(
    settings: Settings, terminal: Terminal, invitation: Path | None = None
) -> subprocess.Popen[bytes] | None:
    """Returns the new supervisor once the server is ready, or None if one was already up."""
    require_root("starting the server")
    installation = settings.installation
    if installation.is_private:
        private.check(settings, is_joining=bool(invitation))
    with _installation_lock(installation, terminal):
        if installation.is_up():
            require_isolation(settings)
            if services.running(installation, "relay") and is_fenced(installation):
                _rejoin(settings, invitation, terminal)
            return None
        if unready := services.running(installation, "supervisor"):
            unready.stop(signal.SIGTERM, _STOP_TIMEOUT_S)
        services.stop_all(installation)  # An api that has lost its supervisor still holds the port.
        if invitation:
            _join(settings, ClusterCredentials.read(invitation), terminal)
        settings = joining.with_cluster_defaults(settings)
        if settings.tls_files:
            ServerCertificate(*settings.tls_files)
        export = Export.of()
        # First, so that a taken port is not found after a long set-up.
        with nullcontext() if installation.is_joined else listeners.for_clients(settings) as listener:
            settings = mirrors.with_defaults(settings, set_up(settings, terminal).mirrors)
            backup.restore_disks(installation)
            if installation.is_private and not settings.port:
                # Clients may go on sending the old key to the old port, which any user can now listen on.
                keys.replace_api_key(installation)
            if listener:
                xterm.provide(settings, terminal)
            if settings.controller and listener:
                joining.create_cluster(settings)
            with terminal.step("Starting the server"):
                supervisor = _start_supervisor(settings, listener, export)
    if settings.controller:
        _wait_lease(installation, terminal)
    _warm_pools(installation, terminal)
    return supervisor


def down(installation: Installation, terminal: Terminal, *, suspend: bool = True) -> bool:
    """Returns whether anything was up. If a sandbox cannot be suspended, the server stays up."""
    require_root("stopping the server")
    if not installation.runtime_dir.exists() and not installation.store_dir.is_mount():
        return False
    with ExitStack() as stack:
        if installation.data_dir.exists():
            stack.enter_context(_installation_lock(installation, terminal))
            if suspend:
                stack.enter_context(files.locked(installation.stopping_lock))
                drain.suspend_all(installation, terminal)
        if supervisor := services.running(installation, "supervisor"):
            supervisor.stop(signal.SIGTERM, _STOP_TIMEOUT_S)
        tear_down(installation)  # All that is left if the supervisor was killed.
    return True


def back_up(installation: Installation, terminal: Terminal, target: Path) -> None:
    require_root("a backup")
    if not installation.templates_dir.exists():
        raise HostError(f"there is no installation in {installation.data_dir}")
    with _installation_lock(installation, terminal), terminal.step("Writing the backup"):
        backup.write(installation, target)


def restore_disks(installation: Installation, terminal: Terminal) -> None:
    require_root("restoring disks")
    if not installation.templates_dir.exists():
        raise HostError(f"no backup has been unpacked in {installation.data_dir}")
    with _installation_lock(installation, terminal), terminal.step("Restoring the disks"):
        backup.restore_disks_offline(installation)


def describe(installation: Installation) -> WorkerInfo:
    return asyncio.run(WorkerClient(installation.worker_socket).call(calls.Describe()))


def is_fenced(installation: Installation) -> bool:
    return asyncio.run(WorkerClient(installation.worker_socket).call(calls.GetHeartbeat())).is_fenced


def is_outdated(installation: Installation) -> bool:
    """Whether set-up has made runtimes that the running server does not know."""
    known = {status.digest for status in describe(installation).environments}
    return not known >= set(read_catalog(installation).environments)


def require_isolation(settings: Settings) -> None:
    """Checks `min_isolation` against a running server, which has the settings that it started with."""
    for info in describe(settings.installation).runtimes.usable:
        if not info.isolation.is_at_least(settings.min_isolation):
            raise HostError(
                f"min_isolation is {settings.min_isolation}, "
                f"but the server is up with {info.runtime}, {info.isolation}",
                hint="Run `space down` first.",
            )


@contextmanager
def _installation_lock(installation: Installation, terminal: Terminal) -> Iterator[None]:
    lock = installation.data_dir / "lock"
    with ExitStack() as stack:
        try:
            installation.data_dir.parent.mkdir(parents=True, exist_ok=True)
            installation.data_dir.mkdir(mode=0o700, exist_ok=True)
            if installation.is_private:  # No user of the services' own guards the sockets in it.
                installation.data_dir.chmod(0o700)
            stack.enter_context(files.locked(lock, wait=False))
        except BlockingIOError:
            with terminal.step("Waiting for another space command"):
                stack.enter_context(files.locked(lock))
        except OSError as error:
            raise HostError(
                f"cannot use {installation.data_dir} as the data directory: {error.strerror}"
            ) from None
        yield


def _join(settings: Settings, invitation: ClusterCredentials, terminal: Terminal) -> None:
    joining.with_cluster_defaults(
        settings.model_copy(update={"controller": settings.controller or invitation.controllers})
    )
    try:
        with terminal.step("Joining the cluster"):
            joining.join(settings, invitation)
    except Unauthorized:
        # The same command must work the second time, after a restart or a set-up that failed.
        if (
            not (cluster := joining.read_cluster_record(settings.installation))
            or cluster.authority != invitation.authority
        ):
            raise


def _rejoin(settings: Settings, invitation: Path | None, terminal: Terminal) -> None:
    """Gives a frozen node a new certificate. Only its relay restarts, so its sandboxes can thaw."""
    installation = settings.installation
    if not installation.is_joined:
        joining.create_cluster(settings)
    elif invitation:
        _join(settings, ClusterCredentials.read(invitation), terminal)
    else:
        return
    if relay := services.running(installation, "relay"):
        relay.stop(signal.SIGTERM, _STOP_TIMEOUT_S)
    _wait_lease(installation, terminal)


def _wait_lease(installation: Installation, terminal: Terminal) -> None:
    deadline = time.monotonic() + _LEASE_TIMEOUT_S
    while is_fenced(installation):
        if time.monotonic() > deadline:
            reason = last_line(services.log_file(installation, "relay"))
            terminal.say(f"Warning: it has no lease yet, and keeps trying. {reason}")
            return
        time.sleep(0.1)


def _start_supervisor(
    settings: Settings, listener: socket.socket | None, export: Export
) -> subprocess.Popen[bytes]:
    installation = settings.installation
    installation.runtime_dir.mkdir(parents=True, exist_ok=True)
    installation.url_file.unlink(missing_ok=True)
    env = settings.as_environment() | services.python_environment() | services.store_credentials(settings)
    env |= export.variables | settings.proxy_environment()
    if settings.database_url:
        env["SPACE_DATABASE_URL"] = settings.database_url.get_secret_value()
    descriptors = [str(listener.fileno())] if listener else []
    argv: Argv = [sys.executable, "-P", "-m", "space.host", *descriptors]
    # A login's cgroup can end with the login. A service has one of its own, in which systemd shows its parts.
    if not systemd.is_service() and (scope := reservations.scope_of(installation)):
        scope.open()
        (cgroup := scope.cgroup.child("server")).create()
        argv = cgroup.joined_by(argv)
    supervisor = services.ServiceSpec("supervisor", argv, env=env, listener=listener).start(installation)
    while not installation.is_up():
        if supervisor.poll() is not None:
            raise HostError(
                last_line(services.log_file(installation, "supervisor")) or "the supervisor ended"
            )
        time.sleep(0.02)
    return supervisor


def _warm_pools(installation: Installation, terminal: Terminal) -> None:
    """Waits for the pools' first sandboxes, so that the first create is as fast as the rest."""
    if any(pool.size for pool in describe(installation).pools):
        with terminal.step("Warming the first sandbox"):
            while any(
                pool.size and not pool.ready and not pool.problem for pool in describe(installation).pools
            ):
                time.sleep(0.1)
    for pool in describe(installation).pools:
        if pool.problem:
            terminal.say(f"A warm pool cannot be filled: {pool.problem}")
