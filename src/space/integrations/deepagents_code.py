"""The provider behind `dcode --sandbox space`, which Deep Agents Code finds through an entry point."""

from collections.abc import Sequence
from typing import Any

from deepagents_code.integrations.sandbox_provider import (
    SandboxNotFoundError,
    SandboxProvider,
    SandboxProviderMetadata,
)

from space import NotFound, Sandbox, policy
from space.integrations.deepagents import SpaceSandbox

_WORKING_DIR = "/workspace"
_IDLE_TIMEOUT = "1h"


class SpaceProvider(SandboxProvider):
    @property
    def metadata(self) -> SandboxProviderMetadata:
        return SandboxProviderMetadata("space", _WORKING_DIR, supports_snapshot_name=True)

    def get_or_create(
        self,
        *,
        sandbox_id: str | None = None,
        working_dir: str = _WORKING_DIR,
        user: str | None = None,
        **options: Any,
    ) -> SpaceSandbox:
        """`options` are the `params` of dcode's configuration. An existing sandbox ignores them."""
        try:
            sandbox = Sandbox.connect(sandbox_id) if sandbox_id else _create(**options)
        except NotFound as error:
            raise SandboxNotFoundError(error.message) from error
        try:
            sandbox.files.as_user(user).mkdir(working_dir)
        except BaseException:
            if not sandbox_id:
                sandbox.delete(missing_ok=True)
            raise
        return SpaceSandbox(sandbox, cwd=working_dir, user=user)

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        try:
            sandbox = Sandbox.connect(sandbox_id)
        except NotFound:
            return
        sandbox.delete(missing_ok=True)


def _create(
    template: str | None = None,
    snapshot: str | None = None,
    allow: Sequence[str] = (),
    profiles: Sequence[str] = (),
    **options: Any,
) -> Sandbox:
    if snapshot:  # --sandbox-snapshot-name, which other providers take for what Space calls a template.
        options.pop("image", None)
        template, options["snapshot"] = (None, snapshot) if snapshot.startswith("snap_") else (snapshot, None)
    if allow or profiles:
        if "network_policy" in options:
            raise ValueError("give network_policy, or allow and profiles, but not both")
        options["network_policy"] = policy(allow, profiles=profiles)
    if "auto_lifecycle" not in options:
        options.setdefault("idle_timeout", _IDLE_TIMEOUT)  # With one, a session's next command wakes it.
    options["metadata"] = {"deepagents_code": True, **options.get("metadata", {})}
    return Sandbox.create(template, **options)
