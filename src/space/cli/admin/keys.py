"""Commands for API keys."""

import json
import re
from typing import Annotated

import typer

from space.cli import options, values
from space.cli.admin import server
from space.model.errors import InvalidRequest, NotFound
from space.model.ids import UUID_PATTERN
from space.model.tenancy import DEFAULT, Role
from space.model.text import printable

app = typer.Typer(name="keys", help="API keys.", no_args_is_help=True)

_COLUMNS: server.Columns = {
    "ID": "id",
    "PROJECT": "project",
    "NAME": "name",
    "ROLE": "role",
    "OPERATOR": "is_operator",
    "CREATED": "created_at",
    "EXPIRES": "expires_at",
}


@app.command("list")
def list_keys(organization: server.Organization = None, as_json: options.Json = False) -> None:
    """List keys, without their secrets."""
    server.show(server.list_all("api-keys", organization=organization), _COLUMNS, as_json)


@app.command()
def create(
    name: str,
    role: Annotated[Role, typer.Option(case_sensitive=False)] = Role.MEMBER,
    expires_in: Annotated[str | None, typer.Option(metavar="DURATION", help="Such as 12h or 90d.")] = None,
    project: str = DEFAULT,
    organization: server.Organization = None,
    operator: Annotated[bool, typer.Option("--operator", help="For the whole server too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Create a key and print it. It is never shown again."""
    life_s = values.seconds(expires_in, "--expires-in")
    body = {"name": name, "role": role, "project": project, "organization": organization}
    created = server.call(
        "POST", "api-keys", body={**body, "is_operator": operator, "expires_in": life_s and f"{life_s:f}s"}
    )
    print(json.dumps(created, indent=2) if as_json else printable(created["key"]))


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="Its id, its name, or PROJECT/NAME.")],
    organization: server.Organization = None,
) -> None:
    """Revoke a key. What it has open is cut at once."""
    if key.lower().startswith(("spk_", "e2b_")):
        raise InvalidRequest("give the key's name or id, not its secret; `space admin whoami` says the name")
    ids = [key]
    if not re.fullmatch(UUID_PATTERN, key):
        listed = server.list_all("api-keys", organization=organization)
        ids = [
            each["id"]
            for each in listed
            if key.lower() in (each["name"], f"{each['project']}/{each['name']}")
        ]
    if not ids:
        raise NotFound(f"there is no API key {printable(key)}")
    if len(ids) > 1:
        raise InvalidRequest(f"several projects have a key named {key}; write PROJECT/NAME")
    server.call("DELETE", "api-keys", ids[0])
