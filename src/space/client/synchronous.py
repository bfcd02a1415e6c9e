"""The blocking SDK. Only a method that returns another blocking object is written out here."""

import builtins
import os
from functools import cache
from typing import Any, Self, Unpack

from space.client.address import ServerAddress, find_address
from space.client.asynchronous import AsyncClient, AsyncSandbox
from space.client.blocking import Blocking, blocking
from space.client.blocking_transport import BlockingTransport
from space.client.code import CodeContexts
from space.client.commands import Process
from space.client.events import EventStream
from space.client.files import Files
from space.client.nodes import Nodes
from space.client.options import Argv, CommandOptions, Metadata, SandboxOptions
from space.client.ports import Ports
from space.client.shells import Shell, ShellOptions
from space.client.templates import Templates
from space.client.transport import Transport, finish
from space.client.volumes import Volumes


class Sandbox(Blocking[AsyncSandbox]):
    """One sandbox. As a context manager, it deletes the sandbox on the way out."""

    info = blocking(AsyncSandbox.info)
    run = blocking(AsyncSandbox.run)
    run_code = blocking(AsyncSandbox.run_code)
    processes = blocking(AsyncSandbox.processes)
    shells = blocking(AsyncSandbox.shells)
    history = blocking(AsyncSandbox.history)
    background_processes = blocking(AsyncSandbox.background_processes)
    kill_background = blocking(AsyncSandbox.kill_background)
    rename = blocking(AsyncSandbox.rename)
    pause = blocking(AsyncSandbox.pause)
    suspend = blocking(AsyncSandbox.suspend)
    wake = blocking(AsyncSandbox.wake)
    stop = blocking(AsyncSandbox.stop)
    resize = blocking(AsyncSandbox.resize)
    start_from_disk = blocking(AsyncSandbox.start_from_disk)
    checkpoint = blocking(AsyncSandbox.checkpoint)
    rollback = blocking(AsyncSandbox.rollback)
    snapshots = blocking(AsyncSandbox.snapshots)
    set_timeout = blocking(AsyncSandbox.set_timeout)
    network_policy = blocking(AsyncSandbox.network_policy)
    set_network_policy = blocking(AsyncSandbox.set_network_policy)
    suggest_network_policy = blocking(AsyncSandbox.suggest_network_policy)
    egress_events = blocking(AsyncSandbox.egress_events)
    sync = blocking(AsyncSandbox.sync)
    delete = blocking(AsyncSandbox.delete)

    def __init__(self, sandbox_id: str, client: "Client", accepted: dict[str, Any] | None = None) -> None:
        super().__init__(AsyncSandbox(sandbox_id, client._twin, accepted))
        self.id = sandbox_id
        self.files = Files(self._twin.files)
        self.ports = Ports(self._twin.ports)
        self.code_contexts = CodeContexts(self._twin.code_contexts)
        self._client = client

    @staticmethod
    def create(template: str | None = None, **options: Unpack[SandboxOptions]) -> "Sandbox":
        """Creates a running sandbox, by default of `base`, on the server that `Client()` finds."""
        return _default_client().create(template, **options)

    @staticmethod
    def connect(sandbox_id: str) -> "Sandbox":
        """Returns an existing sandbox, by its id or by its name in the key's project."""
        return _default_client().connect(sandbox_id)

    def stream(self, command: Argv, **options: Unpack[CommandOptions]) -> Process:
        """Starts a command that waits for its reader, so that no output is lost."""
        return Process(finish(self._twin.stream(command, **options)))

    def spawn(self, command: Argv, **options: Unpack[CommandOptions]) -> Process:
        """Runs a command in the background. The sandbox keeps its output. `start` is another name for it."""
        return Process(finish(self._twin.spawn(command, **options)))

    start = spawn

    def open_shell(self, name: str | None = None, **options: Unpack[ShellOptions]) -> Shell:
        """Opens a shell that keeps its directory, variables and functions between commands."""
        return Shell(finish(self._twin.open_shell(name, **options)))

    def shell(self, name: str) -> Shell:
        """Returns a shell that any client has opened, or a fork's copy of its parent's."""
        return Shell(self._twin.shell(name))

    def process(self, process_id: str) -> Process:
        """Returns a command that was started earlier, by any client."""
        return Process(self._twin.process(process_id))

    def fork(
        self, count: int = 1, *, name: str | None = None, metadata: Metadata | None = None
    ) -> list["Sandbox"]:
        """Returns running copies of the sandbox, with its memory and processes."""
        children = finish(self._twin.fork(count, name=name, metadata=metadata))
        return [Sandbox(each.id, self._client) for each in children]

    def wait_ready(self) -> Self:
        """For one from `create_many(wait=False)`: waits until it runs, or raises why it will not."""
        finish(self._twin.wait_ready())
        return self

    def events(self, *, after: int | None = None) -> EventStream:
        """Streams the sandbox's lifecycle events from now on, or after the event with that sequence."""
        return EventStream(finish(self._twin.events(after=after)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete(missing_ok=True)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"


class Client(Blocking[AsyncClient]):
    """Connections to one server. Threads may share it."""

    list = blocking(AsyncClient.list)
    delete_many = blocking(AsyncClient.delete_many)
    snapshots = blocking(AsyncClient.snapshots)
    delete_snapshot = blocking(AsyncClient.delete_snapshot)
    store_template = blocking(AsyncClient.store_template)
    register_template = blocking(AsyncClient.register_template)
    set_secret = blocking(AsyncClient.set_secret)
    limit_secret = blocking(AsyncClient.limit_secret)
    bind_secret = blocking(AsyncClient.bind_secret)
    delete_secret = blocking(AsyncClient.delete_secret)
    secrets = blocking(AsyncClient.secrets)
    egress_events = blocking(AsyncClient.egress_events)
    egress_profiles = blocking(AsyncClient.egress_profiles)
    close = blocking(AsyncClient.close)

    def __init__(self, url: str | None = None, api_key: str | None = None) -> None:
        """By default `SPACE_API_URL` and `SPACE_API_KEY`, a saved context, or the server on this machine."""
        super().__init__(_OnBlockingTransport(url, api_key))
        self.templates = Templates(self._twin.templates)
        self.volumes = Volumes(self._twin.volumes)
        self.nodes = Nodes(self._twin.nodes)

    def create(self, template: str | None = None, **options: Unpack[SandboxOptions]) -> Sandbox:
        return Sandbox(finish(self._twin.create(template, **options)).id, self)

    def connect(self, sandbox_id: str) -> Sandbox:
        return Sandbox(finish(self._twin.connect(sandbox_id)).id, self)

    def create_many(
        self,
        count: int,
        template: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SandboxOptions],
    ) -> builtins.list[Sandbox]:
        """Creates all the sandboxes, or leaves none. Without `wait`, each starts or fails by itself."""
        made = finish(self._twin.create_many(count, template, wait=wait, **options))
        return [Sandbox(each.id, self, each._accepted) for each in made]

    def events(self, *, metadata: Metadata | None = None, after: int | None = None) -> EventStream:
        """Streams all sandboxes' lifecycle events from now on, or after the event with that sequence."""
        return EventStream(finish(self._twin.events(metadata=metadata, after=after)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _OnBlockingTransport(AsyncClient):
    def _make_transport(self, address: ServerAddress) -> Transport:
        return BlockingTransport(address)


def _default_client() -> Client:
    # By process too, since a forked child must not write to its parent's connections.
    return _client_for(find_address(), os.getpid())


@cache
def _client_for(address: ServerAddress, pid: int) -> Client:
    return Client()
