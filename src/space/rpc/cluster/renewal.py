"""Keeps a node's or a data plane's certificate, trusted authorities and revocations up to date."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from space.model.errors import SpaceError
from space.rpc.cluster.controller import ControllerClient, GetTrust, RenewCertificate, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity

_RETRY_DELAY_S = 0.5

logger = logging.getLogger(__name__)


class Renewal:
    def __init__(
        self,
        identity: ClusterIdentity,
        controllers: list[str],
        save: Callable[[ClusterCredentials], None] = lambda _: None,
    ) -> None:
        self.has_revocations = asyncio.Event()
        """Set once the revocations have been fetched."""
        self._identity = identity
        self._controllers = controllers
        self._save = save
        self._saved = identity.credentials

    async def run(self) -> None:
        last_error = None
        while True:
            try:
                async with calling_controller(self._identity, self._controllers) as controller:
                    await self._follow(controller)
                last_error = None
            except SpaceError as error:
                if last_error != (last_error := error.message):
                    logger.warning("cannot fetch revocations: %s", last_error)
                await asyncio.sleep(_RETRY_DELAY_S)

    async def _follow(self, controller: ControllerClient) -> None:
        """Returns after a renewal, so that the controller sees the new certificate on a new connection."""
        version = None
        while True:
            trust = await controller.call(GetTrust(version))
            credentials = replace(
                self._identity.credentials, authority=trust.authority, revoked=trust.revoked
            )
            self._update(credentials)
            self.has_revocations.set()
            # Not at the first answer, or a host whose clock is far ahead would renew without pause.
            if trust.must_renew or (version and credentials.needs_renewal):
                self._update(await credentials.renewed(lambda key: controller.call(RenewCertificate(key))))
                return
            version = trust.version

    def _update(self, credentials: ClusterCredentials) -> None:
        self._identity.update(credentials)
        if credentials != self._saved:
            try:
                self._save(credentials)
                self._saved = credentials
            except OSError as error:
                logger.warning("cannot save the certificate: %s", error)
