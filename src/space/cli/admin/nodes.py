"""An operator's commands for a cluster's nodes."""

import time
from typing import Annotated

import typer

from space.cli import options
from space.cli.admin import server
from space.cli.output import print_list
from space.cli.sandboxes import open_client
from space.model.errors import OperationFailed
from space.model.text import printable

app = typer.Typer(name="nodes", help="The hosts that run sandboxes.", no_args_is_help=True)

_POLL_INTERVAL_S = 0.5


@app.command("list")
def list_nodes(as_json: options.Json = False) -> None:
    """List the nodes."""
    with open_client() as client:
        listed = client.nodes.list()
    rows = [
        (
            node.name,
            node.state,
            str(node.sandboxes),
            f"{node.used_mib or 0}/{node.capacity_mib} MiB",
            f"{node.committed_mib} MiB",
            printable(",".join(node.runtimes)),
            node.address or "",
            printable(node.problem or ""),
        )
        for node in listed
    ]
    print_list(
        listed,
        as_json,
        ("NAME", "STATE", "SANDBOXES", "MEMORY", "PROMISED", "RUNTIMES", "ADDRESS", "NOTE"),
        rows,
    )


@app.command()
def invite(
    name: Annotated[str | None, typer.Argument(help="For the new host.")] = None,
    data_plane: Annotated[bool, typer.Option("--data-plane", help="For an api that only streams.")] = False,
    kubernetes: Annotated[bool, typer.Option("--kubernetes", help="For the DaemonSet's workers.")] = False,
) -> None:
    """Print an invitation for `space up --join FILE`. It is a secret. A host's works once, within a day."""

    if bool(name) + data_plane + kubernetes != 1:
        raise typer.BadParameter("give a NAME, or else --data-plane or --kubernetes")
    body = {"name": name.lower()} if name else {"role": "data-plane" if data_plane else "kubernetes"}
    print(server.call("POST", "nodes:invite", body=body)["invitation"])


@app.command()
def cordon(name: str) -> None:
    """Keep new sandboxes off a node."""
    with open_client() as client:
        client.nodes.cordon(name.lower())


@app.command()
def uncordon(name: str) -> None:
    """End a cordon or a drain."""
    with open_client() as client:
        client.nodes.uncordon(name.lower())


@app.command()
def drain(
    name: str,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait; 0 returns at once.")] = 1800,
) -> None:
    """Cordon a node, and suspend its sandboxes. Each can then wake on another."""
    deadline = time.monotonic() + timeout
    with open_client() as client:
        node = client.nodes.drain(name.lower())
        while timeout and node.sandboxes:
            if time.monotonic() > deadline:
                raise OperationFailed(
                    f"{node.name} still has {node.sandboxes} sandboxes, and the drain goes on",
                    hint="GET /v1/lifecycle-events says why a suspend failed.",
                )
            time.sleep(_POLL_INTERVAL_S)
            node = next((each for each in client.nodes.list() if each.name == node.name), node)
    if node.state == "lost":
        raise OperationFailed(f"{node.name} is lost, so its sandboxes are stopped and not suspended")


@app.command()
def remove(name: str) -> None:
    """Forget a node that is lost or has never joined. Its certificates are invalid from then on."""
    with open_client() as client:
        client.nodes.remove(name.lower())
