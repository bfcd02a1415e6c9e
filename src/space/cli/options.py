"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from space.cli.values import PullPolicy, named_context

Template = Annotated[
    str | None,
    typer.Option("--template", "-t", help="NAME, NAME:TAG or NAME@sha256:DIGEST.  [default: base]"),
]
Image = Annotated[
    str | None,
    typer.Option(
        metavar="NAME[:TAG]",
        help="A container image, in place of a template. It is imported at its first use.",
    ),
]
Pull = Annotated[
    PullPolicy | None,
    typer.Option(case_sensitive=False, help="When to ask the registry for --image.  [default: missing]"),
]
TemplateName = Annotated[str, typer.Argument(help="NAME, NAME:TAG or NAME@sha256:DIGEST.")]
Runtime = Annotated[str | None, typer.Option(help="By default, the server's best.")]
Vcpu = Annotated[int | None, typer.Option(help="Virtual processors.  [default: the template's, or 1]")]
Memory = Annotated[
    str | None,
    typer.Option(
        "--memory", "-m", metavar="SIZE", help="MiB, or a size such as 2G.  [default: the template's, or 512]"
    ),
]
Disk = Annotated[str | None, typer.Option(metavar="SIZE", help="MiB, or a size such as 20G.  [default: 10G]")]
Env = Annotated[
    list[str] | None,
    typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="A variable; without a value, yours."),
]
EnvFile = Annotated[
    list[Path] | None, typer.Option(metavar="FILE", help="A file of NAME=VALUE lines; --env overrides it.")
]
Volume = Annotated[
    list[str] | None,
    typer.Option(
        "--volume",
        "-v",
        metavar="SOURCE:PATH[:ro]",
        help="Mount a volume by its name, or a directory such as . or ./data.",
    ),
]
Allow = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HOST[:PORT]", help="A name, *.name, address or range to allow; '*' for the internet."
    ),
]
Deny = Annotated[
    list[str] | None, typer.Option(metavar="HOST[:PORT]", help="One to deny, whatever else allows it.")
]
Profile = Annotated[list[str] | None, typer.Option(metavar="NAME", help="One of `space egress profiles`.")]
Secret = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME@HOST[/PATH][=HEADER[: FORMAT]|?PARAMETER]",
        help="Allow the host, and add a stored secret to its requests; by default as a Bearer token.",
    ),
]
PolicyFile = Annotated[
    Path | None, typer.Option("--policy", metavar="FILE", help="A whole policy in JSON; - for input.")
]
User = Annotated[str | None, typer.Option("--user", "-u", help="By default, the template's.")]
Metadata = Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="May be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JsonLines = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Install packages without asking.")]


def context_names() -> list[str]:
    from space.client.saved_logins import LOCAL, Logins

    return [LOCAL, *Logins.read().contexts]


Context = Annotated[
    str | None,
    typer.Option(
        help="A server that you have logged in to, as SPACE_CONTEXT does.", autocompletion=context_names
    ),
]


def require_local() -> None:
    if (name := named_context()).lower() not in ("", "local"):
        raise typer.BadParameter(
            f"this command is for this machine's server, not {name!r}", param_hint="--context"
        )
