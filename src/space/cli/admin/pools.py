"""An operator's commands for warm pools."""

from typing import Annotated

import typer

from space.cli import options, values
from space.cli.admin import server
from space.model.template import DEFAULT_TEMPLATE

app = typer.Typer(name="pools", help="Sandboxes that are started before anyone asks.", no_args_is_help=True)

_COLUMNS: server.Columns = {
    "ORGANIZATION": "organization",
    "TEMPLATE": "template",
    "RUNTIME": "runtime",
    "VCPU": "vcpu",
    "MEMORY MIB": "memory_mib",
    "DISK MIB": "disk_mib",
    "SIZE": "size",
    "READY": "ready",
    "HIT RATE": lambda pool: (
        None if pool["hit_rate"] is None else f"{pool['hit_rate']:.0%} of {pool['hits'] + pool['misses']}"
    ),
    "SOURCE": "source",
    "NOTE": lambda pool: pool["problem"] or "",
}


@app.command("list")
def list_pools(as_json: options.Json = False) -> None:
    """List the pools, with their hit rates over the last hour."""
    server.show(server.list_all("pools"), _COLUMNS, as_json)


@app.command("set")
def set_pool(
    template: options.TemplateName,
    size: Annotated[int, typer.Argument(min=0, help="On each host; on Kubernetes, in all.")],
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    organization: server.Organization = None,
) -> None:
    """Set a pool's size, over any that the settings give it."""
    which = {"template": template, "organization": organization}
    server.call(
        "PUT", "pools", body={**which, **values.sandbox_options(runtime, vcpu, memory, disk), "size": size}
    )


@app.command()
def delete(
    template: options.TemplateName = DEFAULT_TEMPLATE,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    organization: server.Organization = None,
) -> None:
    """Undo `set`: the pool goes, or has the settings' size again."""
    which = {"template": template, "organization": organization}
    server.call("DELETE", "pools", query={**which, **values.sandbox_options(runtime, vcpu, memory, disk)})
