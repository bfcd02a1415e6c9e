"""Takes a Dockerfile's steps in a sandbox."""

import posixpath
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from space.builds.site import Site
from space.control.egress import audit
from space.model.dockerfile import Copy, MakeDirectory, Run, Step
from space.model.errors import InvalidRequest, NotFound, OperationFailed, SpaceError
from space.model.ids import Kind
from space.rpc.agent import Command
from space.rpc.files import Files
from space.rpc.messages import Placing, Selected
from space.rpc.replies import Exit, Output

_MAX_DENIALS = 10


class Steps:
    def __init__(self, site: Site, sandbox_id: str) -> None:
        self._site = site
        self._sandbox_id = sandbox_id
        self._agent = site.plane.fleet.agent(sandbox_id)

    async def take(self, step: Step, selected: Selected | None) -> None:
        match step:
            case Run():
                await self._run(step)
            case MakeDirectory():
                await Files(self._agent).make_directory(
                    step.path, owner=None if step.user == "root" else step.user
                )
            case Copy():
                assert selected
                await self._copy(step, selected)

    async def _run(self, step: Run) -> None:
        process_id, env = Kind.SESSION.new(), self._site.plane.mirrors.variables | step.env
        command = Command(step.argv, env, step.cwd, step.user, None)
        # An image need not hold its working directory, and an earlier step may have removed it.
        if step.cwd not in ("/", "."):
            await Files(self._agent).make_directory(step.cwd)
        async with self._agent.attach(process_id, command) as attachment:
            while not isinstance(event := await attachment.next(), Exit):
                if isinstance(event, Output):
                    self._site.log.relay(event.data)
        await self._agent.kill(process_id)  # Whatever it left running.
        if event.exit_code:
            await self._repeat_denials()
            why = "; it ran out of memory" if event.out_of_memory else ""
            raise OperationFailed(f"RUN exited with code {event.exit_code}{why}")

    async def _copy(self, step: Copy, selected: Selected) -> None:
        path, name = step.destination, None
        if selected.is_single_file and not path.endswith("/") and not await self._is_directory(path):
            path, name = posixpath.split(path)
        # A user with no group also names the group.
        owner = f"{step.owner}:{step.owner}" if step.owner and step.owner.isdecimal() else step.owner
        how = Placing(path, step.origin is not None or step.unpack, owner, step.mode, name)
        await self._site.workbench.place(
            self._sandbox_id, self._site.caller.organization_id, selected.blob, how
        )

    async def _is_directory(self, path: str) -> bool:
        with suppress(NotFound):
            return (await Files(self._agent).stat(path)).leads_to_directory
        return False

    async def _repeat_denials(self) -> None:
        """Most programs report only that a name did not resolve."""
        plane = self._site.plane
        await plane.gateways.collect(self._sandbox_id)
        async with plane.database.connection() as connection:
            denied = await audit.unlisted(connection, self._site.caller.organization_id, self._sandbox_id)
        hosts = (
            # A name alone allows those two ports, but an address alone allows all.
            (name or address) if port is None or (name and port in (80, 443)) else f"{name or address}:{port}"
            for name, address, port in denied
        )
        for host in list(dict.fromkeys(map(str, hosts)))[:_MAX_DENIALS]:
            self._site.log.say(f"Egress to {host} was refused; to allow it, add --allow {shlex.quote(host)}")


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
