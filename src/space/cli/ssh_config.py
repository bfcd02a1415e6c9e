"""The entry in OpenSSH's configuration that leads `NAME.sandbox` to a sandbox."""

import codecs
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from space.client import saved_logins
from space.model.errors import FailedPrecondition, HostError

DEFAULT_SUFFIX = "sandbox"
DEFAULT_LOGIN = "space-default"
"""Stands for the template's user, since ssh always names one."""
PROXY_COMMAND = "ssh-proxy"

_INCLUDE = b"Include space.d/*.conf"
# Before 9.6, ssh gives a shell any user and host that a git submodule names. These could end a quote.
_NO_ESCAPES = r"!*'*,!*\*"
_SETTINGS = f"""\
User {DEFAULT_LOGIN}
# The API authenticates both ends, so there are no keys.
PreferredAuthentications none
PubkeyAuthentication no
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
GlobalKnownHostsFile /dev/null
UpdateHostKeys no
VerifyHostKeyDNS no
LogLevel ERROR
# A sandbox is not trusted, whatever is set for other hosts.
IdentityAgent none
ForwardAgent no
ForwardX11 no
Tunnel no
# A shared connection would outlast a change of name.
ControlPath none
CanonicalizeHostname no
"""


def entry(suffix: str, root_options: list[str], proxy_options: list[str]) -> str:
    # -P, or Python would import from the directory that ssh is run in, such as one copied from a sandbox.
    words = [sys.executable, "-P", "-m", "space", *root_options, PROXY_COMMAND, *proxy_options]
    if any("\n" in word or "\r" in word for word in words):
        raise HostError("ssh's configuration cannot hold a path with a line break")
    join, quote = (subprocess.list2cmdline, '"') if os.name == "nt" else (shlex.join, "'")
    command = f"{join(words).replace('%', '%%')} -- {quote}%r{quote} {quote}%n{quote}"
    lines = [f"ProxyCommand {command}", *_SETTINGS.splitlines()]
    match = f'Match originalhost "*.{suffix},{_NO_ESCAPES}" user "*,{_NO_ESCAPES}"\n'
    return match + "".join(f"    {line}\n" for line in lines)


def server_options() -> list[str] | None:
    """Returns the options that name the present server, or None if it takes variables to reach it."""
    context = os.environ.get("SPACE_CONTEXT", "").strip().lower()
    if not context and (variable := saved_logins.overriding_variable()):
        if variable != "SPACE_DATA_DIR":
            return None
        context = saved_logins.LOCAL
    logins = saved_logins.Logins.read()
    is_local = logins.get(context := context or logins.current) is None
    data_dir = os.environ.get("SPACE_DATA_DIR") if is_local else None
    return ["--context", context, *(["--data-dir", str(Path(data_dir).resolve())] if data_dir else [])]


def install(suffix: str, text: str) -> Path:
    """Saves the entry in a file of its own, and includes that first, since ssh takes the first value."""
    directory = Path.home() / ".ssh"
    for each in (directory, directory / "space.d"):
        each.mkdir(mode=0o700, exist_ok=True)
    _replace(path := directory / "space.d" / f"{suffix}.conf", os.fsencode(text))
    config, old = (directory / "config").resolve(), b""
    with suppress(FileNotFoundError):
        old = config.read_bytes()
    if old.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise HostError(f"{config} is in UTF-16, which ssh cannot read", hint="Save it as UTF-8.")
    bom = codecs.BOM_UTF8 if old.startswith(codecs.BOM_UTF8) else b""
    lines = old.removeprefix(bom).splitlines(keepends=True)
    ending = b"\r\n" if b"\r\n" in old else b"\n"
    new = b"".join([bom, _INCLUDE, ending, *(line for line in lines if line.rstrip() != _INCLUDE)])
    if new != old:
        _replace(config, new)
    return path


def refuse_inherited_forwards(suffix: str) -> None:
    """A `RemoteForward` adds up over all the entries that match, so ours cannot turn one for `*` off."""
    probe = ["ssh", "-G", f"space-probe.{suffix}"]
    shown = subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False).stdout
    settings = dict(line.partition(" ")[::2] for line in os.fsdecode(shown).splitlines())
    if PROXY_COMMAND not in settings.get("proxycommand", ""):  # The entry is in a file given with -F.
        return
    for name in ("RemoteForward", "ForwardAgent", "ForwardX11"):
        if settings.get(name.lower(), "no") != "no":
            raise FailedPrecondition(
                f"your ssh configuration sets {name} for every sandbox, which lets them into this machine",
                hint=f"Add !*.{suffix} to that Host line.",
            )


def _replace(path: Path, content: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with (new := Path(scratch, path.name)).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        new.chmod(path.stat().st_mode if path.exists() else 0o600)
        new.replace(path)
