"""The command that serves sandboxes to an agent."""

import os
import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import missing_parts, mounts, options, policies, values
from space.cli.local_server import ensure_server
from space.cli.lookup import snapshot_id_of
from space.cli.sandboxes import connected
from space.model.errors import HostError
from space.model.template import INTERPRETER_TEMPLATE

if TYPE_CHECKING:
    from space.mcp.config import ServerConfig
    from space.mcp.http import HttpEndpoint

app = typer.Typer()

_MIN_TOKEN_CHARS = 16
_FOR_NEW_SANDBOXES = (
    "template snapshot runtime vcpu memory disk volume env env_file metadata image pull "
    "allow deny profile secret policy_file max_lifetime orphan_timeout"
)
_FOR_HTTP = "listen port token_file allowed_host"


@app.command()
def mcp(
    context: typer.Context,
    template: Annotated[
        str | None, typer.Option("--template", "-t", help=f"[default: {INTERPRETER_TEMPLATE}]")
    ] = None,
    image: options.Image = None,
    pull: options.Pull = None,
    sandbox: Annotated[
        str | None, typer.Option(help="Work in this one, by its id or name. It is never deleted.")
    ] = None,
    snapshot: Annotated[
        str | None, typer.Option(help="Run on from this snapshot, by its id or name.")
    ] = None,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    volume: options.Volume = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    profile: options.Profile = None,
    secret: options.Secret = None,
    policy_file: options.PolicyFile = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    metadata: options.Metadata = None,
    user: options.User = None,
    keep: Annotated[bool, typer.Option("--keep", help="Leave sandboxes and checkpoints at exit.")] = False,
    max_lifetime: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Delete a sandbox after this long, even if it is busy."),
    ] = None,
    orphan_timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION", help="If this is killed, its sandboxes last so long.  [default: 24h]"
        ),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="For commands and code, unless the model gives one.")
    ] = "50s",
    max_output: Annotated[
        int, typer.Option(metavar="BYTES", min=1000, max=200_000, help="Cut each stream or file to this.")
    ] = 16_000,
    max_forks: Annotated[int, typer.Option(min=0, help="At once; 0 removes the tool.")] = 4,
    max_checkpoints: Annotated[int, typer.Option(min=0, help="At once; 0 removes the tools.")] = 16,
    http: Annotated[
        bool, typer.Option("--http", help="Serve streamable HTTP. It needs SPACE_MCP_TOKEN or --token-file.")
    ] = False,
    listen: Annotated[str | None, typer.Option(metavar="ADDRESS", help="[default: 127.0.0.1]")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="0 picks a free one.  [default: 8090]")
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Holds the Bearer token that clients must send.")
    ] = None,
    allowed_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that clients call this server by.")
    ] = None,
    yes: options.Yes = False,
) -> None:
    """Give an agent a sandbox, as MCP tools. Starts the local server if none is configured."""
    if sandbox is not None:
        _refuse(context, _FOR_NEW_SANDBOXES, "it cannot go with --sandbox, which stays as it was made")
    if keep:
        _refuse(context, "orphan_timeout", "it cannot go with --keep")
    if not http:
        _refuse(context, _FOR_HTTP, "it needs --http")
        if str(policy_file) == "-":
            raise typer.BadParameter(
                "standard input carries the protocol; give a file", param_hint="--policy"
            )
    sandbox_options = values.sandbox_options(runtime, vcpu, memory, disk)
    sandbox_options.update(values.image_options(image, pull, template, snapshot))
    sandbox_options["network_policy"] = policies.policy_from(allow, deny, profile, secret, policy_file)
    sandbox_options["env"] = values.variables(env, env_file)
    sandbox_options.update(mounts.mount_options(volume))
    sandbox_options["metadata"] = values.pairs(metadata)
    sandbox_options["max_lifetime"] = values.seconds(max_lifetime, "--max-lifetime")
    timeout_s = _at_least_a_second(timeout, "--timeout")
    orphan_timeout_s = _at_least_a_second(orphan_timeout or "24h", "--orphan-timeout")
    endpoint = _endpoint(listen, port, _token(token_file), allowed_host or []) if http else None

    # Otherwise on first use: a client would not wait through a first set-up for the handshake.
    if http or sandbox is not None or snapshot is not None:
        ensure_server(yes)
    sandbox_options["snapshot"] = None if snapshot is None else snapshot_id_of(snapshot)

    from space.mcp.config import ServerConfig
    from space.mcp.http import MAX_IMAGE_BYTES
    from space.mcp.serving import MAX_STDIO_IMAGE_BYTES

    config = ServerConfig(
        template=template or (None if snapshot or image else INTERPRETER_TEMPLATE),
        options=sandbox_options,
        sandbox_id=None if sandbox is None else connected(sandbox).id,
        user=user,
        keep=keep,
        orphan_timeout_s=orphan_timeout_s,
        timeout_s=timeout_s,
        max_output_bytes=max_output,
        max_image_bytes=MAX_IMAGE_BYTES if http else MAX_STDIO_IMAGE_BYTES,
        max_forks=max_forks,
        max_checkpoints=max_checkpoints,
        ensure_server=missing_parts.explained("mcp")(partial(ensure_server, yes)),
    )
    _serve(config, endpoint)


def _serve(config: "ServerConfig", endpoint: "HttpEndpoint | None") -> None:
    import asyncio
    import logging

    from space.mcp.serving import serve

    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("space").setLevel(logging.INFO)
    with asyncio.Runner() as runner:
        if number := runner.run(serve(config, endpoint)):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            os._exit(128 + number)  # Process 1 of a container outlives its own signals.


def _refuse(context: typer.Context, names: str, why: str) -> None:
    """Rejects flags that do not apply. An ignored one could leave the operator trusting the wrong policy."""
    for parameter in context.command.params:
        if parameter.name in names.split() and context.params[parameter.name] not in (None, (), []):
            raise typer.BadParameter(why, param_hint=parameter.opts[0])


def _at_least_a_second(duration: str, option: str) -> float:
    if (length_s := values.seconds(duration, option) or 0) < 1:
        raise typer.BadParameter("it must be at least a second", param_hint=option)
    return length_s


def _token(file: Path | None) -> str:
    try:
        token = (file.read_text(errors="replace") if file else os.environ.get("SPACE_MCP_TOKEN", "")).strip()
    except OSError as error:
        raise typer.BadParameter(f"cannot read {file}: {error.strerror}", param_hint="--token-file") from None
    if len(token) < _MIN_TOKEN_CHARS or not (token.isascii() and token.isprintable()):
        raise typer.BadParameter(
            f"it needs a token of at least {_MIN_TOKEN_CHARS} ASCII characters, in SPACE_MCP_TOKEN or "
            "--token-file; `openssl rand -hex 32` makes one",
            param_hint="--http",
        )
    return token


def _endpoint(listen: str | None, port: int | None, token: str, names: list[str]) -> "HttpEndpoint":
    import socket
    from ipaddress import ip_address

    from space.mcp.http import HttpEndpoint

    try:
        address, port = ip_address(listen or "127.0.0.1"), 8090 if port is None else port
    except ValueError:
        raise typer.BadParameter("write an IP address", param_hint="--listen") from None
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    try:
        listener = socket.create_server((str(address), port), family=family)
    except OSError as error:
        raise HostError(f"cannot listen on {address} port {port}: {os.strerror(error.errno or 0)}") from None
    if not address.is_loopback:
        typer.echo(f"Warning: it listens on {address} without TLS, so its token travels in clear.", err=True)
    return HttpEndpoint(listener, token, names)
