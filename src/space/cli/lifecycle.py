"""Commands that pause, stop, resize, save and copy sandboxes."""

import json
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import options, values
from space.cli.lookup import id_of
from space.cli.output import json_of
from space.cli.sandboxes import SANDBOX_HELP, One, OneOrAll, connected, open_client, undoing_if_terminated
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.text import printable

if TYPE_CHECKING:
    from space.client import Sandbox

app = typer.Typer()

Several = Annotated[list[str], typer.Argument(metavar="SANDBOX...", help=SANDBOX_HELP)]

_FILES = {
    "snapshot": "it has the files of its last snapshot",
    "template": "none of its files could be kept, so it has the template's",
}


@app.command()
def pause(sandboxes: Several) -> None:
    """Freeze sandboxes in memory. They keep their room on the host, and do not survive its crash."""
    _for_each(sandboxes, lambda sandbox: sandbox.pause())


@app.command()
def suspend(sandboxes: Several) -> None:
    """Store sandboxes durably, memory and disk, and free their room on the host."""
    _for_each(sandboxes, lambda sandbox: sandbox.suspend())


@app.command()
def wake(sandboxes: Several) -> None:
    """Undo a pause or a suspend."""
    _for_each(sandboxes, lambda sandbox: sandbox.wake())


@app.command()
def stop(sandboxes: Several) -> None:
    """End sandboxes' processes, store their files durably, and free their room on the host."""
    _for_each(sandboxes, lambda sandbox: sandbox.stop())


@app.command()
def start(
    sandboxes: Several,
    runtime: Annotated[str | None, typer.Option(help="By default, the one that each had.")] = None,
) -> None:
    """Boot stopped, failed or suspended sandboxes from their disks. Their processes are gone."""

    def from_disk(sandbox: "Sandbox") -> None:
        if note := _FILES.get(sandbox.start_from_disk(runtime=runtime)):
            typer.echo(f"space: {sandbox.id}: {note}", err=True)

    _for_each(sandboxes, from_disk)


@app.command()
def resize(
    sandboxes: Several,
    vcpu: Annotated[int | None, typer.Option(help="Virtual processors.")] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", "-m", metavar="SIZE", help="MiB, or a size such as 2G.")
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Stop and start them if need be, which ends their processes.")
    ] = False,
) -> None:
    """Change sandboxes' vCPUs or memory: at once if the runtime can, and otherwise at their next start."""
    if vcpu is None and memory is None:
        raise typer.BadParameter("give --vcpu, --memory or both")
    memory_mib = values.mebibytes(memory, "--memory")

    def change(sandbox: "Sandbox") -> None:
        with warnings.catch_warnings(action="ignore" if restart else None):  # That the size is pending.
            info = sandbox.resize(vcpu=vcpu, memory_mib=memory_mib)
        if restart and info.pending_resources and info.state not in ("stopped", "failed"):
            sandbox.stop()
            sandbox.start_from_disk()

    _for_each(sandboxes, change)


@app.command()
def fork(
    sandbox: One,
    count: Annotated[int, typer.Option("--count", "-n", help="How many copies.")] = 1,
    name: Annotated[
        str | None, typer.Option(help="For the copy. Several are named NAME-1 and so on.")
    ] = None,
    metadata: options.Metadata = None,
    as_json: options.Json = False,
) -> None:
    """Make running copies of a sandbox, with its memory and processes, and print their ids."""
    with undoing_if_terminated():
        children = connected(sandbox).fork(count, name=name, metadata=values.pairs(metadata))
    ids = [child.id for child in children]
    print(json.dumps(ids) if as_json else "\n".join(ids))


@app.command()
def checkpoint(
    sandbox: One, name: Annotated[str | None, typer.Argument(help="By default, one is made up.")] = None
) -> None:
    """Store a named snapshot of a sandbox, which goes on running, and print the snapshot's id."""
    print(connected(sandbox).checkpoint(name).id)


@app.command()
def rollback(sandbox: One, snapshot: Annotated[str, typer.Argument(help="Its name or id.")]) -> None:
    """Run a sandbox on from one of its snapshots. All that it has done since is lost."""
    connected(sandbox).rollback(snapshot)


@app.command()
def set_timeout(
    sandbox: One, duration: Annotated[str, typer.Argument(help="Such as 90s, 30m or 2h.")]
) -> None:
    """Set how long a sandbox may be idle, counting from now."""
    connected(sandbox).set_timeout(values.seconds(duration, "DURATION") or 0)


@app.command()
def events(
    sandbox: OneOrAll = None,
    metadata: options.Metadata = None,
    after: Annotated[
        int | None, typer.Option(min=0, help="A sequence to go on from; 0 for all that are kept.")
    ] = None,
    as_json: options.JsonLines = False,
) -> None:
    """Print what happens to sandboxes from now on, until interrupted."""
    from space.client import Sandbox

    if sandbox and metadata:
        raise typer.BadParameter("it cannot go with a sandbox", param_hint="--metadata")
    with open_client() as client:
        stream = (
            Sandbox(id_of(sandbox), client).events(after=after)
            if sandbox
            else client.events(metadata=values.pairs(metadata), after=after)
        )
        for event in stream:
            words = [
                event.sequence,
                f"{event.at.astimezone():%H:%M:%S}",
                event.sandbox_id,
                event.operation,
                event.state,
                event.reason,
            ]
            print(
                json_of(event) if as_json else printable(" ".join(map(str, filter(None, words)))),
                flush=True,
            )


def _for_each(sandboxes: list[str], act: Callable[["Sandbox"], None]) -> None:
    """Acts on each sandbox. One failure does not stop the rest."""
    failed = False
    for named in sandboxes:
        try:
            act(connected(named))
        except SpaceError as error:
            if len(sandboxes) == 1 or isinstance(error, ServiceUnavailable):
                raise
            typer.echo(f"space: {printable(f'{named}: {error.message}')}", err=True)
            failed = True
    raise typer.Exit(int(failed))
