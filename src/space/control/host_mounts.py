"""Asks a worker whether it can share directories of its host. Only it can see them."""

from collections.abc import Sequence
from dataclasses import replace

from space.control.fleet import Fleet
from space.control.records.callers import Caller
from space.control.records.sandboxes import SandboxConfig
from space.model.errors import SpaceError
from space.model.host_mounts import IN_A_CLUSTER, HostMountRequest
from space.rpc.worker import calls


async def admitted(
    fleet: Fleet, caller: Caller, config: SandboxConfig, requested: Sequence[HostMountRequest]
) -> SandboxConfig:
    """Returns the config with its mounts. The caller must be allowed those of a snapshot too."""
    checked = [
        replace(
            each, mount=replace(each.mount, organization=caller.organization, by_operator=caller.is_operator)
        )
        for each in (*requested, *map(HostMountRequest, config.host_mounts))
    ]
    if checked:
        await _check(fleet, config.environment, checked)
    return replace(config, host_mounts=[each.mount for each in checked]) if requested else config


async def start_warning(fleet: Fleet, config: SandboxConfig, environment: str) -> str | None:
    try:
        if config.host_mounts:
            await _check(fleet, environment, list(map(HostMountRequest, config.host_mounts)))
    except SpaceError as error:
        if point := error.details.get("mount"):
            return f"{point} is empty, since {error.message}"
    return None


async def _check(fleet: Fleet, environment: str, requests: list[HostMountRequest]) -> None:
    if not fleet.single_node:
        raise requests[0].mount.refusal(IN_A_CLUSTER)
    await (await fleet.get(fleet.single_node)).worker.call(calls.CheckHostMounts(environment, requests))
