"""Sandboxes as E2B's SDKs read them."""

from datetime import timedelta
from functools import partial

from space.api.context import RequestContext
from space.api.e2b import port_keys
from space.api.e2b.addresses import shown, uuid_of
from space.api.e2b.management.network import InboundOptions
from space.api.e2b.management.routing import Json
from space.control.db import url_signers
from space.control.records.sandboxes import SandboxRecord, metadata_as_text
from space.control.tenancy import tokens
from space.model.credentials import Credential
from space.model.lifecycle import DORMANT, State

ENVD_VERSION = "0.6.4"
"""The least that opens every gate in the SDKs."""

STATES = {
    "running": (State.RUNNING, State.STARTING, State.RESUMING, State.RESTORING),
    "paused": DORMANT,
}

_FOR_EVER = timedelta(days=36_500)


def template_id(sandbox: SandboxRecord) -> str:
    named = sandbox.e2b_settings.snapshot or sandbox.template
    return named.partition("@")[0].partition(":")[0]


def has_memory(sandbox: SandboxRecord) -> bool:
    """Whether it is to resume with that. Space stores it either way."""
    settings = sandbox.e2b_settings
    if (pause := settings.last_pause) and pause.snapshot_id == sandbox.snapshot_id:
        return pause.has_memory
    return settings.pauses_with_memory


async def opened(context: RequestContext, sandbox: SandboxRecord) -> Json:
    """With its tokens."""
    async with context.plane.database.connection() as connection:
        await url_signers.insert(connection, sandbox.id, context.caller)
    issue = partial(tokens.issue, context.plane, context.caller, subject=uuid_of(sandbox.id))
    key_id, key = context.caller.key_id, None
    if key_id and InboundOptions.of(sandbox).allow_public_traffic:
        key = port_keys.keys_of(context.plane.gateways.keyring(), sandbox.id, key_id)[0]
    return _named(sandbox) | {
        "domain": context.request.app.state.addresses.domain(context.request.scope, key),
        "envdAccessToken": issue(Credential.ACCESS_TOKEN),
        "trafficAccessToken": issue(Credential.TRAFFIC_TOKEN),
    }


def listed(sandbox: SandboxRecord) -> Json:
    deadline = sandbox.deadline
    kept_s, ends_at = deadline and deadline.kept_s, sandbox.deadline_at or sandbox.ends_at
    expires_at = plan[0] if (plan := sandbox.deadline_action) else None
    return _named(sandbox) | {
        "startedAt": sandbox.created_at.isoformat(),
        "endAt": (ends_at or sandbox.created_at + _FOR_EVER).isoformat(),
        "diskSizeMB": sandbox.disk_mib,
        "state": "paused" if sandbox.state in DORMANT else "running",
        "metadata": metadata_as_text(sandbox.metadata),
        "pausedRetentionSeconds": kept_s,
        "expiresAt": expires_at.isoformat() if expires_at and sandbox.state == State.SUSPENDED else None,
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in sandbox.mounts],
    }


def detail(context: RequestContext, sandbox: SandboxRecord) -> Json:
    deadline, egress = sandbox.deadline, sandbox.e2b_settings.egress
    return listed(sandbox) | {
        "domain": context.request.app.state.addresses.domain(context.request.scope),
        "allowInternetAccess": egress.has_internet,
        "network": egress.options | InboundOptions.of(sandbox).kept(),
        "lifecycle": {
            "autoResume": bool(sandbox.effective_idle_policy.wake_on),
            "onTimeout": "pause" if not deadline or deadline.suspends else "kill",
        },
    }


def _named(sandbox: SandboxRecord) -> Json:
    return {
        "sandboxID": shown(sandbox.id),
        "templateID": template_id(sandbox),
        "alias": template_id(sandbox),
        "clientID": "space",
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.vcpu,
        "memoryMB": sandbox.memory_mib,
    }
