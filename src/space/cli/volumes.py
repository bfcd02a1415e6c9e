"""Commands for volumes."""

from typing import Annotated

import typer

from space.cli import options, values
from space.cli.local_server import ensure_server
from space.cli.output import local_time, print_list
from space.cli.sandboxes import open_client
from space.model.text import printable

app = typer.Typer(
    name="volume", help="Disks that outlive sandboxes; --volume mounts one.", no_args_is_help=True
)


@app.command()
def create(
    name: str,
    size: Annotated[str | None, typer.Option(help="MiB, or a size such as 20G.  [default: 10G]")] = None,
    yes: options.Yes = False,
) -> None:
    """Create an empty volume and print its id."""
    size_mib = values.mebibytes(size, "--size")
    ensure_server(yes)
    with open_client() as client:
        print(client.volumes.create(name, size_mib=size_mib).id)


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List volumes, newest first."""
    with open_client() as client:
        listed = client.volumes.list()
    rows = [
        (
            info.name,
            f"{info.size_mib} MiB",
            local_time(info.saved_at),
            info.writer_id or "",
            printable(info.failure or ""),
        )
        for info in listed
    ]
    print_list(listed, as_json, ("NAME", "SIZE", "SAVED", "WRITER", "NOTE"), rows)


@app.command()
def grow(name: str, size: Annotated[str, typer.Argument(help="MiB, or a size such as 20G.")]) -> None:
    """Make a volume larger, while it has no writer."""
    with open_client() as client:
        client.volumes.grow(name, size_mib=values.mebibytes(size, "SIZE") or 0)


@app.command()
def release(
    name: str,
    discard: Annotated[bool, typer.Option("--discard", help="Confirms that its changes are lost.")] = False,
) -> None:
    """Take a volume from its writer and keep its last save. To save the rest, delete that sandbox."""
    if not discard:
        raise typer.BadParameter("this loses the writer's changes, so add --discard; `space rm` saves them")
    with open_client() as client:
        client.volumes.release(name)


@app.command()
def rm(names: list[str]) -> None:
    """Delete volumes."""
    with open_client() as client:
        for name in names:
            client.volumes.delete(name)
