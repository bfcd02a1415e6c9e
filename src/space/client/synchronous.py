"""The blocking SDK."""

import builtins
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Self, Unpack

from space.client import egress, lifecycle, sandboxes
from space.client.address import ServerAddress, find_address
from space.client.code import CodeContext, CodeContexts, Execution, OnText, cell_of, execute
from space.client.commands import RunningCommand
from space.client.egress import BindOptions, EgressEvent, Policy, SecretInfo, SecretOptions, SecretScope
from space.client.events import EventReader, LifecycleEvent
from space.client.files import AsyncFiles, Files
from space.client.http import Http
from space.client.lifecycle import SnapshotInfo
from space.client.nodes import Nodes
from space.client.ports import Ports
from space.client.templates import Templates
from space.client.transport import BlockingTransport, finish
from space.client.values import (
    Argv,
    CommandOptions,
    Duration,
    Metadata,
    Output,
    ProcessInfo,
    Result,
    SandboxInfo,
    SandboxOptions,
)
from space.client.volumes import Volumes


class Process:
    """A command in a sandbox. Iterating gives its output as it comes."""

    def __init__(self, command: RunningCommand) -> None:
        self.id = command.id
        self._command = command

    def __iter__(self) -> Iterator[Output]:
        while output := finish(self._command.read()):
            yield output

    def wait(self) -> Result:
        """Waits for the exit. The result holds whatever output has not been iterated over."""
        return finish(self._command.wait())

    def signal(self, number: int) -> None:
        """Sends a signal to the command's process group."""
        finish(self._command.signal(number))

    def kill(self) -> None:
        """Kills the command and all its descendants."""
        finish(self._command.kill())

    def write(self, data: str | bytes) -> None:
        """Returns once it has taken the data. As with a pipe, much input needs its output read meanwhile."""
        finish(self._command.write(data))

    def close_stdin(self) -> None:
        """Ends the command's input. On a terminal, this is Ctrl-D."""
        finish(self._command.close_stdin())

    def resize(self, columns: int, rows: int) -> None:
        finish(self._command.resize(columns, rows))

    def detach(self) -> None:
        """Stops reading, so that the process is no longer held to this reader's pace."""
        finish(self._command.detach())


