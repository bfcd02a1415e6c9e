"""Commands for snapshots."""

from typing import Annotated

import typer

from space.cli import options
from space.cli.lookup import id_of, snapshot_id_of
from space.cli.output import local_time, print_list
from space.cli.sandboxes import OneOrAll, open_client
from space.model.limits import MIB

app = typer.Typer(
    name="snapshot", help="Saved sandboxes; `space checkpoint` makes one.", no_args_is_help=True
)


@app.command()
def ls(
    sandbox: OneOrAll = None,
    as_json: options.Json = False,
) -> None:
    """List snapshots, newest first."""
    with open_client() as client:
        listed = client.snapshots(sandbox and id_of(sandbox))
    rows = [
        (
            info.id,
            info.sandbox_id,
            f"{info.size_bytes // MIB} MiB",
            local_time(info.created_at),
            info.name or "(last suspend)",
        )
        for info in listed
    ]
    print_list(listed, as_json, ("ID", "SANDBOX", "SIZE", "CREATED", "NAME"), rows)


@app.command()
def rm(
    snapshots: Annotated[list[str], typer.Argument(metavar="SNAPSHOT...", help="Its id or its name.")],
) -> None:
    """Delete named snapshots."""
    with open_client() as client:
        for snapshot_id in [snapshot_id_of(named) for named in snapshots]:
            client.delete_snapshot(snapshot_id)
