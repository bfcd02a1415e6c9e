"""Keeps a node or a data plane up to date: whom it may trust, and its own certificate."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace

from space.model.errors import SpaceError
from space.rpc.cluster.controller import ControllerClient, calling_controller
from space.rpc.cluster.identity import ClusterCredentials, ClusterIdentity

_RETRY_AFTER_S = 0.5

logger = logging.getLogger(__name__)


class Renewal:
    def __init__(
        self,
        identity: ClusterIdentity,
        controllers: list[str],
        save: Callable[[ClusterCredentials], None] = lambda _: None,
    ) -> None:
        self.has_heard = asyncio.Event()
        """Set once it knows what has been revoked."""
        self._identity = identity
        self._controllers = controllers
        self._save = save
        self._saved = identity.held

    async def run(self) -> None:
        """Never returns."""
        complaint = None
        while True:
            try:
                async with calling_controller(self._identity, self._controllers) as controller:
                    await self._follow(controller)
                complaint = None
            except SpaceError as error:
                if complaint != (complaint := error.message):
                    logger.warning("no word of revocations: %s", complaint)
                await asyncio.sleep(_RETRY_AFTER_S)

    async def _follow(self, controller: ControllerClient) -> None:
        """Until it has a new certificate, which the controller then sees on a new connection."""
        version = None
        while True:
            trust = await controller.trust(version)
            self._adopt(
                held := replace(self._identity.held, authority=trust.authority, revoked=trust.revoked)
            )
            self.has_heard.set()
            # Not at the first answer, or a host whose clock is far ahead would renew without pause.
            if trust.must_renew or (version and held.is_half_spent):
                self._adopt(await held.renewed(controller.renew))
                return
            version = trust.version

    def _adopt(self, held: ClusterCredentials) -> None:
        self._identity.adopt(held)
        if held != self._saved:
            try:
                self._save(held)
                self._saved = held
            except OSError as error:
                logger.warning("cannot save the certificate: %s", error)
