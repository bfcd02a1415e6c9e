"""The capability that gives an agent's runs their sandboxes."""

import secrets
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self, cast

import anyio
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import Authority
from pydantic_ai.tools import AgentDepsT, RunContext
from pydantic_ai.workspaces import AuthorityWorkspace, Workspace, WorkspaceBackend, WorkspaceRef

from space import AsyncClient
from space.client.options import SandboxOptions
from space.integrations.pydantic_ai.backend import PROVIDER, SpaceSandboxBackend
from space.integrations.pydantic_ai.clients import default_client

_LABEL = "pydantic_ai"


@dataclass
class SpaceSandbox(AbstractCapability[AgentDepsT]):
    """Gives each conversation a sandbox, which its later runs continue in.

    Sandboxes outlast their runs. `async with SpaceSandbox() as space:` deletes its own on the way out.
    """

    template: str | None = None
    _: KW_ONLY
    image: str | None = None
    """A container image, in place of a template."""
    network_policy: Mapping[str, Any] | None = None
    """From `space.policy`. By default the template's, or else no network."""
    env: Mapping[str, str] | None = field(default=None, repr=False)
    working_dir: str | None = None
    """An absolute path, which is made if it is missing. By default the template's."""
    user: str | None = None
    authority: Authority = "operator"
    """How far the model should trust the sandbox's files. See `AuthorityWorkspace`."""
    options: SandboxOptions = field(default_factory=SandboxOptions, repr=False)
    """Any other option of `Client.create`."""
    client: AsyncClient | None = None

    def __post_init__(self) -> None:
        if unknown := self.options.keys() - SandboxOptions.__optional_keys__:
            raise TypeError(f"options has {min(unknown)!r}, which is no option of a sandbox")
        self._owner = {_LABEL: secrets.token_hex(8)}
        self.backend()  # Refuses bad arguments here, and not in a run.

    @classmethod
    def from_spec(
        cls,
        template: str | None = None,
        *,
        id: str | None = None,  # noqa: A002
        image: str | None = None,
        network_policy: dict[str, Any] | None = None,
        env: dict[str, str] | None = None,
        working_dir: str | None = None,
        user: str | None = None,
        authority: Authority = "operator",
        options: dict[str, Any] | None = None,
    ) -> "SpaceSandbox[Any]":
        """Pydantic AI makes the schema of an agent's spec from this signature."""
        return cls(
            template,
            id=id,
            image=image,
            network_policy=network_policy,
            env=env,
            working_dir=working_dir,
            user=user,
            authority=authority,
            options=cast(SandboxOptions, options or {}),
        )

    def get_workspace(
        self, ctx: RunContext[AgentDepsT], *, ref: WorkspaceRef | None
    ) -> WorkspaceBackend | None:
        if ref and ref.provider != PROVIDER:
            return None
        if self.authority == "operator":
            return self.backend(ref)
        return AuthorityWorkspace(Workspace(self.backend(ref)), authority=self.authority)

    def backend(self, ref: WorkspaceRef | None = None) -> SpaceSandboxBackend:
        """Returns the backend of that sandbox, or of a new one, for use outside a run."""
        own = SandboxOptions(image=self.image, network_policy=self.network_policy, env=self.env)
        options = self.options | cast(SandboxOptions, {k: v for k, v in own.items() if v is not None})
        options["metadata"] = {**(options.get("metadata") or {}), **self._owner}
        return SpaceSandboxBackend(
            self.template,
            ref=ref,
            client=self.client,
            working_dir=self.working_dir,
            user=self.user,
            **options,
        )

    async def fork(self, ref: WorkspaceRef) -> WorkspaceRef:
        """Copies a sandbox with its memory and processes. Pass the result to a run as `workspace`."""
        child = await self.backend(_required(ref)).fork()
        return _required(child.ref)

    async def destroy(self, ref: WorkspaceRef) -> None:
        """Deletes a sandbox, if it still exists."""
        await (await self.backend(_required(ref)).sandbox()).delete(missing_ok=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await (self.client or default_client()).delete_many(metadata=self._owner)


def _required(ref: WorkspaceRef | None) -> WorkspaceRef:
    """Without this, the None of a run that never used its workspace would create a sandbox."""
    if ref is None:
        raise ValueError("the ref is None: its run has not used its workspace, so there is no sandbox")
    return ref
