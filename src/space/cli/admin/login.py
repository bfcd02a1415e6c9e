"""Commands that save servers and their keys under names."""

import re
import sys
from typing import Annotated

import typer

from space.cli import options, values
from space.cli.admin import server
from space.cli.lookup import open_http
from space.installation import decode_text
from space.model.errors import InvalidRequest
from space.model.tenancy import NAME_PATTERN
from space.model.text import printable

app = typer.Typer()
contexts = typer.Typer(name="contexts", help="The servers that you have logged in to.", no_args_is_help=True)

_IDENTITY: server.Columns = {
    "ORGANIZATION": "organization",
    "PROJECT": "project",
    "KEY": "key_name",
    "ROLE": "role",
    "OPERATOR": "is_operator",
}


@app.command()
def login(
    url: str,
    name: Annotated[str | None, typer.Option(help="For the context.  [default: the server's host]")] = None,
) -> None:
    """Save a server as the current context. The API key is asked for, or read from the input."""
    from urllib.parse import urlsplit

    from space.client.address import find_address, origin_of
    from space.client.saved_logins import LOCAL, Logins, SavedLogin
    from space.client.transport import finish

    logins, parts = Logins.read(), urlsplit(origin_of(url))
    name = (name or re.sub(r"[^\w.]+", "-", parts.netloc).strip("-")[:63]).lower()
    if name == LOCAL or not re.fullmatch(NAME_PATTERN, name):
        raise typer.BadParameter(
            f"use up to 63 letters, digits, dots and dashes, and not {LOCAL}", param_hint="--name"
        )
    if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        typer.echo("Warning: without https, the key crosses the network in clear.", err=True)
    with open_http(address := find_address(url, _ask_key())) as http:
        who = finish(http.call("GET", "/v1/whoami"))
    logins.contexts[name], logins.current = SavedLogin(address.url, address.api_key), name
    logins.write()
    message = f"Context {name} is now current: {who['role']} of {who['organization']} at {address.url}"
    typer.echo(printable(message), err=True)
    _warn_if_overridden()


@app.command()
def logout(
    name: Annotated[str | None, typer.Argument(help="By default the current context.")] = None,
) -> None:
    """Forget a context. Its key stays valid until it is revoked."""
    from space.client.saved_logins import LOCAL, Logins

    logins = Logins.read()
    if not logins.get(name := (name or values.named_context() or logins.current).lower()):
        raise InvalidRequest("the local server needs no login, so there is none to forget")
    del logins.contexts[name]
    logins.current = LOCAL if logins.current == name else logins.current
    logins.write()


@app.command()
def whoami(as_json: options.Json = False) -> None:
    """Say whose key is in use, and what it may do."""
    server.show(server.call("GET", "whoami"), _IDENTITY, as_json)


@contexts.command("list")
def list_contexts(as_json: options.Json = False) -> None:
    """List the contexts, without their keys."""
    from space.client.saved_logins import LOCAL, Logins

    logins = Logins.read()
    urls = {LOCAL: None} | {name: each.url for name, each in logins.contexts.items()}
    rows = [{"name": name, "url": url, "is_current": name == logins.current} for name, url in urls.items()]
    server.show(rows, {"NAME": "name", "URL": "url", "CURRENT": "is_current"}, as_json)
    _warn_if_overridden()


@contexts.command()
def use(name: Annotated[str, typer.Argument(autocompletion=options.context_names)]) -> None:
    """Make a context the current one; `local` is the server on this machine."""
    from space.client.saved_logins import Logins

    (logins := Logins.read()).get(name.lower())
    logins.current = name.lower()
    logins.write()
    _warn_if_overridden()


def _warn_if_overridden() -> None:
    from space.client.saved_logins import overriding_variable

    if name := overriding_variable():
        typer.echo(f"Warning: {name} is set, so the current context is not used.", err=True)


def _ask_key() -> str:
    """Prompts for the key or reads it. It is never an argument, which other users could see."""
    if sys.stdin.isatty():
        key = str(typer.prompt("API key", hide_input=True, err=True))
    else:
        try:
            key = decode_text(sys.stdin.buffer.read(4096))
        except UnicodeDecodeError:
            raise InvalidRequest("the input is not text, so it is no API key") from None
    if not key.strip():
        raise InvalidRequest("there is no API key on the input")
    return key
