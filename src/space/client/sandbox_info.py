"""The records of sandboxes and snapshots."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self


@dataclass(frozen=True)
class SandboxInfo:
    id: str
    name: str | None
    state: str
    failure: str | None
    template: str
    template_digest: str
    runtime: str
    isolation: str
    environment: str
    resources: dict[str, int | None]
    metadata: dict[str, str | int | bool]
    created_at: datetime
    expires_at: datetime | None = None
    """When its idle policy or its lifetime next acts, if it is not used."""
    node: str | None = None
    effective_resources: dict[str, int] | None = None
    """The size that it has. `resources` is the size that was asked for."""
    pending_resources: dict[str, int] | None = None
    """The size that its next start will give it, if that is another."""
    host_mounts: list[dict[str, str]] = field(default_factory=list)
    """Its live directories. The server does not know of synced ones."""
    limits_enforced: bool = True
    """False on a server without root, whose host does not hold it to its vCPUs and memory."""

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        same = ("id", "name", "state", "template", "template_digest", "runtime", "isolation", "environment")
        state, message = body["state"], body["conditions"][0]["message"]
        reasons = {condition["reason"] for condition in body["conditions"]}
        has_failed = state in ("failed", "stopped") and "stopped_on_request" not in reasons
        return cls(
            **{name: body[name] for name in (*same, "resources", "metadata")},
            failure=message if has_failed or "paused_by_host" in reasons else None,
            expires_at=datetime.fromisoformat(body["expires_at"]) if body["expires_at"] else None,
            created_at=datetime.fromisoformat(body["created_at"]),
            node=body["node"],
            effective_resources=body.get("effective_resources"),
            pending_resources=body.get("pending_resources"),
            host_mounts=body.get("host_mounts", []),
            limits_enforced="rootless" not in reasons,
        )


@dataclass(frozen=True)
class SnapshotInfo:
    id: str
    name: str | None
    """None for the snapshot that its sandbox was last suspended in."""
    sandbox_id: str
    template: str
    runtime: str
    size_bytes: int
    created_at: datetime

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        same = {name: body[name] for name in ("id", "sandbox_id", "template", "runtime", "size_bytes")}
        return cls(**same, name=body["label"], created_at=datetime.fromisoformat(body["created_at"]))
