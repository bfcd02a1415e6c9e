"""How what a killed server made comes to an end without it."""

import secrets

from space.client.values import SandboxOptions
from space.mcp.config import ServerConfig
from space.model.idle import DEFAULT_IDLE_POLICY


def lease_s(plan: ServerConfig) -> float:
    """A sandbox that is not renewed for this long is suspended.

    It is deleted only much later, since a live server also misses renewals while its host sleeps.
    """
    return min(600, plan.orphan_timeout_s / 2)


def idle_options(plan: ServerConfig) -> SandboxOptions:
    if plan.keep:  # The default, but given, so that use wakes it.
        return {"idle_timeout": DEFAULT_IDLE_POLICY.stages[0].after_s}
    stages = [
        {"condition_set": "access_idle", "at": f"{after_s:.3f}s", "action": action}
        for after_s, action in ((lease_s(plan), "suspend"), (plan.orphan_timeout_s, "delete"))
    ]
    return {"auto_lifecycle": {"wake": {"on": ["access"]}, "stages": stages, "ignore_background_work": True}}


def snapshot_name(checkpoint: str) -> str:
    """Unlike any that the sandbox has from its owner, or from an earlier server."""
    return f"space-mcp.{secrets.token_hex(4)}.{checkpoint}"
