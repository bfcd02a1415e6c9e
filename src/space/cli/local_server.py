"""Starts the server on this machine, for `space up` and for the commands that need a server."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from space.installation import DEFAULT_GROUP, Installation, is_rootless, read_config
from space.model.errors import HostError, ServiceUnavailable, SpaceError

if TYPE_CHECKING:
    from subprocess import Popen

    from space.settings import Settings


def ensure_server(assume_yes: bool) -> None:
    """Starts the local server, unless it is already up or another server is configured."""
    from space.client.address import configured_url

    if configured_url():
        return
    installation = Installation.configured()
    if sys.platform == "linux" and os.geteuid() == 0 and not installation.is_private:
        ensure_as_root(assume_yes)
    elif installation.is_private:
        if not installation.is_up() or _has_min_isolation(installation):
            _ensure_private(installation)
    elif not installation.is_up():
        raise ServiceUnavailable("this host's server is down; ask its administrator to run `sudo space up`")
    elif os.environ.get("SPACE_MIN_ISOLATION"):
        raise HostError("only root can check SPACE_MIN_ISOLATION against this host's server")


def gain_control() -> None:
    """For a command that manages the server. Root has control already, and the group gets none."""
    if (installation := Installation.configured()).is_private:
        from space.host import private

        private.enter(installation)


def ensure_as_root(assume_yes: bool) -> None:
    """The caller is the host's root, or that of a private server's namespace."""
    if not (installation := Installation.configured()).is_up():
        from space.settings import load_settings

        start(load_settings(), assume_yes)
        print("It stays up for the next command; `space down` stops it.", file=sys.stderr)
    elif _has_min_isolation(installation):
        from space.host.server import require_isolation
        from space.settings import load_settings

        require_isolation(load_settings())


def _ensure_private(installation: Installation) -> None:
    """In a child, since no process can leave the server's user namespace."""
    import json
    import subprocess
    from importlib import import_module

    import_module("space.host")  # The client alone lacks it, which is for this process to explain.
    child = subprocess.run(
        [sys.executable, "-P", "-m", "space.cli.private_server", installation.data_dir],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
    )
    if child.stdout:
        raise SpaceError.from_json(json.loads(child.stdout))
    if child.returncode:
        raise HostError(f"the server did not start; see {installation.log_dir}")


def _has_min_isolation(installation: Installation) -> bool:
    is_set = bool(os.environ.get("SPACE_MIN_ISOLATION"))
    return is_set or "min_isolation" in read_config(is_private=installation.is_private)


def start(settings: "Settings", assume_yes: bool, invitation: Path | None = None) -> "Popen[bytes] | None":
    from space.host import group, server
    from space.host.terminal import Terminal

    terminal = Terminal(assume_yes=assume_yes)
    supervisor = server.up(settings, terminal, invitation)
    url = settings.installation.url_file.read_text()
    where = f"at {url}" if url else "as a node of its cluster"
    terminal.say(
        f"Space is up {where}" if supervisor else f"Space is already up {where}, with the settings it had"
    )
    available = server.describe(settings.installation).runtimes
    for info in available.usable:
        terminal.say(f"Runtime {info.runtime}, {info.isolation}: {info.isolation.description}")
    if is_rootless():
        terminal.say(
            f"Note: this server is your own, in {settings.data_dir}. Without root it limits no sandbox's CPU "
            "or memory, and a reboot without `space down` loses running sandboxes' files; "
            "`space doctor` lists what else is weaker."
        )
    elif supervisor and settings.installation.group_key_file.exists():
        terminal.say(f"Members of the group {settings.group or DEFAULT_GROUP} can use it without sudo.")
    elif supervisor and url and (refusal := group.refusal(settings)):
        terminal.say(f"Note: {refusal}.")
    if not available.default:
        terminal.say(
            "Note: there is no default runtime, since `auto` never picks emulation. "
            "Name one in each request, or with `space up --runtime`."
        )
    if supervisor and url and not (settings.listen.is_loopback or settings.tls_files):
        terminal.say(
            f"Warning: it listens on {settings.listen} without TLS, so keys cross the network in clear. "
            "Set tls_certificate_file and tls_key_file, or put a TLS proxy in front of it."
        )
    if supervisor and url and settings.tls_files and not settings.public_url:
        terminal.say(f"Note: commands here use {url}. If the certificate has another name, set public_url.")
    return supervisor
