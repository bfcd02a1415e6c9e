"""Options that several commands share."""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from space.model.durations import parse_duration

if TYPE_CHECKING:
    from space.client.options import SandboxOptions


class PullPolicy(StrEnum):
    MISSING = "missing"
    ALWAYS = "always"
    NEVER = "never"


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
    list[str] | None, typer.Option("--volume", "-v", metavar="NAME:PATH[:ro]", help="Mount a volume.")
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


def use_context(name: str | None) -> None:
    if name:
        os.environ["SPACE_CONTEXT"] = name


def named_context() -> str:
    return os.environ.get("SPACE_CONTEXT", "").strip()


def require_local() -> None:
    if (name := named_context()).lower() not in ("", "local"):
        raise typer.BadParameter(
            f"this command is for this machine's server, not {name!r}", param_hint="--context"
        )


def sandbox_options(
    runtime: str | None, vcpu: int | None, memory: str | None, disk: str | None
) -> "SandboxOptions":
    return {
        "runtime": runtime,
        "vcpu": vcpu,
        "memory_mib": mebibytes(memory, "--memory"),
        "disk_mib": mebibytes(disk, "--disk"),
    }


def image_options(
    image: str | None, pull: PullPolicy | None, template: str | None, snapshot: str | None = None
) -> "SandboxOptions":
    """Returns the options for `--image`, with the login that `docker login` stored for its registry."""
    if image is None:
        if pull:
            raise typer.BadParameter("it needs --image", param_hint="--pull")
        return {}
    for option, given in (("--template", template), ("--snapshot", snapshot)):
        if given is not None:
            raise typer.BadParameter(f"it cannot go with {option}", param_hint="--image")
    from space.client.docker_config import logins_for
    from space.model.images import ImageName

    ImageName.parse(image)  # Before a first set-up, which takes minutes.
    logins = {} if pull is PullPolicy.NEVER else logins_for([image])
    return {"image": image, "pull": pull.value if pull else None, "logins": logins}


def mebibytes(size: str | None, option: str) -> int | None:
    if size is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([mgt])(?:i?b?))?", size.strip().lower())):
        raise typer.BadParameter("write a number of MiB, or a size such as 512M or 2G", param_hint=option)
    return round(float(match[1]) * (1 << 10 * "mgt".index(match[2] or "m")))


def seconds(duration: str | None, option: str = "--timeout") -> float | None:
    if duration is None:
        return None
    text = duration.strip().lower()
    try:
        return parse_duration(f"{text}s" if text[-1:].isdigit() else text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def variables(
    given: list[str] | None, files: list[Path] | None = None, option: str = "--env"
) -> dict[str, str]:
    env = {name: value for file in files or () for name, value in _env_file(file).items()}
    for name, has_value, value in (item.partition("=") for item in given or ()):
        if not has_value and name not in os.environ:
            raise typer.BadParameter(f"{name!r} has no value and is not set here", param_hint=option)
        env[name] = value if has_value else os.environ[name]
    return env


def _env_file(path: Path) -> dict[str, str]:
    """Reads a file of variables. A name alone takes this process's value, if it has one."""
    from space.installation import decode_text
    from space.model.env_files import parse_env_file
    from space.model.limits import MIB

    try:
        with path.open("rb") as file:
            text = decode_text(file.read(2 * MIB + 2))
    except (OSError, UnicodeDecodeError) as error:
        why = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise typer.BadParameter(f"cannot read {path}: {why}", param_hint="--env-file") from None
    found = parse_env_file(text, str(path))
    return {
        name: os.environ[name] if value is None else value
        for name, value in found.items()
        if value is not None or name in os.environ
    }


def volumes(given: list[str] | None) -> dict[str, str]:
    mounts: dict[str, str] = {}
    for text in given or ():
        if not (match := re.fullmatch(r"([^:/]+):(/.*?)(?::(r[ow]))?", text, re.IGNORECASE | re.DOTALL)):
            raise typer.BadParameter("write a volume's name and a path, as data:/data", param_hint="--volume")
        if match[2] in mounts:
            raise typer.BadParameter(f"{match[2]!r} is given twice", param_hint="--volume")
        mounts[match[2]] = f"{match[1]}:{(match[3] or 'rw').lower()}"
    return mounts


def pairs(given: list[str] | None) -> dict[str, str]:
    if not all("=" in item for item in given or ()):
        raise typer.BadParameter("write it as KEY=VALUE", param_hint="--metadata")
    return dict(item.partition("=")[::2] for item in given or ())
