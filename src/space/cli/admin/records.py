"""Commands for what the server has counted and kept: usage, the audit trail, disks and garbage."""

from collections.abc import Callable
from typing import Annotated

import typer

from space.cli import options
from space.cli.admin import server
from space.model.limits import MIB
from space.model.tenancy import AuditOutcome, Quota

app = typer.Typer()

Moment = Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2030-01-31, in UTC.")]
Limit = Annotated[int, typer.Option(min=1)]

_TOTALS: server.Columns = {
    "HOURS": lambda each: f"{each['running_seconds'] / 3600:.3f}",
    "VCPU HOURS": lambda each: f"{each['vcpu_seconds'] / 3600:.3f}",
    "GIB HOURS": lambda each: f"{each['memory_mib_seconds'] / 1024 / 3600:.3f}",
}
_EVENT: server.Columns = {
    "TIME": "at",
    "ACTOR": lambda event: event["actor"] + " (console)" * event["by_console"],
    "ACTION": "action",
    "STATUS": "status",
    "SUBJECT": lambda event: event["subject"] or event["path"],
}


@app.command()
def usage(
    organization: server.Organization = None,
    since: Moment = None,
    until: Moment = None,
    by_sandbox: Annotated[bool, typer.Option("--by-sandbox", help="Each sandbox's totals.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show what an organization holds now, and has used; by default this month."""
    query = {"organization": organization, "since": since, "until": until}
    if by_sandbox:
        rows = server.list_all("usage/sandboxes", None, **query)
        server.show(rows, {"SANDBOX": "sandbox_id", **_TOTALS}, as_json)
        return
    used = server.call("GET", "usage", query=query)
    if as_json:
        server.show(used, {}, as_json)
        return
    held = [{"name": quota, "held": used["in_use"][quota], "most": used["quotas"][quota]} for quota in Quota]
    server.show(held, {"RESOURCE": "name", "IN USE": "held", "QUOTA": "most"}, as_json)
    print()
    server.show(used | used["totals"], {"SINCE": "since", "UNTIL": "until", **_TOTALS}, as_json)


@app.command()
def audit(
    organization: server.Organization = None,
    search: Annotated[str | None, typer.Option(metavar="WORDS", help="All must occur in the entry.")] = None,
    key_id: Annotated[str | None, typer.Option(metavar="ID", help="Only this key's requests.")] = None,
    outcome: Annotated[AuditOutcome | None, typer.Option(case_sensitive=False)] = None,
    since: Moment = None,
    until: Moment = None,
    limit: Limit = 50,
    as_json: options.Json = False,
) -> None:
    """List what keys have changed or been forbidden, newest first. Without --org, an operator sees all."""
    wanted = {"search": search, "key_id": key_id, "outcome": outcome, "since": since, "until": until}
    server.show(server.list_all("audit-events", limit, organization=organization, **wanted), _EVENT, as_json)


@app.command()
def disk(as_json: options.Json = False) -> None:
    """Show what takes each node's disk."""
    disks = server.call("GET", "disks")["data"]
    server.show(disks, {"NODE": "node", **_sizes("free", "cached", "budget")}, as_json)
    if not as_json:
        print()
        rows = [each | usage | {"kind": kind} for each in disks for kind, usage in each["kinds"].items()]
        server.show(
            rows, {"NODE": "node", "KIND": "kind", "COUNT": "count", **_sizes("size", "unused")}, False
        )


@app.command()
def gc(
    empty_caches: Annotated[
        bool,
        typer.Option("--empty-caches", help="Also all unused files that a node can make or fetch again."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Remove now what nothing needs any more, and count it."""
    removed = server.call("POST", "garbage:collect", query={"empty_caches": empty_caches or None})
    counts = {name.upper(): name for name in removed if name != "cache_bytes"}
    server.show(removed, {**counts, **_sizes("cache")}, as_json)


def _sizes(*names: str) -> server.Columns:
    def in_mib(name: str) -> Callable[[server.Json], str]:
        return lambda row: f"{row[f'{name}_bytes'] // MIB} MiB"

    return {name.upper(): in_mib(name) for name in names}
