"""Runs one part of a cluster as a container's only program."""

import asyncio
import logging
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from space.certificates import Authority, new_authority
from space.control.cluster.membership import STANDING_INVITATION_LASTS
from space.control.db import schema
from space.control.db.connector import DatabaseAway
from space.control.db.database import Database
from space.control.keyring import Keyring
from space.host import joining, listeners, services
from space.host.accounts import require_root
from space.host.setup import set_up
from space.host.supervisor import Supervisor
from space.host.terminal import Terminal
from space.linux import files
from space.model.credentials import Credential, fingerprint
from space.model.digests import digest_of
from space.model.errors import HostError, ServiceUnavailable
from space.model.nodes import Peer, PeerRole
from space.rpc.cluster.identity import ClusterCredentials
from space.service import as_service
from space.settings import Settings

_WAIT_S = 300

logger = logging.getLogger(__name__)


def serve_api() -> None:
    import uvloop

    from space.api.server import serve

    with as_service("api", exit_on_sigterm=True) as settings:
        _require_cluster(settings)
        key_file = settings.installation.keyring_file.with_name("api-key")
        key = fingerprint(services.read_api_key(key_file)) if key_file.exists() else None
        Keyring.read(settings.installation.keyring_file)  # Found out now, and not at the first secret.
        _migrate_database(settings)
        uvloop.run(serve(settings, listeners.for_clients(settings), key))


def serve_node(invitation: Path, token_file: Path) -> None:
    with as_service("supervisor") as settings:
        require_root("running a node")
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        _require_cluster(settings)
        installation = settings.installation
        installation.data_dir.chmod(0o700)
        installation.runtime_dir.mkdir(parents=True, exist_ok=True)
        try:
            services.stop_all(installation)
            _retry(
                lambda: joining.join(
                    settings, ClusterCredentials.read(invitation), token_file.read_text().strip()
                )
            )
            settings = joining.with_cluster_defaults(settings)
            _set_up_from_image(settings)
            supervisor = Supervisor(settings, None, shares_output=True)
            supervisor.start()
            supervisor.watch()
        except KeyboardInterrupt:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        finally:
            services.stop_all(installation)


def migrate() -> None:
    with as_service("migration") as settings:
        _migrate_database(settings)


def create_secrets(prefix: str) -> None:
    from space.control.scheduler.kubernetes.client import Kubernetes

    async def create(settings: Settings) -> None:
        cluster_pem = b"".join(new_authority("Space cluster"))

        def invitation(role: PeerRole) -> dict[str, str]:
            credentials = ClusterCredentials.issue(
                Authority(cluster_pem), Peer(role), STANDING_INVITATION_LASTS, settings.controller
            )
            return {"invitation": credentials.encode().decode()}

        keys = {
            "secrets.json": Keyring().with_new_key().encode().decode(),
            "cluster.pem": cluster_pem.decode(),
            "authority.pem": b"".join(new_authority("Space egress gateway")).decode(),
        }
        passwords = {name: secrets.token_hex(16) for name in ("database", "s3-key-id", "s3-secret-key")}
        async with Kubernetes.open(settings.model_copy(update={"kubernetes_namespace": None})) as kubernetes:
            # It may not read Secrets, so it can sign invitations only with keys that it has just made.
            is_new = await kubernetes.add_secret(f"{prefix}-keys", keys)
            for name, role in (
                (f"{prefix}-node", PeerRole.INVITED),
                (f"{prefix}-data-plane", PeerRole.DATA_PLANE),
            ):
                if await kubernetes.add_secret(name, invitation(role), is_trial=not is_new) != is_new:
                    raise HostError(
                        f"only one of the Secrets {prefix}-keys and {name} was there",
                        hint="Restore the other from a backup; or, if nothing is stored, delete all three.",
                    )
            await kubernetes.add_secret(f"{prefix}-api-key", {"api-key": Credential.API_KEY.new()})
            await kubernetes.add_secret(f"{prefix}-passwords", passwords)

    with as_service("keys") as settings:
        _require_cluster(settings)
        asyncio.run(create(settings))


def _set_up_from_image(settings: Settings) -> None:
    """Rebuilds only when the image has changed, since a restart should take less than a lease."""
    record = settings.installation.data_dir / "image"
    image = digest_of(sorted(map(str, settings.cache_dir.glob("*/*/*"))))
    is_new = not record.exists() or record.read_text() != image
    set_up(settings, Terminal(assume_yes=True), is_cache_new=is_new)
    files.write_atomically(record, image.encode())


def _require_cluster(settings: Settings) -> None:
    if not settings.controller:
        raise HostError("setting controller: a cluster's parts need the address at which nodes reach the api")


def _migrate_database(settings: Settings) -> None:
    """Waits until the database is reachable, and migrates it."""

    async def attempt(url: str) -> None:
        async with Database.open(url) as database:
            await schema.migrate(database)

    if not (url := settings.database_url):
        raise HostError("setting database_url: it is needed")
    _retry(lambda: asyncio.run(attempt(url.get_secret_value())))


def _retry(attempt: Callable[[], None]) -> None:
    """Retries while another service is unavailable, since a cluster's parts start in any order."""
    deadline, last_error = time.monotonic() + _WAIT_S, None
    while True:
        try:
            return attempt()
        except (ServiceUnavailable, DatabaseAway) as error:
            if time.monotonic() > deadline:
                raise
            if last_error != (last_error := error.message):
                logger.warning("waiting: %s", last_error)
        time.sleep(0.5)
