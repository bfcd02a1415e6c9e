"""Makes sandboxes expire if the MCP server that made them is killed."""

import secrets

from space.client.options import SandboxOptions
from space.mcp.config import ServerConfig
from space.model.idle import DEFAULT_IDLE_POLICY


def lease_s(config: ServerConfig) -> float:
    """Returns how long a sandbox runs without a renewal before it is suspended.

    It is deleted only much later, since a live server also misses renewals while its host sleeps.
    """
    return min(600, config.orphan_timeout_s / 2)


def idle_options(config: ServerConfig) -> SandboxOptions:
    if config.keep:  # The default, but given, so that use wakes it.
        return {"idle_timeout": DEFAULT_IDLE_POLICY.stages[0].after_s}
    stages = [
        {"condition_set": "access_idle", "at": f"{after_s:.3f}s", "action": action}
        for after_s, action in ((lease_s(config), "suspend"), (config.orphan_timeout_s, "delete"))
    ]
    return {"auto_lifecycle": {"wake": {"on": ["access"]}, "stages": stages, "ignore_background_work": True}}


def snapshot_name(checkpoint: str) -> str:
    """Returns a name that differs from those of the sandbox's owner and of earlier servers."""
    return f"space-mcp.{secrets.token_hex(4)}.{checkpoint}"
