"""The client, which has the credentials and makes sessions."""

import uuid
from collections.abc import Mapping
from pathlib import PurePosixPath

from agents.sandbox import Manifest
from agents.sandbox.errors import MountConfigError
from agents.sandbox.session import (
    BaseSandboxClient,
    Dependencies,
    Instrumentation,
    SandboxSession,
    SandboxSessionState,
)
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot

from space.integrations.openai_agents.lifecycle import ClientSettings, discard
from space.integrations.openai_agents.session import SpaceSandboxSession
from space.integrations.openai_agents.state import SpaceSandboxClientOptions, SpaceSandboxSessionState


class SpaceSandboxClient(BaseSandboxClient[SpaceSandboxClientOptions | None]):
    """Nothing that is given to the constructor is serialised. Any event loop can use it."""

    backend_id = "space"
    supports_default_options = True

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        env: Mapping[str, str] | None = None,
        logins: Mapping[str, tuple[str, str]] | None = None,
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
    ) -> None:
        self._settings = ClientSettings(url, api_key, dict(env or {}), dict(logins or {}))
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: SpaceSandboxClientOptions | None = None,
    ) -> SandboxSession:
        """The sandbox is created when the session starts, so one that never does leaves nothing behind."""
        options, session_id = options or SpaceSandboxClientOptions(), uuid.uuid4()
        state = SpaceSandboxSessionState(
            session_id=session_id,
            snapshot=resolve_snapshot(snapshot, str(session_id)),
            manifest=Manifest() if manifest is None else manifest,
            exposed_ports=options.exposed_ports,
            options=options,
        )
        return self._session_of(state)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """The session has its own copy of the state, so a checkpoint can be resumed many times."""
        state.assert_path_grants_rebound()
        return self._session_of(_ours(state).model_copy())

    async def delete(self, session: SandboxSession) -> SandboxSession:
        """Ends the session as `on_exit` says, since the runner calls this after every run. See `discard`."""
        if not isinstance(session._inner, SpaceSandboxSession):
            raise TypeError(f"expected one of Space's sessions, and got one of {session.state.type!r}")
        await session._inner.release()
        return session

    async def discard(self, state: SandboxSessionState) -> None:
        """Deletes the suspended sandbox or the checkpoint that a session has left."""
        await discard(self._settings, _ours(state))

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, SpaceSandboxSessionState)

    def _session_of(self, state: SpaceSandboxSessionState) -> SandboxSession:
        if state.manifest.mount_targets():
            raise MountConfigError(
                message="Space cannot mount a manifest's storage; use the option `volumes`"
            )
        root = PurePosixPath(state.manifest.root)
        for path in map(PurePosixPath, state.options.volumes):
            if path.is_relative_to(root) or root.is_relative_to(path):
                raise MountConfigError(
                    message=f"the volume at {path} overlaps the workspace {root}, which a resume overwrites"
                )
        session = SpaceSandboxSession(state, self._settings)
        return self._wrap_session(session, instrumentation=self._instrumentation)


def _ours(state: SandboxSessionState) -> SpaceSandboxSessionState:
    if not isinstance(state, SpaceSandboxSessionState):
        raise TypeError(f"expected the state of one of Space's sessions, and got that of {state.type!r}")
    return state
