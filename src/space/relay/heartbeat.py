"""Carries the worker's pulse to the controller, and its lease back."""

import asyncio
import logging

from space.model.errors import SpaceError
from space.rpc.cluster.controller import ControllerClient, calling_controller
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.worker.client import WorkerClient
from space.rpc.worker.messages import NodeRegistration
from space.settings import Settings

# Several can then be lost, and another api be found, before the lease runs out.
_BEATS_PER_LEASE = 6
_LOOK_EVERY_S = 1.0
_RETRY_AFTER_S = 0.5

logger = logging.getLogger(__name__)


async def keep_beating(identity: ClusterIdentity, worker: WorkerClient, settings: Settings) -> None:
    """Never returns."""
    complaint = None
    while True:
        try:
            incarnation = (await worker.pulse()).incarnation
            hello = NodeRegistration(
                str(settings.node_address), incarnation, await worker.describe(), settings.shared
            )
            async with calling_controller(identity, settings.controller) as controller:
                await controller.greet(hello)
                complaint = None
                await _beat(controller, worker, incarnation)
        except SpaceError as error:
            if complaint != (complaint := error.message):
                logger.warning("no heartbeat: %s", complaint)
            await asyncio.sleep(_RETRY_AFTER_S)


async def _beat(controller: ControllerClient, worker: WorkerClient, incarnation: str) -> None:
    """Until there is another worker, of which the controller must be told."""
    due_s, was_leaving = 0.0, False
    while (pulse := await worker.pulse()).incarnation == incarnation:
        if pulse.at_s >= due_s or pulse.is_fenced or pulse.is_leaving != was_leaving:
            lease = await controller.beat(pulse)
            await worker.extend(pulse.at_s + lease.length_s, lease.keeps)
            controller.within_s = lease.length_s / 3
            was_leaving = pulse.is_leaving
            # After a thaw, the controller is told so at once.
            due_s = 0 if pulse.is_fenced else pulse.at_s + lease.length_s / _BEATS_PER_LEASE
        await asyncio.sleep(min(max(due_s - pulse.at_s, 0.05), _LOOK_EVERY_S))
