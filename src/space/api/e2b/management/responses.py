"""Sandboxes as E2B's SDKs read them."""

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Annotated

from fastapi import Request

from space.api.dependencies import CurrentCaller, Tokens, construct
from space.api.e2b.addresses import e2b_id
from space.api.e2b.management.network import InboundOptions
from space.api.e2b.management.routing import Json
from space.control.records.sandboxes import SandboxRecord, metadata_as_text
from space.model.credentials import Credential
from space.model.ids import uuid_of
from space.model.lifecycle import DORMANT, State

ENVD_VERSION = "0.6.4"
"""The lowest version for which the SDKs enable every feature."""

STATES = {
    "running": (State.RUNNING, State.STARTING, State.RESUMING, State.RESTORING),
    "paused": DORMANT,
}

_FOR_EVER = timedelta(days=36_500)


def template_id(sandbox: SandboxRecord) -> str:
    named = sandbox.e2b_settings.snapshot or sandbox.template
    return named.partition("@")[0].partition(":")[0]


def has_memory(sandbox: SandboxRecord) -> bool:
    """Whether the sandbox is to resume with its memory. Space stores the memory either way."""
    settings = sandbox.e2b_settings
    if (pause := settings.last_pause) and pause.snapshot_id == sandbox.snapshot_id:
        return pause.has_memory
    return settings.pauses_with_memory


def summary(sandbox: SandboxRecord) -> Json:
    deadline = sandbox.deadline
    kept_s, ends_at = deadline and deadline.kept_s, sandbox.deadline_at or sandbox.lifetime_ends_at
    expires_at = plan[0] if (plan := sandbox.deadline_action) else None
    return _common_fields(sandbox) | {
        "startedAt": sandbox.created_at.isoformat(),
        "endAt": (ends_at or sandbox.created_at + _FOR_EVER).isoformat(),
        "diskSizeMB": sandbox.disk_mib,
        "state": "paused" if sandbox.apparent_state in DORMANT else "running",
        "metadata": metadata_as_text(sandbox.metadata),
        "pausedRetentionSeconds": kept_s,
        "expiresAt": expires_at.isoformat()
        if expires_at and sandbox.apparent_state == State.SUSPENDED
        else None,
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in sandbox.mounts],
    }


@dataclass
class SandboxPresenter:
    """Builds the responses that depend on the caller, or on the request's host."""

    request: Request
    tokens: Tokens
    caller: CurrentCaller

    async def with_tokens(self, sandbox: SandboxRecord) -> Json:
        await self.tokens.add_holder(sandbox.id, self.caller)
        issue = partial(self.tokens.issue, self.caller, subject=uuid_of(sandbox.id))
        key = issue(Credential.PORTS_KEY) if InboundOptions.of(sandbox).allow_public_traffic else None
        return _common_fields(sandbox) | {
            "domain": self.request.app.state.addresses.domain(self.request.scope, key),
            "envdAccessToken": issue(Credential.ACCESS_TOKEN),
            "trafficAccessToken": issue(Credential.TRAFFIC_TOKEN),
        }

    def detail(self, sandbox: SandboxRecord) -> Json:
        deadline, egress = sandbox.deadline, sandbox.e2b_settings.egress
        return summary(sandbox) | {
            "domain": self.request.app.state.addresses.domain(self.request.scope),
            "allowInternetAccess": egress.has_internet,
            "network": egress.options | InboundOptions.of(sandbox).to_stored(),
            "lifecycle": {
                "autoResume": bool(sandbox.effective_idle_policy.wake_on),
                "onTimeout": "pause" if not deadline or deadline.suspends else "kill",
            },
        }


Presenter = Annotated[SandboxPresenter, construct(SandboxPresenter)]


def _common_fields(sandbox: SandboxRecord) -> Json:
    return {
        "sandboxID": e2b_id(sandbox.id),
        "templateID": template_id(sandbox),
        "alias": template_id(sandbox),
        "clientID": "space",
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.vcpu,
        "memoryMB": sandbox.memory_mib,
    }
