"""Brings an installation up and down."""

import asyncio
import errno
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from space.host import drain, mirrors, services
from space.host.accounts import require_root
from space.host.setup import set_up
from space.host.supervisor import tear_down
from space.host.terminal import Terminal
from space.images.catalog import Catalog, read_catalog
from space.installation import Installation
from space.linux import files
from space.model.errors import HostError
from space.rpc.messages import Description
from space.rpc.worker import WorkerClient
from space.settings import Settings

OUTDATED = "the server still has its earlier runtimes; run `space down` and `space up`"

_STOP_WITHIN_S = 600


def prepare(settings: Settings, terminal: Terminal, *, refresh: bool = False) -> Catalog:
    require_root("set-up")
    with _exclusively(settings.installation, terminal):
        return set_up(settings, terminal, refresh=refresh)


def up(settings: Settings, terminal: Terminal) -> subprocess.Popen[bytes] | None:
    """The new supervisor, once the server is ready; None if one was already up."""
    require_root("starting the server")
    installation = settings.installation
    with _exclusively(installation, terminal):
        if installation.is_up():
            require_isolation(settings)
            return None
        if unready := services.running(installation, "supervisor"):
            unready.stop(signal.SIGTERM, _STOP_WITHIN_S)
        services.stop_all(installation)  # An api that has lost its supervisor still holds the port.
        with _listen(settings) as listener:  # First, so that a taken port is not found after a long set-up.
            settings = mirrors.completed(settings, set_up(settings, terminal).mirrors)
            with terminal.step("Starting the server"):
                supervisor = _start_supervisor(settings, listener)
    _warm_pools(installation, terminal)
    return supervisor


def down(installation: Installation, terminal: Terminal, *, suspend: bool = True) -> bool:
    """Whether anything was up. If a sandbox cannot be suspended, the server stays up."""
    require_root("stopping the server")
    if not installation.runtime_dir.exists() and not installation.store_dir.is_mount():
        return False
    with ExitStack() as stack:
        if installation.data_dir.exists():
            stack.enter_context(_exclusively(installation, terminal))
            if suspend:
                stack.enter_context(files.locked(installation.stopping_lock))
                drain.suspend_all(installation, terminal)
        if supervisor := services.running(installation, "supervisor"):
            supervisor.stop(signal.SIGTERM, _STOP_WITHIN_S)
        tear_down(installation)  # All that is left if the supervisor was killed.
    return True


def describe(installation: Installation) -> Description:
    return asyncio.run(WorkerClient(installation.worker_socket).describe())


def is_outdated(installation: Installation) -> bool:
    """Whether set-up has made runtimes that the running server does not know."""
    known = {status.digest for status in describe(installation).environments}
    return not known >= set(read_catalog(installation).environments)


def require_isolation(settings: Settings) -> None:
    """A server that is already up has the settings that it was started with."""
    for offer in describe(settings.installation).menu.offers:
        if not offer.isolation.is_at_least(settings.min_isolation):
            raise HostError(
                f"min_isolation is {settings.min_isolation}, "
                f"but the server is up with {offer.runtime}, {offer.isolation}",
                hint="Run `space down` first.",
            )


@contextmanager
def _exclusively(installation: Installation, terminal: Terminal) -> Iterator[None]:
    lock = installation.data_dir / "lock"
    with ExitStack() as stack:
        try:
            installation.data_dir.parent.mkdir(parents=True, exist_ok=True)
            installation.data_dir.mkdir(mode=0o700, exist_ok=True)
            stack.enter_context(files.locked(lock, wait=False))
        except BlockingIOError:
            with terminal.step("Waiting for another space command"):
                stack.enter_context(files.locked(lock))
        except OSError as error:
            raise HostError(
                f"cannot use {installation.data_dir} as the data directory: {error.strerror}"
            ) from None
        yield


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if settings.listen.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(settings.listen), settings.port), family=family, backlog=2048)
    except OSError as error:
        hint = "Choose another with --port or SPACE_PORT." if error.errno == errno.EADDRINUSE else ""
        why = os.strerror(error.errno or 0)
        raise HostError(
            f"cannot listen on {settings.listen} port {settings.port}: {why}", hint=hint
        ) from None
    # Inherited by each connection, so that a reader that has vanished is found out in the end.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return listener


def _start_supervisor(settings: Settings, listener: socket.socket) -> subprocess.Popen[bytes]:
    installation = settings.installation
    installation.runtime_dir.mkdir(parents=True, exist_ok=True)
    installation.url_file.unlink(missing_ok=True)
    env = settings.as_environment() | services.python_environment() | services.store_credentials(settings)
    if settings.database_url:
        env["SPACE_DATABASE_URL"] = settings.database_url.get_secret_value()
    argv = [sys.executable, "-P", "-m", "space.host", str(listener.fileno())]
    supervisor = services.Service("supervisor", argv, env=env, listener=listener).start(installation)
    while not installation.is_up():
        if supervisor.poll() is not None:
            said = (
                services.log_file(installation, "supervisor").read_text(errors="replace").strip().splitlines()
            )
            raise HostError("".join(said[-1:]) or "the supervisor ended")
        time.sleep(0.02)
    return supervisor


def _warm_pools(installation: Installation, terminal: Terminal) -> None:
    """So that the first create is as fast as the rest."""
    if any(pool.size for pool in describe(installation).pools):
        with terminal.step("Warming the first sandbox"):
            while any(
                pool.size and not pool.ready and not pool.problem for pool in describe(installation).pools
            ):
                time.sleep(0.1)
    for pool in describe(installation).pools:
        if pool.problem:
            terminal.say(f"A warm pool cannot be filled: {pool.problem}")
