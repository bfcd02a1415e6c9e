"""Commands for secrets."""

import getpass
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import options
from space.cli.local_server import ensure_server, gain_control
from space.cli.lookup import id_of
from space.cli.options import require_local
from space.cli.output import local_time, print_list
from space.cli.sandboxes import open_client
from space.installation import decode_text
from space.model import limits
from space.model.errors import Conflict, InvalidRequest
from space.model.lists import split_at_commas

if TYPE_CHECKING:
    from space.client.egress import SecretScope

app = typer.Typer(name="secret", help="Credentials that the gateway adds to requests.", no_args_is_help=True)

Organization = Annotated[bool, typer.Option("--organization", help="The organization's, not the project's.")]
OfSandbox = Annotated[str | None, typer.Option("--sandbox", help="One sandbox's, by its id or name.")]
_HOST = typer.Option("--host", metavar="HOST[:PORT]", help="Where it may be sent, or *.DOMAIN. Repeatable.")
Headers = Annotated[
    list[str] | None,
    typer.Option(
        "--header", metavar="NAME", help="One that it may go in, besides the usual; '' for none. Repeatable."
    ),
]
Queries = Annotated[
    list[str] | None,
    typer.Option(
        "--query", metavar="NAME", help="A query parameter that it may go in; '' for none. Repeatable."
    ),
]


@app.command("set")
def store(
    name: str,
    hosts: Annotated[list[str] | None, _HOST] = None,
    headers: Headers = None,
    queries: Queries = None,
    organization: Organization = False,
    sandbox: OfSandbox = None,
    rate_limit: Annotated[
        int | None, typer.Option(metavar="N", help="Uses a minute; 0 for no limit. By default it stays.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask or warn if the name exists, or was revoked.")
    ] = False,
    no_clobber: Annotated[
        bool, typer.Option("--no-clobber", "-n", help="Fail if the name exists, or was revoked.")
    ] = False,
) -> None:
    """Store a secret for its hosts, or give it a new value, from standard input or a prompt."""
    if yes and no_clobber:
        raise typer.BadParameter("give --yes or --no-clobber, not both")
    scope = _scope(organization, sandbox)
    try:
        piped = (
            None if sys.stdin.isatty() else decode_text(sys.stdin.buffer.read(4 * limits.MAX_SECRET_CHARS))
        )
    except UnicodeDecodeError:
        raise InvalidRequest("the value is not text") from None
    value = getpass.getpass(f"Value of {name}: ") if piped is None else piped
    ensure_server(assume_yes=False)
    with open_client() as client:
        put = partial(
            client.set_secret,
            name,
            value,
            hosts=_split(hosts or []) or None,
            headers=_names(headers),
            query_parameters=_names(queries),
            rate_limit_per_minute=rate_limit,
            **scope,
        )
        # A script rotates a secret by storing it again.
        replace, reinstate = yes or not (piped is None or no_clobber), yes
        while True:
            try:
                put(replace=replace, reinstate=reinstate)
                return
            except Conflict as conflict:
                reason = conflict.details.get("reason")
                if no_clobber or reason not in ("exists", "revoked"):
                    raise
                if reason == "exists":
                    _confirm(f"There is already a secret named {name}. Replace its value?")
                    replace = True
                    continue
                effect = f"{conflict.message}; storing it makes it live for every sandbox that names it"
                if piped is None:
                    _confirm(f"Warning: {effect}. Store it?")
                elif hosts:
                    warnings.warn(effect, stacklevel=1)
                else:
                    raise
                reinstate = True


@app.command()
def limit(
    name: str,
    per_minute: Annotated[int, typer.Argument(metavar="N", min=0, help="Uses a minute; 0 for no limit.")],
    organization: Organization = False,
    sandbox: OfSandbox = None,
) -> None:
    """Change a secret's rate limit, and keep its value."""
    with open_client() as client:
        client.limit_secret(name, per_minute, **_scope(organization, sandbox))


@app.command()
def bind(
    name: str,
    hosts: Annotated[list[str], _HOST],
    headers: Headers = None,
    queries: Queries = None,
    organization: Organization = False,
    sandbox: OfSandbox = None,
) -> None:
    """Change where a secret may go, and keep its value. It needs an admin's key."""
    with open_client() as client:
        client.bind_secret(
            name,
            _split(hosts),
            headers=_names(headers),
            query_parameters=_names(queries),
            **_scope(organization, sandbox),
        )


@app.command()
def ls(as_json: options.Json = False) -> None:
    """List secrets. Nothing shows their values."""
    with open_client() as client:
        listed = client.secrets()
    rows = [
        (
            info.name,
            info.sandbox_id or info.scope,
            " ".join(info.hosts) or "none",
            " ".join([*info.headers, *(f"?{name}" for name in info.query_parameters)]),
            str(info.rate_limit_per_minute or ""),
            local_time(info.updated_at),
        )
        for info in listed
    ]
    print_list(listed, as_json, ("NAME", "SCOPE", "HOSTS", "HEADERS", "USES A MINUTE", "UPDATED"), rows)


@app.command()
def rm(name: str, organization: Organization = False, sandbox: OfSandbox = None) -> None:
    """Revoke a secret, also for running sandboxes."""
    with open_client() as client:
        client.delete_secret(name, **_scope(organization, sandbox))


@app.command()
def rotate_key() -> None:
    """Re-encrypt this machine's stored data under a new key. Exits with 1 if a value does not open."""
    from space.host import keys
    from space.host.accounts import require_root
    from space.settings import load_settings

    require_local()
    gain_control()
    require_root("rotating the key")
    done, unopened = keys.rotate(load_settings())
    typer.echo(
        f"Secrets now under the new key: {done}."
        + (f" Not opened by any key: {unopened}." if unopened else "")
        + " The server is re-encrypting the object store.",
        err=True,
    )
    raise typer.Exit(int(unopened > 0))


@app.command()
def add_key(file: Path) -> None:
    """Add a key to a keyring's file, and print its id. It encrypts nothing until `use-key`."""
    from space.host import keys

    print(keys.add_to_file(file))


@app.command()
def use_key(file: Path, key_id: str) -> None:
    """Make a key in a keyring's file the one that encrypts. An api that gets the file re-encrypts."""
    from space.host import keys

    keys.use_in_file(file, key_id)


def _confirm(question: str) -> None:
    if not typer.confirm(question, err=True):
        raise typer.Exit(1)


def _names(given: list[str] | None) -> list[str] | None:
    """None keeps the stored names. An empty one is the way to give none."""
    return list(filter(None, given)) if given else None


def _split(hosts: list[str]) -> list[str]:
    return [host for text in hosts for host in split_at_commas(text)]


def _scope(organization: bool, sandbox: str | None) -> "SecretScope":
    return {"scope": "organization" if organization else None, "sandbox_id": sandbox and id_of(sandbox)}