class EventStream:
    """Lifecycle events, without end. As a context manager, it hangs up on the way out."""

    def __init__(self, reader: EventReader) -> None:
        self._reader = reader

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> LifecycleEvent:
        return finish(self._reader.next())

    def close(self) -> None:
        finish(self._reader.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Sandbox:
    """One sandbox. As a context manager, it deletes the sandbox on the way out."""

    def __init__(self, sandbox_id: str, client: "Client") -> None:
        self.id = sandbox_id
        self._client = client
        self._http = client._http
        self.files = Files(AsyncFiles(self._http, sandbox_id))
        self.ports = Ports(self._http, sandbox_id)
        self.code_contexts = CodeContexts(self._http, sandbox_id)
        self._accepted: dict[str, Any] | None = None

    @staticmethod
    def create(template: str | None = None, **options: Unpack[SandboxOptions]) -> "Sandbox":
        """Creates a running sandbox, by default of `base`, on the server that `Client()` finds."""
        return _default_client().create(template, **options)

    @staticmethod
    def connect(sandbox_id: str) -> "Sandbox":
        return _default_client().connect(sandbox_id)

    def info(self) -> SandboxInfo:
        return finish(sandboxes.info(self._http, self.id))

    def run(
        self,
        command: Argv,
        *,
        input: str | bytes | None = None,  # noqa: A002
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a command to its end. A failing command is a result, not an exception: see `Result.check`."""
        return finish(RunningCommand.run(self._http, self.id, command, options, input))

    def stream(self, command: Argv, **options: Unpack[CommandOptions]) -> Process:
        """Starts a command that waits for its reader, so that no output is lost."""
        return Process(finish(RunningCommand.start(self._http, self.id, command, options, attached=True)))

    def start(self, command: Argv, **options: Unpack[CommandOptions]) -> Process:
        """Starts a command in the background. The sandbox keeps its output until it is read."""
        return Process(finish(RunningCommand.start(self._http, self.id, command, options, attached=False)))

    def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: CodeContext | str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
    ) -> Execution:
        """Runs a cell in a sandbox of `code-interpreter-v1`. A failure or a timeout is its `error`."""
        cell = cell_of(code, language, context, env, timeout)
        return finish(execute(self._http, self.id, cell, on_stdout, on_stderr))

    def process(self, process_id: str) -> Process:
        """Returns a command that was started earlier, by any client."""
        return Process(RunningCommand(self._http, self.id, process_id))

    def processes(self) -> list[ProcessInfo]:
        return finish(sandboxes.processes(self._http, self.id))

    def pause(self) -> None:
        """Freezes the sandbox in the host's memory. That is quick, and not durable."""
        finish(lifecycle.act(self._http, self.id, "pause"))

    def suspend(self) -> None:
        """Stores the sandbox's memory and disk durably, and frees its room on the host."""
        finish(lifecycle.act(self._http, self.id, "suspend"))

    def wake(self) -> None:
        """Undoes a pause or a suspend."""
        finish(lifecycle.act(self._http, self.id, "wake"))

    def start_from_disk(self, *, runtime: str | None = None) -> str:
        """Boots the sandbox anew. Returns where its files came from: `own`, `snapshot` or `template`."""
        return finish(lifecycle.start_from_disk(self._http, self.id, runtime))

    def fork(self, count: int = 1, *, metadata: Metadata | None = None) -> list["Sandbox"]:
        """Returns running copies of the sandbox, with its memory and processes."""
        ids = finish(lifecycle.fork(self._http, self.id, count, metadata))
        return [Sandbox(child_id, self._client) for child_id in ids]

    def checkpoint(self, name: str | None = None, *, temporary: bool = False) -> SnapshotInfo:
        """Stores a snapshot, which stays until it is deleted, or if `temporary` until the sandbox is."""
        return finish(lifecycle.checkpoint(self._http, self.id, name, temporary))

    def rollback(self, snapshot: str | SnapshotInfo) -> None:
        """Restores one of the sandbox's snapshots, by name or id. All that it has done since is lost."""
        finish(lifecycle.rollback(self._http, self.id, snapshot))

    def snapshots(self) -> list[SnapshotInfo]:
        return finish(lifecycle.snapshots(self._http, self.id))

    def set_timeout(self, idle_timeout: Duration) -> None:
        """Sets how long the sandbox may be idle, counting from now."""
        finish(lifecycle.set_timeout(self._http, self.id, idle_timeout))

    def wait_ready(self) -> Self:
        """For one from `create_many(wait=False)`: waits until it runs, or raises why it will not."""
        if self._accepted:
            finish(sandboxes.wait(self._http, self._accepted))
        return self

    def events(self, *, after: int | None = None) -> EventStream:
        """Streams the sandbox's lifecycle events from now on, or after the event with that sequence."""
        return EventStream(finish(EventReader(self._http, self.id, None, after).open()))

    def network_policy(self) -> dict[str, Any] | None:
        """Returns the sandbox's policy, or None if it has none, and so no network."""
        return finish(egress.get_policy(self._http, self.id))

    def set_network_policy(self, policy: Policy | None) -> None:
        """Replaces the policy, and cuts the connections that it forbids. None restores the template's."""
        finish(egress.set_policy(self._http, self.id, policy))

    def suggest_network_policy(self) -> dict[str, Any]:
        """Returns the policy, plus what was denied for want of a rule. The guest chose those: review them."""
        return finish(egress.suggest_policy(self._http, self.id))

    def egress_events(
        self, *, decision: str | None = None, after: int = 0, limit: int | None = None
    ) -> list[EgressEvent]:
        """Lists the gateway's decisions, oldest first. `after` is an event's id."""
        return finish(egress.events(self._http, self.id, decision, after, limit))

    def delete(self, *, missing_ok: bool = False) -> None:
        finish(sandboxes.delete(self._http, self.id, missing_ok=missing_ok))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete(missing_ok=True)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"


class Client:
    """Connections to one server. Threads may share it."""

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        """By default `SPACE_API_URL` and `SPACE_API_KEY`, a saved context, or the server on this machine."""
        address = find_address(url, api_key)
        self._http = Http(address, BlockingTransport(address))
        self.templates = Templates(self._http)
        self.volumes = Volumes(self._http)
        self.nodes = Nodes(self._http)

    def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> Sandbox:
        return Sandbox(finish(sandboxes.create(self._http, template, options)), self)

    def connect(self, sandbox_id: str) -> Sandbox:
        return Sandbox(finish(sandboxes.info(self._http, sandbox_id)).id, self)

    def list(
        self, *, state: str | Sequence[str] | None = None, metadata: Metadata | None = None
    ) -> builtins.list[SandboxInfo]:
        """Lists sandboxes, newest first."""
        return finish(sandboxes.matching(self._http, state, metadata))

    def create_many(
        self,
        count: int,
        template: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> builtins.list[Sandbox]:
        """Creates all the sandboxes, or leaves none. Without `wait`, each starts or fails by itself."""
        batch = finish(lifecycle.create_many(self._http, count, template, options, waiting=wait))
        made = [Sandbox(accepted["sandbox_id"], self) for accepted in batch]
        for sandbox, accepted in zip(made, batch, strict=True):
            sandbox._accepted = accepted
        return made

    def delete_many(self, *, metadata: Metadata) -> builtins.list[str]:
        """Deletes the sandboxes that have all this metadata, and returns their ids."""
        return finish(lifecycle.delete_many(self._http, metadata))

    def events(self, *, metadata: Metadata | None = None, after: int | None = None) -> EventStream:
        """Streams all sandboxes' lifecycle events from now on, or after the event with that sequence."""
        return EventStream(finish(EventReader(self._http, None, metadata, after).open()))

    def snapshots(self, sandbox_id: str | None = None) -> builtins.list[SnapshotInfo]:
        """Lists snapshots, newest first, including those of deleted sandboxes."""
        return finish(lifecycle.snapshots(self._http, sandbox_id))

    def delete_snapshot(self, snapshot: str | SnapshotInfo) -> None:
        finish(lifecycle.delete_snapshot(self._http, snapshot))

    def store_template(self, template: str) -> str:
        """Puts a template in the object store, and returns its digest."""
        return finish(lifecycle.store_template(self._http, template))

    def register_template(self, template: str, *, bucket: str, digest: str) -> None:
        """Copies a template from a bucket that the operator trusts, and names it for this organization."""
        finish(lifecycle.register_template(self._http, template, digest, bucket))

    def set_secret(self, name: str, value: str, **options: Unpack[SecretOptions]) -> SecretInfo:
        """Stores a secret for its `hosts`, or gives it a new value. By default it is the project's."""
        return finish(egress.set_secret(self._http, name, value, options))

    def bind_secret(
        self, name: str, hosts: str | Sequence[str], **options: Unpack[BindOptions]
    ) -> SecretInfo:
        """Replaces the hosts that a secret may be sent to. It needs an admin's key."""
        return finish(egress.bind_secret(self._http, name, hosts, options))

    def delete_secret(self, name: str, **options: Unpack[SecretScope]) -> None:
        """Revokes a secret, also for running sandboxes."""
        finish(egress.delete_secret(self._http, name, options))

    def secrets(self) -> builtins.list[SecretInfo]:
        return finish(egress.secrets(self._http))

    def egress_events(
        self,
        sandbox_id: str | None = None,
        *,
        decision: str | None = None,
        after: int = 0,
        limit: int | None = None,
    ) -> builtins.list[EgressEvent]:
        """Lists the gateway's decisions for one sandbox, even a deleted one, or for all; oldest first."""
        return finish(egress.events(self._http, sandbox_id, decision, after, limit))

    def egress_profiles(self) -> dict[str, builtins.list[dict[str, Any]]]:
        return finish(egress.profiles(self._http))

    def close(self) -> None:
        finish(self._http.transport.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _default_client() -> Client:
    # By process too, since a forked child must not write to its parent's connections.
    return _client_for(find_address(), os.getpid())


@cache
def _client_for(address: ServerAddress, pid: int) -> Client:
    return Client()
