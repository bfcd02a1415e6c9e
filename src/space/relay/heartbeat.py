"""Sends the worker's heartbeats to the controller, and brings its lease back."""

import asyncio
import logging

from space.model.errors import SpaceError
from space.rpc.cluster.controller import ControllerClient, RegisterNode, SendHeartbeat, calling_controller
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.worker.calls import Describe, ExtendLease, GetHeartbeat
from space.rpc.worker.client import WorkerClient
from space.rpc.worker.messages import NodeRegistration
from space.settings import Settings

# Several can then be lost, and another api be found, before the lease runs out.
_BEATS_PER_LEASE = 6
_POLL_INTERVAL_S = 1.0
_RETRY_DELAY_S = 0.5

logger = logging.getLogger(__name__)


async def send_heartbeats(identity: ClusterIdentity, worker: WorkerClient, settings: Settings) -> None:
    last_error = None
    while True:
        try:
            incarnation = (await worker.call(GetHeartbeat())).incarnation
            registration = NodeRegistration(
                str(settings.node_address), incarnation, await worker.call(Describe()), settings.shared
            )
            async with calling_controller(identity, settings.controller) as controller:
                await controller.call(RegisterNode(registration))
                last_error = None
                await _send_until_restart(controller, worker, incarnation)
        except SpaceError as error:
            if last_error != (last_error := error.message):
                logger.warning("no heartbeat: %s", last_error)
            await asyncio.sleep(_RETRY_DELAY_S)


async def _send_until_restart(controller: ControllerClient, worker: WorkerClient, incarnation: str) -> None:
    """Returns when the worker has restarted, since the new one must be registered."""
    due_s, was_leaving = 0.0, False
    while (heartbeat := await worker.call(GetHeartbeat())).incarnation == incarnation:
        if heartbeat.at_s >= due_s or heartbeat.is_fenced or heartbeat.is_leaving != was_leaving:
            lease = await controller.call(SendHeartbeat(heartbeat))
            await worker.call(ExtendLease(heartbeat.at_s + lease.length_s, lease.sandbox_ids))
            controller.timeout_s = lease.length_s / 3
            was_leaving = heartbeat.is_leaving
            # After a thaw, the controller is told so at once.
            due_s = 0 if heartbeat.is_fenced else heartbeat.at_s + lease.length_s / _BEATS_PER_LEASE
        await asyncio.sleep(min(max(due_s - heartbeat.at_s, 0.05), _POLL_INTERVAL_S))
