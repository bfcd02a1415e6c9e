"""Runs a Dockerfile's steps in a sandbox."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath

from space.builds.commands import run_command
from space.builds.mounts import StepMounts, given_secrets
from space.builds.workspace import BuildWorkspace
from space.model.dockerfile import CopyStep, MakeDirectoryStep, RunStep, Step
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import InvalidRequest, NotFound, SpaceError
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.files import FilesClient
from space.rpc.worker.messages import SelectedFiles, UnpackOptions


class Steps:
    def __init__(
        self, workspace: BuildWorkspace, sandbox_id: str, policy: Policy, mounts: StepMounts
    ) -> None:
        self._workspace = workspace
        self._sandbox_id = sandbox_id
        self._policy = policy
        self._mounts = mounts
        self._files = FilesClient(workspace.services.guests.agent(sandbox_id))

    async def run(self, step: Step, selected: list[SelectedFiles]) -> None:
        """Runs one step. `selected` has the files that it copies or mounts."""
        match step:
            case RunStep():
                await self._run(step, selected)
            case MakeDirectoryStep():
                await self._files.make_directory(step.path, owner=None if step.user == "root" else step.user)
            case CopyStep():
                await self._copy(step, *selected)

    async def _run(self, step: RunStep, bound: list[SelectedFiles]) -> None:
        workspace = self._workspace
        # An image need not hold its working directory, and an earlier step may have removed it.
        if step.cwd not in ("/", "."):
            await self._files.make_directory(step.cwd)
        if not step.has_network:
            await workspace.set_policy(self._sandbox_id, CLOSED)
        async with self._mounts.around(step, bound) as secret_env:
            env = workspace.services.egress.mirrors.variables | step.proxy_env | step.env | secret_env
            command = CommandSpec(step.argv, env, step.cwd, step.user, None, is_in_workdir=True)
            secrets = [
                workspace.request.secrets[each.id] for each in given_secrets(step, workspace.request.secrets)
            ]
            await run_command(workspace, self._sandbox_id, command, "RUN", secrets)
        if not step.has_network:
            await workspace.set_policy(self._sandbox_id, self._policy)

    async def _copy(self, step: CopyStep, selected: SelectedFiles) -> None:
        if selected.is_empty:
            return
        path, name = step.destination, None
        is_directory = self._is_real_directory if step.is_layer else self._is_directory
        if selected.is_single_file and not path.endswith("/") and not await is_directory(path):
            path, name = posixpath.split(path)
        # A user with no group also names the group.
        owner = f"{step.owner}:{step.owner}" if step.owner and step.owner.isdecimal() else step.owner
        # BuildKit gives the directories that it makes the files' mode, even if nobody can then enter them.
        parents_mode = step.mode | 0o755 if isinstance(step.mode, int) else None
        options = UnpackOptions(path, owner, parents_mode, name, step.is_layer)
        await self._workspace.build_steps.place(
            self._sandbox_id, self._workspace.owner, selected.blob, options
        )

    async def _is_directory(self, path: str) -> bool:
        with suppress(NotFound):
            return (await self._files.stat(path)).leads_to_directory
        return False

    async def _is_real_directory(self, path: str) -> bool:
        """Whether it is a directory with no symbolic link in its path."""
        with suppress(NotFound):
            for prefix in (*reversed(PurePosixPath(path).parents), path):
                if (await self._files.stat(str(prefix))).file_type != "directory":
                    return False
            return True
        return False


@contextmanager
def at_line(line: int) -> Iterator[None]:
    try:
        yield
    except SpaceError as error:
        if error.message.startswith("line "):
            raise
        # It is a file of the build's that is missing, and not the build.
        kind = InvalidRequest if isinstance(error, NotFound) else type(error)
        raise kind(f"line {line}: {error.message}") from None
