"""Commands for organizations, their quotas and their projects."""

import re
from typing import Annotated

import typer

from space.cli import options, values
from space.cli.admin import server

app = typer.Typer(name="orgs", help="Organizations and their quotas.", no_args_is_help=True)
projects = typer.Typer(name="projects", help="An organization's projects.", no_args_is_help=True)

Count = Annotated[str | None, typer.Option(metavar="N|none")]
Size = Annotated[str | None, typer.Option(metavar="SIZE|none", help="MiB, or a size such as 64G.")]
Rate = Annotated[str | None, typer.Option(metavar="N|none", help="Requests a second; none is the setting's.")]

_COLUMNS: server.Columns = {
    "NAME": "name",
    "SANDBOXES": lambda each: each["quotas"]["sandboxes"],
    "VCPU": lambda each: each["quotas"]["vcpu"],
    "MEMORY MIB": lambda each: each["quotas"]["memory_mib"],
    "STORAGE MIB": lambda each: each["quotas"]["storage_mib"],
    "RATE": "requests_per_second",
    "CREATED": "created_at",
}
_PROJECT_COLUMNS: server.Columns = {"NAME": "name", "ORGANIZATION": "organization", "CREATED": "created_at"}


@app.command("list")
def list_organizations(as_json: options.Json = False) -> None:
    """List organizations, with their quotas."""
    server.show(server.list_all("organizations"), _COLUMNS, as_json)


@app.command()
def create(
    name: str,
    sandboxes: Count = None,
    vcpu: Count = None,
    memory: Size = None,
    storage: Size = None,
    rate: Rate = None,
    as_json: options.Json = False,
) -> None:
    """Create an organization, with a project named default."""
    body = {"name": name} | _limits(sandboxes, vcpu, memory, storage, rate)
    server.show(server.call("POST", "organizations", body=body), _COLUMNS, as_json)


@app.command("set")
def set_limits(
    name: str,
    sandboxes: Count = None,
    vcpu: Count = None,
    memory: Size = None,
    storage: Size = None,
    rate: Rate = None,
    as_json: options.Json = False,
) -> None:
    """Change the limits that are given."""
    body = _limits(sandboxes, vcpu, memory, storage, rate)
    changed = server.call("PATCH", "organizations", name, body=body)
    server.show(changed, _COLUMNS, as_json)
    for quota, most in body["quotas"].items():
        if most is not None and (used := changed.get("in_use", {}).get(quota, 0)) > most:
            typer.echo(
                f"Warning: the quota for {quota} is now {most}, and {used} are in use. "
                "Nothing is removed, but requests for more will fail.",
                err=True,
            )


@app.command()
def delete(name: str) -> None:
    """Delete an organization that holds no data, with its keys and secrets."""
    server.call("DELETE", "organizations", name)


@projects.command("list")
def list_projects(organization: server.Organization = None, as_json: options.Json = False) -> None:
    """List projects."""
    server.show(server.list_all("projects", organization=organization), _PROJECT_COLUMNS, as_json)


@projects.command("create")
def create_project(
    name: str, organization: server.Organization = None, as_json: options.Json = False
) -> None:
    """Create a project."""
    created = server.call("POST", "projects", body={"name": name, "organization": organization})
    server.show(created, _PROJECT_COLUMNS, as_json)


@projects.command("delete")
def delete_project(name: str, organization: server.Organization = None) -> None:
    """Delete a project that holds no data, with its keys and secrets."""
    server.call("DELETE", "projects", name, query={"organization": organization})


def _limits(
    sandboxes: str | None, vcpu: str | None, memory: str | None, storage: str | None, rate: str | None
) -> server.Json:
    given = {"sandboxes": sandboxes, "vcpu": vcpu, "memory_mib": memory, "storage_mib": storage}
    quotas = {name: _amount(text, name) for name, text in given.items() if text is not None}
    return {"quotas": quotas, **({} if rate is None else {"requests_per_second": _amount(rate, "rate")})}


def _amount(text: str, name: str) -> int | None:
    option = f"--{name.removesuffix('_mib')}"
    if (text := text.strip().lower()) == "none":
        return None
    if name.endswith("_mib"):
        return values.mebibytes(text, option)
    if not re.fullmatch("[0-9]{1,15}", text):
        raise typer.BadParameter("write a whole number, or none", param_hint=option)
    return int(text)
