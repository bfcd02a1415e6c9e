"""Starts the services, restarts any that exits, and stops them all on SIGTERM."""

import asyncio
import logging
import shutil
import signal
import socket
import ssl
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from ipaddress import ip_address

from space.host import listeners, postgres, services
from space.host.group import GroupKey
from space.host.services import ServiceSpec
from space.host.tls import TlsCopy
from space.installation import Installation
from space.linux import files
from space.model.errors import HostError, ServiceUnavailable
from space.model.limits import MIB
from space.model.nodes import HostPort
from space.settings import Settings
from space.telemetry.logs import last_line
from space.worker.node import reservations
from space.worker.storage.local_store import LocalStore

_READY_TIMEOUT_S = 300
_MAX_LOG_BYTES = 32 * MIB

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(
        self, settings: Settings, listener: socket.socket | None, *, shares_output: bool = False
    ) -> None:
        """Holds the listener, so clients wait through a restart of the api. Without one, there is no api."""
        self._shares_output = shares_output
        self._settings = settings
        self._installation = settings.installation
        self._listener = listener
        self._tls = TlsCopy(settings)
        self._group_key = GroupKey(settings)
        self._children: dict[str, tuple[ServiceSpec, subprocess.Popen[bytes]]] = {}

    def start(self) -> None:
        services.stop_all(self._installation)  # Those of a supervisor that was killed.
        settings = self._settings
        for_relay = listeners.for_controllers(settings) if settings.controller else None
        ports = [listener.getsockname()[1] for listener in (self._listener, for_relay) if listener]
        self._start(services.worker(settings))
        self._start(services.gateway(settings, ports))
        if for_relay:
            self._start(services.relay(settings, for_relay))
        url = self._start_api(self._listener) if self._listener else ""
        if for_relay:
            self._wait_until(self._is_worker_ready, "worker")
        files.write_atomically(self._installation.url_file, url.encode(), durable=False)

    def _start_api(self, listener: socket.socket) -> str:
        """Starts the database and the api, and returns the api's URL."""
        if not self._settings.database_url:
            self._start(services.database(self._settings))
            self._wait_until(partial(postgres.is_ready, self._installation), "postgres")
        self._tls.refresh()
        self._start(services.api(self._settings, listener))
        host, port = listener.getsockname()[:2]
        if ip_address(host).is_unspecified:
            host = "::1" if ":" in host else "127.0.0.1"
        self._wait_until(partial(_is_healthy, host, port, bool(self._settings.tls_files)), "api")
        self._group_key.refresh()
        if self._settings.tls_files:  # Its certificate probably has only the public name.
            return self._settings.public_url or f"https://{HostPort(host, port)}"
        return f"http://{HostPort(host, port)}"

    def _is_worker_ready(self) -> bool:
        # Only a cluster's node asks, and these are a fifth of the supervisor's start.
        from space.rpc.worker import calls
        from space.rpc.worker.client import WorkerClient

        with suppress(ServiceUnavailable):
            return bool(
                asyncio.run(WorkerClient(self._installation.worker_socket).call(calls.GetHeartbeat()))
            )
        return False

    def watch(self) -> None:
        """Restarts services and rotates their logs. It never returns."""
        with files.locked(self._installation.url_file):
            while True:
                time.sleep(0.5)  # Also the pace at which a service that keeps failing is restarted.
                for name, (service, process) in self._children.items():
                    if process.poll() is not None:
                        logger.error("%s ended with code %d; restarting it", name, process.returncode)
                        self._restart(service)
                    self._rotate_log(name)
                try:
                    if self._listener:
                        self._group_key.refresh()
                        self._tls.refresh()
                except (HostError, OSError) as error:
                    logger.warning("keeping the certificate in use: %s", error)

    def reap(self) -> None:
        for _, process in self._children.values():
            process.wait()

    def _start(self, service: ServiceSpec) -> None:
        self._children[service.name] = (
            service,
            service.start(self._installation, shares_output=self._shares_output),
        )

    def _restart(self, service: ServiceSpec) -> None:
        # The child may have been only the service's jailer.
        if survivor := services.running(self._installation, service.name):
            survivor.stop(services.STOP_SIGNALS[service.name], 5)
        try:
            self._start(service)
        except OSError as error:
            logger.error("cannot restart %s: %s", service.name, error)

    def _wait_until(self, is_ready: Callable[[], bool], name: str) -> None:
        deadline = time.monotonic() + _READY_TIMEOUT_S
        while not is_ready():
            for other, (_, process) in self._children.items():
                if process.poll() is not None:
                    raise self._failure(other, "did not start")
            if time.monotonic() > deadline:
                raise self._failure(name, f"was not ready within {_READY_TIMEOUT_S} s")
            time.sleep(0.05)

    def _failure(self, name: str, what: str) -> HostError:
        if self._shares_output:
            return HostError(f"{name} {what}")
        log = services.log_file(self._installation, name)
        return HostError(f"{name} {what}: {last_line(log)}", hint=f"Its log is {log}.")

    def _rotate_log(self, name: str) -> None:
        log = self._installation.log_dir / f"{name}.log"
        try:
            if log.stat().st_size > _MAX_LOG_BYTES:
                shutil.copy(log, log.with_suffix(".log.1"))
                log.write_bytes(b"")
        except OSError:  # A full disk must not end the supervisor.
            return


def tear_down(installation: Installation) -> None:
    """Ends the services and the sandboxes, and undoes all that they did outside the data directory."""
    installation.url_file.unlink(missing_ok=True)
    services.stop_all(installation)
    reservations.release(installation)
    LocalStore(installation).close()
    files.remove(installation.runtime_dir)


def supervise(settings: Settings, listener: socket.socket | None) -> None:
    installation = settings.installation
    inherited_machines = reservations.reserved(installation) is not None
    supervisor = Supervisor(settings, listener)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        supervisor.start()
        supervisor.watch()
    except KeyboardInterrupt:
        inherited_machines = False
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A start that fails must not cost the sandboxes that were running before it.
        if inherited_machines:
            services.stop_all(installation)
        else:
            tear_down(installation)
        supervisor.reap()


def _is_healthy(host: str, port: int, has_tls: bool) -> bool:
    connection = HTTPConnection(host, port, timeout=0.5)
    if has_tls:  # We hold the listener, and send no key.
        unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        unverified.check_hostname = False
        unverified.verify_mode = ssl.CERT_NONE
        connection = HTTPSConnection(host, port, timeout=0.5, context=unverified)
    try:
        connection.request("GET", "/healthz")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
