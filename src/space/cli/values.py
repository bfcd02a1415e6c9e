"""Interprets the values of options. It does not import typer, so that `run` and `exec` need not."""

import os
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from space.model.durations import parse_duration
from space.model.errors import InvalidRequest

if TYPE_CHECKING:
    from space.client.options import SandboxOptions


class PullPolicy(StrEnum):
    MISSING = "missing"
    ALWAYS = "always"
    NEVER = "never"


def bad_value(problem: str, option: str) -> Exception:
    try:
        import typer
    except ModuleNotFoundError:  # The client alone has `run` and `exec` without it.
        return InvalidRequest(f"invalid value for {option}: {problem}")
    return typer.BadParameter(problem, param_hint=option)


def use_server(data_dir: Path | None = None, context: str | None = None) -> None:
    use_context(context)
    if data_dir:
        os.environ["SPACE_DATA_DIR"] = str(data_dir)


def use_context(name: str | None) -> None:
    if name:
        os.environ["SPACE_CONTEXT"] = name


def named_context() -> str:
    return os.environ.get("SPACE_CONTEXT", "").strip()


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
            raise bad_value("it needs --image", "--pull")
        return {}
    for option, given in (("--template", template), ("--snapshot", snapshot)):
        if given is not None:
            raise bad_value(f"it cannot go with {option}", "--image")
    from space.client.docker_config import logins_for
    from space.model.images import ImageName

    ImageName.parse(image)  # Before a first set-up, which takes minutes.
    logins = {} if pull is PullPolicy.NEVER else logins_for([image])
    return {"image": image, "pull": pull.value if pull else None, "logins": logins}


def mebibytes(size: str | None, option: str) -> int | None:
    if size is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([mgt])(?:i?b?))?", size.strip().lower())):
        raise bad_value("write a number of MiB, or a size such as 512M or 2G", option)
    return round(float(match[1]) * (1 << 10 * "mgt".index(match[2] or "m")))


def seconds(duration: str | None, option: str = "--timeout", *, may_be_zero: bool = False) -> float | None:
    if duration is None:
        return None
    text = duration.strip().lower()
    try:
        return parse_duration(f"{text}s" if text[-1:].isdigit() else text, may_be_zero=may_be_zero)
    except ValueError as error:
        raise bad_value(str(error), option) from None


def variables(
    given: list[str] | None, files: list[Path] | None = None, option: str = "--env"
) -> dict[str, str]:
    env = {name: value for file in files or () for name, value in _env_file(file).items()}
    for name, has_value, value in (item.partition("=") for item in given or ()):
        if not has_value and name not in os.environ:
            raise bad_value(f"{name!r} has no value and is not set here", option)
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
        raise bad_value(f"cannot read {path}: {why}", "--env-file") from None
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
            raise bad_value("write a volume or a directory, and a path, as data:/data or .:/src", "--volume")
        if match[2] in mounts:
            raise bad_value(f"{match[2]!r} is given twice", "--volume")
        mounts[match[2]] = f"{match[1]}:{(match[3] or 'rw').lower()}"
    return mounts


def pairs(given: list[str] | None) -> dict[str, str]:
    if not all("=" in item for item in given or ()):
        raise bad_value("write it as KEY=VALUE", "--metadata")
    return dict(item.partition("=")[::2] for item in given or ())
