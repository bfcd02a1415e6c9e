"""Makes this host a node of a cluster."""

import asyncio
import os
import socket
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from space.certificates import new_authority, read_authorities
from space.control.cluster import authorities
from space.host.accounts import RELAY_USER, account
from space.installation import Installation
from space.linux import files
from space.model.errors import HostError, ServiceUnavailable
from space.model.nodes import LOCAL, NODE_PORT, HostPort, Peer, PeerRole, new_ticket
from space.rpc.cluster.controller import Enrol, Enrolment, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity, new_pair
from space.settings import Settings


@dataclass(frozen=True)
class ClusterRecord:
    """Root's own record of the cluster, since the relay can change the membership file."""

    version: Literal[1]
    controllers: list[str]
    authority: str


def read_cluster_record(installation: Installation) -> ClusterRecord | None:
    return files.read_record(installation.cluster_file, ClusterRecord) if installation.is_joined else None


def join(settings: Settings, invitation: ClusterCredentials, token: str | None = None) -> None:
    installation = settings.installation
    if installation.database_dir.exists() or installation.cluster_authority_file.exists():
        raise HostError(
            f"{installation.data_dir} belongs to a server of its own",
            hint="Join from another data directory.",
        )
    if invitation.validity[1] < datetime.now(UTC):
        raise HostError("the invitation has expired", hint="`space admin nodes invite NAME` prints another.")
    key, public_key = new_pair()
    controllers = settings.controller or invitation.controllers

    async def enrol() -> Enrolment:
        async with calling_controller(ClusterIdentity(invitation), controllers) as controller:
            return await controller.call(Enrol(public_key, token))

    enrolment = asyncio.run(enrol())
    files.write_record(installation.cluster_file, ClusterRecord(1, controllers, invitation.authority))
    files.write_atomically(installation.authority_file, enrolment.gateway_authority.encode(), mode=0o600)
    _save_credentials(
        installation, replace(invitation, controllers=controllers, certificate=enrolment.certificate, key=key)
    )


def with_cluster_defaults(settings: Settings) -> Settings:
    """Fills in the controller that this host joined and its own address, if it is in a cluster."""
    if not settings.controller and (cluster := read_cluster_record(settings.installation)):
        settings = settings.model_copy(update={"controller": cluster.controllers})
    if settings.controller and not settings.object_store:
        raise HostError("setting object_store: a cluster needs one that all of its nodes share")
    if settings.controller and not settings.node_address:
        address = HostPort(_address_towards(HostPort.parse(settings.controller[0])), NODE_PORT)
        settings = settings.model_copy(update={"node_address": str(address)})
    return settings


def create_cluster(settings: Settings) -> None:
    """Creates the cluster's authority on the api's host, whose own node needs no invitation."""
    installation = settings.installation
    path = installation.cluster_authority_file
    if not path.exists():
        files.write_atomically(path, b"".join(new_authority(f"Space cluster {installation.id}")))
    files.write_atomically(path.with_name("authority.pem"), installation.authority_file.read_bytes())
    lifetime = timedelta(seconds=settings.certificate_s)
    known, peer = authorities.read_file(path), Peer(PeerRole.WORKER, LOCAL, new_ticket())
    credentials = ClusterCredentials.issue(known[-1], peer, lifetime, settings.controller)
    _save_credentials(installation, replace(credentials, authority=authorities.Authorities(known).bundle))


def add_authority(path: Path) -> str:
    """Appends a new authority to the file, and returns its id."""
    if not path.exists():
        raise HostError(f"there is no {path}", hint="Run this on a cluster's first host, or name the file.")
    authorities.read_file(path := path.resolve())
    # Each has a name of its own, since verifiers look an issuer up by name.
    added, before = b"".join(new_authority(f"Space cluster {new_ticket()}")), path.stat()
    with files.building(path) as partial:
        partial.touch(0o600)
        partial.write_bytes(path.read_bytes().rstrip() + b"\n" + added)
        os.chown(partial, before.st_uid, before.st_gid)
        partial.chmod(before.st_mode)
    return read_authorities(added)[0].id


def _save_credentials(installation: Installation, credentials: ClusterCredentials) -> None:
    path, owner = installation.membership_file, account(RELAY_USER)
    # Recreated, since the relay could have left a link there for root to write through.
    files.remove(path.parent)
    with files.building(path.parent) as directory:
        directory.mkdir(mode=0o700)
        files.write_atomically(directory / path.name, credentials.encode(), mode=0o600)
        for owned in (directory / path.name, directory):
            os.chown(owned, owner.pw_uid, owner.pw_gid)


def _address_towards(controller: HostPort) -> str:
    try:
        family, _, _, _, target = socket.getaddrinfo(
            controller.host, controller.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # It sends nothing, and only picks a route.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ServiceUnavailable(
            f"there is no route to the controller at {controller}: {error.strerror}"
        ) from None
